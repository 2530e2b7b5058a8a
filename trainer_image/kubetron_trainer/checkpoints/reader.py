"""Fills any boxes of a checkpoint's tensors, whatever the layout that saved them, with no process group."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kubetron_trainer.checkpoints.index import CheckpointIndex, Shape, StoredChunk
from kubetron_trainer.storage.checkpoint_store import CommittedCheckpoint


class Destination(NamedTuple):
    """Where the box of the tensor `key` that begins at `corner` is to go."""

    key: str
    corner: Shape
    values: Tensor


class TensorReader:
    """Reads only the chunks that are asked for, each once, and checks each before any of it is used."""

    def __init__(self, checkpoint: CommittedCheckpoint) -> None:
        self._index = CheckpointIndex(checkpoint)
        self._index.check_the_rest()
        self.path, self.tensors = checkpoint.path, self._index.tensors
        self._bounds: dict[str, tuple[NDArray[np.int64], NDArray[np.int64]]] = {}

    @torch.no_grad()
    def fill(self, destinations: Iterable[Destination]) -> int:
        """Returns how many values it has filled. Those that lie outside the stored tensor are left alone."""
        copies: defaultdict[StoredChunk, list[tuple[Tensor, tuple[slice, ...]]]] = defaultdict(list)
        for destination in destinations:
            for chunk, first, end in self._overlaps(destination):
                target = destination.values[_slices(first, end, destination.corner)]
                copies[chunk].append((target, _slices(first, end, chunk.corner)))
        # One buffer for all, since touching fresh memory takes longer than reading into it.
        buffer = np.empty(max((chunk.archive.length for chunk in copies), default=0), np.uint8).data
        for chunk in sorted(copies, key=lambda chunk: chunk.archive):
            storage, start, strides = self._index.read_chunk(chunk, buffer)
            flat = torch.frombuffer(storage, dtype=getattr(torch, chunk.dtype))
            values = flat.as_strided(chunk.shape, strides, start)
            for target, part in copies[chunk]:
                target.copy_(values[part])
        return sum(target.numel() for targets in copies.values() for target, _ in targets)

    def _overlaps(self, destination: Destination) -> Iterator[tuple[StoredChunk, list[int], list[int]]]:
        """Each chunk that shares a box with the destination, and where that box begins and ends."""
        key, corner, values = destination
        chunks = self.tensors[key].chunks
        if key not in self._bounds:
            corners = np.array([chunk.corner for chunk in chunks])
            self._bounds[key] = corners, corners + np.array([chunk.shape for chunk in chunks])
        corners, ends = self._bounds[key]
        first, end = np.maximum(corners, corner), np.minimum(ends, np.add(corner, values.shape))
        for place in np.flatnonzero((first < end).all(axis=1)):
            yield chunks[place], first[place].tolist(), end[place].tolist()


def _slices(first: list[int], end: list[int], origin: Shape) -> tuple[slice, ...]:
    return tuple(slice(low - at, high - at) for low, high, at in zip(first, end, origin, strict=True))
