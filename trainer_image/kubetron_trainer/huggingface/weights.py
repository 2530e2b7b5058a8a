"""Reads slices of a model's safetensors, matches them with a recipe's `model`, and loads a rank's own."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kubetron.huggingface.architectures.base import HfArchitecture
from kubetron.huggingface.architectures.registry import ARCHITECTURES, architecture_for
from kubetron.huggingface.comparison import listed_mismatches
from kubetron.huggingface.config import ConfigError, HfConfig, parse_config
from kubetron.huggingface.hub import HubRefusedError
from kubetron.huggingface.tensors import Fused, layer_key, stacked_axes
from kubetron.recipe.base import Json
from kubetron.recipe.schema.model import Model
from kubetron.recipe.schema.spec import Recipe

CONFIG, SINGLE_FILE, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
# In a checkpoint, before the key of a weight: the optimizer's fp32 copy of it.
MAIN_PARAM_PREFIX = "optimizer.state.param."

_SCALE_SUFFIX = "_scale_inv"
_ALL = slice(None)
# FP8's scales, buffers that old releases of transformers saved, and copies of tied weights.
_UNUSED_SUFFIXES = (
    *(_SCALE_SUFFIX, ".inv_freq", ".position_ids", "decoder.bias"),
    *(architecture.output_layer for architecture in ARCHITECTURES.values()),
)

type Shapes = dict[str, tuple[int, ...]]


def load_config(path: Path) -> Json:
    """The contents of a config.json on the disk."""
    try:
        return parse_config(path.read_bytes())
    except ConfigError as error:
        raise HubRefusedError(f"{path} {error}; restore it") from None


def read_index(path: Path) -> dict[str, str]:
    """The file of each tensor, from the index of a model in several files."""
    try:
        return {name: str(file) for name, file in json.loads(path.read_bytes())["weight_map"].items()}
    except (ValueError, LookupError, TypeError, AttributeError):
        raise HubRefusedError(f"{path} is not an index of safetensors; fetch it again") from None


class SafetensorsReader:
    """Reads slices of the tensors in a model's folder, by their canonical names.

    A file is mapped only for the length of one read, so no more than a slice is ever in memory.
    """

    def __init__(self, folder: Path, architecture: HfArchitecture) -> None:
        self._folder = folder
        if (folder / SINGLE_FILE).exists():
            with self._open(SINGLE_FILE) as file:
                files = dict.fromkeys(file.keys(), SINGLE_FILE)
        else:
            files = read_index(folder / INDEX)
        self._locations = {architecture.canonical_name(name): (file, name) for name, file in files.items()}
        quantization = load_config(folder / CONFIG).get("quantization_config") or {}
        self._block: list[int] = quantization.get("weight_block_size") or []

    def shapes(self) -> Shapes:
        """The shape of every tensor. It opens every file, which shows that each is whole."""
        by_file = defaultdict(list)
        for name, (file_name, stored) in self._locations.items():
            by_file[file_name].append((name, stored))
        shapes: Shapes = {}
        for file_name, names in by_file.items():
            with self._open(file_name) as file:
                shapes |= {name: tuple(file.get_slice(stored).get_shape()) for name, stored in names}
        return shapes

    def shape(self, name: str) -> tuple[int, ...] | None:
        """The shape of one tensor, or None if no file has it."""
        if name not in self._locations:
            return None
        with self._slice(name) as tensor:
            return tuple(tensor.get_shape())

    def read(self, name: str, rows: slice = _ALL, columns: slice = _ALL) -> Tensor:
        """A slice of one tensor. FP8 weights come dequantized, in fp32."""
        with self._slice(name) as tensor:
            shape = tensor.get_shape()
            values: Tensor = tensor[rows, columns] if len(shape) == 2 else tensor[rows]
        if values.is_floating_point() and values.itemsize > 1:
            return values
        scales = name + _SCALE_SUFFIX
        blocks = tuple(-(-size // block) for size, block in zip(shape, self._block, strict=False))
        if not values.is_floating_point() or not blocks or self.shape(scales) != blocks:
            raise HubRefusedError(
                f"{self._folder} has {name} as {values.dtype}, without a scale for each block of "
                "quantization_config.weight_block_size; use weights in bf16, fp16, fp32 or block-scaled FP8"
            )
        block_row = torch.arange(shape[0])[rows] // self._block[0]
        block_column = torch.arange(shape[1])[columns] // self._block[1]
        return values.float().mul_(self.read(scales)[block_row][:, block_column])

    @contextmanager
    def _slice(self, name: str) -> Iterator[Any]:
        file_name, stored = self._locations[name]
        with self._open(file_name) as file:
            yield file.get_slice(stored)

    @contextmanager
    def _open(self, name: str) -> Iterator[Any]:
        try:
            with safe_open(self._folder / name, "pt") as file:
                yield file
        except SafetensorError as error:
            raise HubRefusedError(
                f"{(self._folder / name).resolve()} is damaged or cut short ({error}); "
                "delete it and fetch it again, with git lfs if it came from a clone"
            ) from None


def config_differences(theirs: HfConfig, recipe: Recipe) -> list[str]:
    """Says each way in which a config.json describes another model than the recipe does."""
    return [
        *listed_mismatches(theirs.model, recipe.model),
        *(f"it has {setting}, which Kubetron lacks" for setting in theirs.unsupported),
        *(f"megatron.transformer.{name} is only set here" for name in recipe.megatron.architecture()),
    ]


def unfilled_tensors(model: Model, shapes: Shapes) -> dict[str, str]:
    """The model's tensors that files with these `shapes` cannot wholly fill, each with the reason."""
    return {
        name: f"{name} is {list(shapes[name])} there and {list(tensor.shape_of(name))} here"
        if name in shapes
        else f"{name} is missing"
        for tensor in architecture_for(model).tensors(model).values()
        for name in tensor.parts
        if _fitting_rows(tensor, name, shapes.get(name)) < tensor.parts[name]
    }


