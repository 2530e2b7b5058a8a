"""Fills any boxes of a checkpoint's tensors, whatever the layout that saved them, with no process group."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kubetron_trainer.checkpoints.index import CheckpointIndex, ChunkValues, Shape, StoredChunk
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
        self._by_corner: dict[str, dict[Shape, StoredChunk]] = {}
        self._bounds: dict[str, tuple[NDArray[np.int64], NDArray[np.int64]]] = {}

    @torch.no_grad()
    def fill(self, destinations: Iterable[Destination]) -> int:
        """Returns how many values it has filled. Those that lie outside the stored tensor are left alone."""
        copies: defaultdict[StoredChunk, list[tuple[Tensor, tuple[slice, ...]]]] = defaultdict(list)
        for destination in destinations:
            if chunk := self._same_box(destination):
                copies[chunk].append((destination.values, ()))
                continue
            for chunk, first, end in self._overlaps(destination):
                target = destination.values[_slices(first, end, destination.corner)]
                copies[chunk].append((target, _slices(first, end, chunk.corner)))
        by_place = sorted(copies.items(), key=lambda each: each[0].archive)
        chunks = [chunk for chunk, _ in by_place]
        # One buffer for all, since touching fresh memory takes longer than reading into it.
        buffer = np.empty(max((chunk.archive.length for chunk in chunks), default=0), np.uint8).data
        views: dict[int, tuple[ChunkValues, Tensor]] = {}  # chunks of one type and shape share theirs
        for (chunk, targets), read in zip(by_place, self._index.read_chunks(chunks, buffer), strict=True):
            if id(read) not in views:
                flat = torch.frombuffer(read.storage, dtype=getattr(torch, chunk.dtype))
                views[id(read)] = read, flat.as_strided(chunk.shape, read.strides, read.start)
            values = views[id(read)][1]
            for target, part in targets:
                target.copy_(values[part] if part else values)
        return sum(target.numel() for targets in copies.values() for target, _ in targets)

    def _same_box(self, destination: Destination) -> StoredChunk | None:
        """The chunk that is just the destination's box, as each is at the layout that saved it."""
        key, corner, values = destination
        if key not in self._by_corner:
            self._by_corner[key] = {chunk.corner: chunk for chunk in self.tensors[key].chunks}
        chunk = self._by_corner[key].get(corner)
        return chunk if chunk and chunk.shape == values.shape else None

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
