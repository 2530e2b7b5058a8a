"""A rank's share of each global batch of examples, padded no further than the layout needs.

Padding follows an example, where causal attention hides it from every token that counts.
"""

from collections.abc import Sized
from itertools import batched
from math import lcm

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from torch import Tensor

from kubetron.recipe.features import option_for_one_length
from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.data.types import Dataset, Sample

ROWS = ("tokens", "labels", "loss_mask")
LENGTH_STEP = 32  # kernels are compiled and cached for each shape, so there should be few

type Row = list[Sample]
"""The examples of one row of a micro-batch."""


class SftCollator:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._context = recipe, recipe.parallelism.context
        sizes = recipe.parallelism
        ranks = sizes.context * (sizes.tensor if sizes.sequence else 1)
        # Each context rank takes two pieces of every example.
        self._pieces = 2 * sizes.context if sizes.context > 1 else 1
        self._unit = lcm(
            LENGTH_STEP * (ranks if recipe.training.precision == "fp8" else 1), ranks, self._pieces
        )

    def micro_batches(self, samples: list[Sample]) -> list[Sample]:
        """With packing, a micro-batch is a single row, and `ends` are those of its examples."""
        groups = list(batched(map(_examples_in, samples), self._recipe.training.micro_batch_size))
        is_packed = self._recipe.data.packing
        batches = [
            [[each for row in group for each in row]] if is_packed else list(group) for group in groups
        ]
        lengths = [self._length(rows) for rows in batches]
        if self._recipe.parallelism.pipeline > 1:  # whose schedules send one shape throughout a step
            lengths = [max(lengths)] * len(lengths)
        shape = self._packed if is_packed else self._padded
        return [shape(rows, length) for rows, length in zip(batches, lengths, strict=True)]

    def _length(self, rows: list[Row]) -> int:
        training = self._recipe.training
        whole = training.sequence_length * (training.micro_batch_size if self._recipe.data.packing else 1)
        needed = max(sum(self._widths(row)) for row in rows)
        if option_for_one_length(self._recipe):
            return whole
        rounded = _round_up(needed, self._unit)
        return min(rounded, whole) if needed <= whole else rounded

    def _widths(self, row: Row) -> list[int]:
        return [_round_up(len(example["tokens"]), self._pieces) for example in row]

    def _padded(self, rows: list[Row], length: int) -> Sample:
        mine = [self._my_part(example, length) for (example,) in rows]
        return {name: torch.stack([part[name] for part in mine]) for name in mine[0]}

    def _packed(self, rows: list[Row], length: int) -> Sample:
        (row,), widths = rows, self._widths(rows[0])
        if spare := length - sum(widths):  # an example of its own, so that none seems longer than it is
            row, widths = [*row, {name: row[0][name][:0] for name in ROWS}], [*widths, spare]
        mine = [self._my_part(example, width) for example, width in zip(row, widths, strict=True)]
        joined = {name: torch.cat([part[name] for part in mine])[None] for name in mine[0]}
        return joined | {"ends": torch.tensor([0, *widths]).cumsum(0).int()}

    def _my_part(self, example: Sample, width: int) -> Sample:
        count = len(example["tokens"])
        padded = {name: F.pad(example[name], (0, width - count)) for name in ROWS}
        padded["is_padding"] = torch.arange(width) >= count
        if self._context == 1:
            return padded
        rank = parallel_state.get_context_parallel_rank()
        return {name: row.view(self._pieces, -1)[[rank, -1 - rank]].flatten() for name, row in padded.items()}


def has_ended(samples: Dataset, first_sample: int) -> bool:
    return isinstance(samples, Sized) and first_sample >= len(samples)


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
    columns = [sample[name].split(sample["lengths"].tolist()) for name in ROWS]
    return [dict(zip(ROWS, example, strict=True)) for example in zip(*columns, strict=True)]


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
