"""Reads one layer's tensor at a time from a checkpoint, whatever the layout that wrote it."""

from collections import defaultdict
from dataclasses import replace
from math import prod
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadPlan
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from kubetron.huggingface.tensors import numbered, stacked_axes
from kubetron_trainer.export.job import refusal
from kubetron_trainer.huggingface.loading import EXACT_COPY


class StoredTensors:
    def __init__(self, path: Path) -> None:
        self._path, self._reader = path, FileSystemReader(path)
        metadata = self._reader.read_metadata()
        self._reader.set_up_storage_reader(metadata, is_coordinator=True)
        self._entries: dict[str, tuple[str, TensorStorageMetadata]] = {}
        for key, entry in metadata.state_dict_metadata.items():
            is_moment = key.startswith("optimizer.") and not key.startswith(EXACT_COPY)
            if isinstance(entry, TensorStorageMetadata) and not is_moment:
                chunks = defaultdict(list)
                for chunk in entry.chunks:
                    chunks[numbered(key, chunk.offsets)].append(chunk)
                self._entries |= {name: (key, replace(entry, chunks=own)) for name, own in chunks.items()}

    def names(self) -> set[str]:
        return {name for name in self._entries if not name.startswith(EXACT_COPY)}

    def dtype(self, name: str) -> torch.dtype:
        return self._entry(name)[1].properties.dtype

    def read_exact(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Adam's fp32 copy, of a weight that has one."""
        return self.read(EXACT_COPY + name if EXACT_COPY + name in self._entries else name, shape)

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """`shape` leaves out the vocabulary's padding."""
        key, entry = self._entry(name)
        stacked = stacked_axes(key)
        corner = (*entry.chunks[0].offsets[:stacked], *(0,) * len(shape))
        box = ChunkStorageMetadata(torch.Size(corner), torch.Size((*(1,) * stacked, *shape)))
        reads = create_read_items_for_chunk_list(key, entry, [box])
        if sum(prod(item.lengths) for item in reads) != prod(shape):
            raise refusal(f"{self._path} does not hold all of {name}; check `model` in the run's recipe.yaml")
        tensor = torch.empty(box.sizes, dtype=entry.properties.dtype)
        self._reader.read_data(LoadPlan(reads), _Into(tensor)).wait()
        return tensor.view(shape)

    def _entry(self, name: str) -> tuple[str, TensorStorageMetadata]:
        if name not in self._entries:
            raise refusal(f"{self._path} has no {name}; check `model` and `peft` in the run's recipe.yaml")
        return self._entries[name]


class _Into(DefaultLoadPlanner):
    def __init__(self, tensor: Tensor) -> None:
        super().__init__()
        self._tensor = tensor

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._tensor
