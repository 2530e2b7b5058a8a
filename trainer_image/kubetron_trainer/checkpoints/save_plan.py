"""Plans a save as plain data, with no process group: who writes which chunk, and whether they are all there.

Each rank describes its own chunks with `plan_rank`, and rank 0 joins and checks them with `merge_plans`. Both
take time in proportion to the chunks. torch's planner compares them in pairs, which for a tensor of stacked
layers and experts takes minutes.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from numpy.typing import NDArray

from kubetron_trainer.checkpoints.index import Shape

type Integers = NDArray[np.int64]

_AXES = 5  # a layer, an expert, and a weight's own; a tensor with fewer is given more, of size 1


class SavePlanError(Exception):
    """The ranks' shards do not make up the model, so a checkpoint of them would not load."""


class WholeTensor(NamedTuple):
    """A tensor of the whole model."""

    key: str
    dtype: torch.dtype
    shape: Shape


@dataclass(frozen=True)
class RankPlan:
    """The chunks that one rank writes, in the order of its file."""

    tensors: list[WholeTensor]
    chunks: Integers
    """A row for each: its tensor's place in `tensors`, its corner, and its shape."""


class PlannedTensor(NamedTuple):
    """A tensor with its chunks. Each array has a row for each chunk."""

    whole: WholeTensor
    numbers: Integers
    """Their places among all chunks, which are in the order of the ranks and then of each file."""
    corners: Integers
    shapes: Integers


def plan_rank(shards: Iterable[ShardedTensor]) -> RankPlan:
    """The plan of a rank that writes each of `shards` as one chunk. Their values are not read."""
    places: dict[tuple[str, torch.dtype, Shape], int] = {}
    rows = []
    for shard in shards:
        place = places.setdefault((shard.key, shard.dtype, tuple(shard.global_shape)), len(places))
        spare = _AXES - len(shard.global_shape)
        rows.append((place, *shard.global_offset, *(0,) * spare, *shard.local_shape, *(1,) * spare))
    chunks = np.array(rows, np.int64).reshape(len(rows), 1 + 2 * _AXES)
    return RankPlan([WholeTensor(*tensor) for tensor in places], chunks)


def merge_plans(plans: Sequence[RankPlan]) -> list[PlannedTensor]:
    """Joins the plans of all ranks. Raises SavePlanError unless each value is in exactly one chunk."""
    places: dict[WholeTensor, int] = {}
    owners = np.concatenate(
        [
            np.array([places.setdefault(each, len(places)) for each in plan.tensors], np.int64)[
                plan.chunks[:, 0]
            ]
            for plan in plans
        ]
    )
    rows = np.concatenate([plan.chunks for plan in plans])
    order, ends = np.argsort(owners, kind="stable"), np.cumsum(np.bincount(owners))
    merged: dict[str, PlannedTensor] = {}
    for whole, numbers in zip(places, np.split(order, ends)[:-1], strict=True):
        if whole.key in merged:
            raise SavePlanError(f"the ranks disagree: {merged[whole.key].whole} or {whole}")
        corners, shapes = rows[numbers, 1:].reshape(-1, 2, _AXES)[:, :, : len(whole.shape)].swapaxes(0, 1)
        merged[whole.key] = PlannedTensor(whole, numbers, corners, shapes)
    for tensor in merged.values():
        _ensure_tiled(tensor)
    return list(merged.values())


def _ensure_tiled(tensor: PlannedTensor) -> None:
    whole, _, corners, shapes = tensor
    size = np.array([whole.shape], np.int64)
    if _scrambled_volume(corners, corners + shapes) != _scrambled_volume(0 * size, size):
        raise SavePlanError(
            f"the {len(corners)} chunks of {whole.key} leave a hole or overlap: they hold "
            f"{shapes.prod(axis=1).sum()} values, and the tensor has {prod(whole.shape)}"
        )


def _scrambled_volume(corners: Integers, ends: Integers) -> int:
    """The boxes' total volume, modulo 2**64, once each coordinate is replaced by its hash.

    Volume adds up under any such change, so boxes that make up a tensor have its volume. But each value now
    has a weight of its own, so an overlap makes up for a hole only by a chance of about 2**-55.
    """
    axes = np.arange(corners.shape[1])
    hashes = (np.stack([corners, ends]) * _AXES + axes + 1).astype(np.uint64)
    for multiplier in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        hashes *= np.uint64(multiplier)
        hashes ^= hashes >> np.uint64(31)
    return int((hashes[1] - hashes[0]).prod(axis=1).sum())
