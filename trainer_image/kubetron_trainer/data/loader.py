"""A rank's share of each global batch. The batch is the same run of samples at every layout."""

from concurrent.futures import Future, ThreadPoolExecutor

import torch
from megatron.core import parallel_state
from megatron.core.utils import get_batch_on_this_cp_rank

from kubetron.parallelism.grid import Grid, microbatches
from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.data.sft.collator import SftCollator, has_ended
from kubetron_trainer.data.types import Dataset, Sample

type MicroBatch = dict[str, torch.Tensor]


class MicroBatchLoader:
    def __init__(self, samples: Dataset, recipe: Recipe, device: torch.device) -> None:
        self._samples, self._recipe, self._device = samples, recipe, device
        self._share = recipe.training.global_batch_size // Grid.of(recipe).data
        self._offset = self._share * parallel_state.get_data_parallel_rank()
        self._reader = ThreadPoolExecutor(1, "batches")
        self._ahead: dict[int, Future[list[Sample]]] = {}
        self._shaper = SftCollator(recipe) if recipe.data.is_sft else None
        self._my_tokens: dict[int, int] = {}

    def starting_at(self, first_sample: int) -> list[MicroBatch]:
        """Also starts to read the batch after it, so that no step waits for the volume."""
        if self._shaper:
            return [] if has_ended(self._samples, first_sample) else self._examples(first_sample)
        is_at_an_end = parallel_state.is_pipeline_first_stage() or parallel_state.is_pipeline_last_stage()
        is_bert = self._recipe.model.family == "bert"  # each of whose layers must know the padding
        if not (is_at_an_end or is_bert):
            return [{}] * microbatches(self._recipe)
        (whole,) = self._take(first_sample)
        batch = {name: self._to_device(rows) for name, rows in whole.items()}
        batch = get_batch_on_this_cp_rank(batch, False, parallel_state.get_context_parallel_group())
        if is_bert and parallel_state.is_pipeline_last_stage():
            batch["pair_weight"] = self._masked_per_sample(batch["loss_mask"]).expand(self._share)
        size = self._recipe.training.micro_batch_size
        return [
            {name: rows[row : row + size] for name, rows in batch.items()}
            for row in range(0, self._share, size)
        ]

    def tokens_in(self, first_sample: int) -> int:
        """In the global batch that was last taken, without padding. Other ranks count as this one does."""
        training = self._recipe.training
        if not self._shaper:
            return training.global_batch_size * training.sequence_length
        return self._my_tokens[first_sample] * Grid.of(self._recipe).data * self._recipe.parallelism.context

    def _examples(self, first_sample: int) -> list[MicroBatch]:
        """Every stage reads them, to know their lengths."""
        batch, read = [], self._take(first_sample)
        self._my_tokens = {first_sample: sum(int((~each["is_padding"]).sum()) for each in read)}
        for on_host in read:
            batch.append({name: self._to_device(rows) for name, rows in on_host.items()})
            if "ends" in on_host:
                batch[-1]["ends_on_host"] = on_host["ends"]
        return batch

    def _take(self, first_sample: int) -> list[Sample]:
        reading = self._ahead.get(first_sample) or self._reader.submit(self._read, first_sample)
        following = first_sample + self._recipe.training.global_batch_size
        self._ahead = {following: self._reader.submit(self._read, following)}
        return reading.result()

    def _masked_per_sample(self, loss_mask: torch.Tensor) -> torch.Tensor:
        """Over the whole global batch, so that no way of sharing it out changes the loss."""
        masked = loss_mask.sum()
        torch.distributed.all_reduce(masked, group=parallel_state.get_data_parallel_group())
        return masked / self._recipe.training.global_batch_size

    def _read(self, first_sample: int) -> list[Sample]:
        samples = [self._samples[first_sample + self._offset + row] for row in range(self._share)]
        if self._shaper:
            return self._shaper.micro_batches(samples)
        return [{name: torch.stack([sample[name] for sample in samples]) for name in samples[0]}]

    def _to_device(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.pin_memory().to(self._device, non_blocking=True) if self._device.type == "cuda" else rows
