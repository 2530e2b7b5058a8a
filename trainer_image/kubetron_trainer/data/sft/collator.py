"""A rank's share of each global batch of examples, padded no further than the layout needs.

Padding follows an example, where causal attention hides it from every token that counts.
"""

from itertools import batched
from math import lcm

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from torch import Tensor

from kubetron.parallelism.grid import Grid
from kubetron.recipe.features import option_for_one_length
from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.data.loader import Collator, MicroBatch, ToDevice
from kubetron_trainer.data.types import Sample

PER_TOKEN = ("tokens", "labels", "loss_mask")
LENGTH_STEP = 32  # kernels are compiled and cached for each shape, so there should be few

type Row = list[Sample]
"""The examples of one row of a micro-batch."""


class SftCollator(Collator):
    """Pads or packs examples into micro-batches. Every stage reads them, to know their lengths."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self._context = recipe.parallelism.context
        sizes = recipe.parallelism
        ranks = sizes.context * (sizes.tensor if sizes.sequence else 1)
        # Each context rank takes two pieces of every example.
        self._pieces = 2 * sizes.context if sizes.context > 1 else 1
        self._unit = lcm(
            LENGTH_STEP * (ranks if recipe.training.precision == "fp8" else 1), ranks, self._pieces
        )

    def collate(self, samples: list[Sample]) -> list[Sample]:
        """Makes each micro-batch. With packing it is a single row, and `ends` are those of its examples."""
        groups = list(batched(map(_examples_in, samples), self.recipe.training.micro_batch_size))
        is_packed = self.recipe.data.packing
        batches = [
            [[each for row in group for each in row]] if is_packed else list(group) for group in groups
        ]
        lengths = [self._length(rows) for rows in batches]
        if self.recipe.parallelism.pipeline > 1:  # whose schedules send one shape throughout a step
            lengths = [max(lengths)] * len(lengths)
        shape = self._packed if is_packed else self._padded
        return [shape(rows, length) for rows, length in zip(batches, lengths, strict=True)]

    def micro_batches(self, collated: list[Sample], to_device: ToDevice) -> list[MicroBatch]:
        if self.recipe.data.packing:
            return [to_device(each) | {"ends_on_host": each["ends"]} for each in collated]
        return [to_device(each) for each in collated]

    def count_tokens(self, collated: list[Sample]) -> int:
        mine = sum(int((~each["is_padding"]).sum()) for each in collated)
        return mine * Grid.of(self.recipe).data * self._context

    def _length(self, rows: list[Row]) -> int:
        training = self.recipe.training
        whole = training.sequence_length * (training.micro_batch_size if self.recipe.data.packing else 1)
        needed = max(sum(self._widths(row)) for row in rows)
        if option_for_one_length(self.recipe):
            return whole
        rounded = _round_up(needed, self._unit)
        return min(rounded, whole) if needed <= whole else rounded

    def _widths(self, row: Row) -> list[int]:
        return [_round_up(len(example["tokens"]), self._pieces) for example in row]

    def _padded(self, rows: list[Row], length: int) -> Sample:
        mine = [self._for_context_rank(example, length) for (example,) in rows]
        return {name: torch.stack([part[name] for part in mine]) for name in mine[0]}

    def _packed(self, rows: list[Row], length: int) -> Sample:
        (row,), widths = rows, self._widths(rows[0])
        if spare := length - sum(widths):  # an example of its own, so that none seems longer than it is
            row, widths = [*row, {name: row[0][name][:0] for name in PER_TOKEN}], [*widths, spare]
        mine = [self._for_context_rank(example, width) for example, width in zip(row, widths, strict=True)]
        joined = {name: torch.cat([part[name] for part in mine])[None] for name in mine[0]}
        return joined | {"ends": torch.tensor([0, *widths]).cumsum(0).int()}

    def _for_context_rank(self, example: Sample, width: int) -> Sample:
        count = len(example["tokens"])
        padded = {name: F.pad(example[name], (0, width - count)) for name in PER_TOKEN}
        padded["is_padding"] = torch.arange(width) >= count
        if self._context == 1:
            return padded
        rank = parallel_state.get_context_parallel_rank()
        return {name: row.view(self._pieces, -1)[[rank, -1 - rank]].flatten() for name, row in padded.items()}


def learned_share(batch: list[Sample]) -> Tensor:
    """The tokens that are learned, as a share of all but the padding, over the whole global batch."""
    counts = torch.stack(
        [torch.stack([each["loss_mask"].sum(), (~each["is_padding"]).sum()]) for each in batch]
    )
    totals = counts.sum(0, dtype=torch.float64)
    torch.distributed.all_reduce(
        totals, group=parallel_state.get_data_parallel_group(with_context_parallel=True)
    )
    return (totals[0] / totals[1]).float()


def _examples_in(sample: Sample) -> Row:
    columns = [sample[name].split(sample["lengths"].tolist()) for name in PER_TOKEN]
    return [dict(zip(PER_TOKEN, example, strict=True)) for example in zip(*columns, strict=True)]


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
