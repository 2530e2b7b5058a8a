"""A rank's share of each global batch, as micro-batches on its device.

A global batch is the same run of samples at every layout. The loader reads one batch ahead in a thread, and a
`Collator` gives the samples the shape that the model takes.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sized
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from megatron.core import parallel_state
from megatron.core.utils import get_batch_on_this_cp_rank
from torch import Tensor

from kubetron.parallelism.grid import Grid, microbatches
from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.data.types import Dataset, Sample

type MicroBatch = dict[str, Tensor]
type ToDevice = Callable[[Sample], Sample]


class Collator(ABC):
    """Makes micro-batches of a rank's samples: first on the host, and then on the device."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    def stage_needs_data(self) -> bool:
        """Whether this rank's pipeline stage reads the batch. If not, its micro-batches are empty."""
        return True

    @abstractmethod
    def collate(self, samples: list[Sample]) -> list[Sample]:
        """Joins the samples into larger tensors. It runs in the loader's thread, so use no collective."""

    @abstractmethod
    def micro_batches(self, collated: list[Sample], to_device: ToDevice) -> list[MicroBatch]:
        """Finishes what `collate` gave, when its step has come."""

    @abstractmethod
    def count_tokens(self, collated: list[Sample]) -> int:
        """The tokens in the global batch, judged by this rank's share of it."""


class FixedLengthCollator(Collator):
    """Stacks samples that all have the full sequence length."""

    def stage_needs_data(self) -> bool:
        return bool(parallel_state.is_pipeline_first_stage() or parallel_state.is_pipeline_last_stage())

    def collate(self, samples: list[Sample]) -> list[Sample]:
        return [{name: torch.stack([sample[name] for sample in samples]) for name in samples[0]}]

    def micro_batches(self, collated: list[Sample], to_device: ToDevice) -> list[MicroBatch]:
        (stacked,) = collated
        batch = self.for_this_rank(to_device(stacked))
        size = self.recipe.training.micro_batch_size
        return [
            {name: rows[row : row + size] for name, rows in batch.items()}
            for row in range(0, len(stacked["tokens"]), size)
        ]

    def for_this_rank(self, batch: Sample) -> Sample:
        """What this rank takes of its data-parallel share: its context rank's part of each sequence."""
        mine: Sample = get_batch_on_this_cp_rank(batch, False, parallel_state.get_context_parallel_group())
        return mine

    def count_tokens(self, collated: list[Sample]) -> int:
        return self.recipe.training.global_batch_size * self.recipe.training.sequence_length


class MicroBatchLoader:
    """Reads this rank's micro-batches from a dataset."""

    def __init__(self, samples: Dataset, recipe: Recipe, collator: Collator, device: torch.device) -> None:
        self._samples, self._recipe, self._collator, self._device = samples, recipe, collator, device
        self._share = recipe.training.global_batch_size // Grid.of(recipe).data
        self._offset = self._share * parallel_state.get_data_parallel_rank()
        self._reader = ThreadPoolExecutor(1, "batches")
        self._ahead: dict[int, Future[list[Sample]]] = {}
        self._tokens: dict[int, int] = {}

    def starting_at(self, first_sample: int) -> list[MicroBatch]:
        """The micro-batches of the global batch that starts there, or none if the dataset has ended."""
        if isinstance(self._samples, Sized) and first_sample >= len(self._samples):
            return []
        collated = self._take(first_sample) if self._collator.stage_needs_data() else []
        self._tokens = {first_sample: self._collator.count_tokens(collated)}
        if not collated:
            return [{}] * microbatches(self._recipe)
        return self._collator.micro_batches(collated, self._to_device)

    def tokens_in(self, first_sample: int) -> int:
        """The tokens in the global batch that was last taken, without the padding of SFT examples."""
        return self._tokens[first_sample]

    def _take(self, first_sample: int) -> list[Sample]:
        """Also starts to read the batch after it, so that no step waits for the volume."""
        reading = self._ahead.get(first_sample) or self._reader.submit(self._read, first_sample)
        following = first_sample + self._recipe.training.global_batch_size
        self._ahead = {following: self._reader.submit(self._read, following)}
        return reading.result()

    def _read(self, first_sample: int) -> list[Sample]:
        start = first_sample + self._offset
        return self._collator.collate([self._samples[index] for index in range(start, start + self._share)])

    def _to_device(self, tensors: Sample) -> Sample:
        if self._device.type != "cuda":
            return dict(tensors)
        return {name: rows.pin_memory().to(self._device, non_blocking=True) for name, rows in tensors.items()}