def grown_vocabularies(model: Model, shapes: Shapes) -> dict[str, int]:
    """The `unfilled_tensors` that lack only the rows of new tokens, each with the rows that it has."""
    return {
        name: rows
        for tensor in architecture_for(model).tensors(model).values()
        for name in tensor.parts
        if 0 < (rows := _fitting_rows(tensor, name, shapes.get(name))) < tensor.parts[name]
    }


def surplus_tensors(model: Model, reader: SafetensorsReader, shapes: Shapes) -> Iterator[str]:
    """Says what the files hold that the model would silently do without."""
    architecture = architecture_for(model)
    wanted = {name for tensor in architecture.tensors(model).values() for name in tensor.parts}
    for name in sorted(shapes.keys() - wanted):
        if not architecture.may_skip(model, name) and not name.endswith(_UNUSED_SUFFIXES):
            yield f"{name} has no place here"
    tied = (architecture.embedding, architecture.output_layer)
    if model.tied_embeddings and all(name in shapes for name in tied):
        embedding, output = (reader.read(name, slice(0, 1)) for name in tied)
        if not embedding.float().equal(output.float()):
            yield f"{architecture.output_layer} is no copy of the embedding, and model.tiedEmbeddings is true"


@torch.no_grad()
def load_shards(shards: Iterable[ShardedTensor], model: Model, folder: Path) -> None:
    """Fills a rank's shards of the weights, and of the optimizer's fp32 copy of them, from a model's folder.

    What the files lack keeps its initial values.
    """
    architecture = architecture_for(model)
    reader, tensors = SafetensorsReader(folder, architecture), architecture.tensors(model)
    for shard in shards:
        key = shard.key.removeprefix(MAIN_PARAM_PREFIX)
        if tensor := tensors.get(layer_key(key, shard.global_offset)):
            _load_shard(shard, tensor, stacked_axes(key), reader)


def _load_shard(shard: ShardedTensor, tensor: Fused, stacked: int, reader: SafetensorsReader) -> None:
    top, *left = shard.global_offset[stacked:]
    values = shard.data[(0,) * (shard.data.ndim - len(tensor.shape))]
    columns = slice(left[0], left[0] + values.size(1)) if left else _ALL
    usable = {name: _fitting_rows(tensor, name, reader.shape(name)) for name in tensor.parts}
    for name, source, target in tensor.spans(top, top + len(values)):
        if (count := min(source.stop, usable[name]) - source.start) > 0:
            values[target][:count] = reader.read(name, slice(source.start, source.start + count), columns)


def _fitting_rows(tensor: Fused, name: str, stored: tuple[int, ...] | None) -> int:
    """How many rows of a stored tensor fit: all or none, but of another vocabulary those that both have."""
    wanted = tensor.shape_of(name)
    if stored and tensor.is_vocabulary and stored[1:] == wanted[1:]:
        return min(stored[0], wanted[0])
    return wanted[0] if stored == wanted else 0
