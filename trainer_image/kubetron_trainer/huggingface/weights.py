"""Reads a model's safetensors, matches them with the recipe's model, and loads a rank's slices.

Reads slices of the safetensors in a model's folder.

Whether a model's config and weights are those of a recipe's `model`.

Fills a rank's own slices of the model from Hugging Face's files.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kubetron.huggingface.architectures import bert, decoder
from kubetron.huggingface.architectures.bert import modernized
from kubetron.huggingface.architectures.decoder import tensors_of
from kubetron.huggingface.config import Architecture, ConfigError, mismatches, parse
from kubetron.huggingface.hub import HubRefusedError
from kubetron.huggingface.tensors import Fused, numbered, stacked_axes
from kubetron.recipe.base import Json
from kubetron.recipe.schema.model import Model
from kubetron.recipe.schema.spec import Recipe

CONFIG, SINGLE_FILE, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
SCALE_SUFFIX = "_scale_inv"
ALL = slice(None)

MAX_LISTED = 6
# Buffers that old releases of transformers saved, and copies of tied weights.
UNUSED = (SCALE_SUFFIX, ".inv_freq", ".position_ids", "decoder.bias", decoder.OUTPUT, bert.OUTPUT)

EXACT_COPY = "optimizer.state.param."


def read_config(path: Path) -> Json:
    try:
        return parse(path.read_bytes())
    except ConfigError as error:
        raise HubRefusedError(f"{path} {error}; restore it") from None


def read_index(path: Path) -> dict[str, str]:
    """The file of each tensor."""
    try:
        return {name: str(file) for name, file in json.loads(path.read_bytes())["weight_map"].items()}
    except (ValueError, LookupError, TypeError, AttributeError):
        raise HubRefusedError(f"{path} is not an index of safetensors; fetch it again") from None


class SafetensorsReader:
    """A file is mapped only for the length of one read, so no more than a slice is ever in memory."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        if (folder / SINGLE_FILE).exists():
            with self._open(SINGLE_FILE) as file:
                files = dict.fromkeys(file.keys(), SINGLE_FILE)
        else:
            files = read_index(folder / INDEX)
        self._places = {modernized(name): (file, name) for name, file in files.items()}
        quantization = read_config(folder / CONFIG).get("quantization_config") or {}
        self._block: list[int] = quantization.get("weight_block_size") or []

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """It opens every file, which shows that each is whole."""
        by_file = defaultdict(list)
        for name, (file_name, stored) in self._places.items():
            by_file[file_name].append((name, stored))
        shapes: dict[str, tuple[int, ...]] = {}
        for file_name, names in by_file.items():
            with self._open(file_name) as file:
                shapes |= {name: tuple(file.get_slice(stored).get_shape()) for name, stored in names}
        return shapes

    def shape(self, name: str) -> tuple[int, ...] | None:
        if name not in self._places:
            return None
        with self._slice(name) as tensor:
            return tuple(tensor.get_shape())

    def read(self, name: str, rows: slice = ALL, columns: slice = ALL) -> Tensor:
        """FP8 weights come scaled, in fp32."""
        with self._slice(name) as tensor:
            shape = tensor.get_shape()
            values: Tensor = tensor[rows, columns] if len(shape) == 2 else tensor[rows]
        if values.is_floating_point() and values.itemsize > 1:
            return values
        scales = name + SCALE_SUFFIX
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
        file_name, stored = self._places[name]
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


def config_differences(theirs: Architecture, recipe: Recipe) -> list[str]:
    return [
        *(
            f"model.{path} is {there} there and {here} here"
            for path, there, here in mismatches(theirs.model, recipe.model)
        ),
        *(f"it has {setting}, which Kubetron lacks" for setting in theirs.unsupported),
        *(f"megatron.transformer.{name} is only set here" for name in recipe.megatron.architecture()),
    ]


def fitting_rows(tensor: Fused, name: str, stored: tuple[int, ...] | None) -> int:
    """All or none, but of another vocabulary the tokens that both have."""
    wanted = tensor.shape_of(name)
    if stored and tensor.is_vocabulary and stored[1:] == wanted[1:]:
        return min(stored[0], wanted[0])
    return wanted[0] if stored == wanted else 0


def unmatched(model: Model, shapes: dict[str, tuple[int, ...]]) -> dict[str, str]:
    """Our tensors that their files cannot wholly fill, each with the reason."""
    return {
        name: f"{name} is {list(shapes[name])} there and {list(tensor.shape_of(name))} here"
        if name in shapes
        else f"{name} is missing"
        for tensor in decoder.tensors_of(model).values()
        for name in tensor.parts
        if fitting_rows(tensor, name, shapes.get(name)) < tensor.parts[name]
    }


def surplus(model: Model, weights: SafetensorsReader, shapes: dict[str, tuple[int, ...]]) -> Iterator[str]:
    """What their files hold that our model would silently do without."""
    ours = {name for tensor in decoder.tensors_of(model).values() for name in tensor.parts}
    for name in sorted(shapes.keys() - ours):
        layer = re.match(r"model\.layers\.([0-9]+)\.", name)
        is_prediction = layer and model.mla.kv_rank and int(layer[1]) >= model.layers
        if not is_prediction and not name.endswith(UNUSED):
            yield f"{name} has no place here"
    family = bert if model.family == "bert" else decoder
    if model.tied_embeddings and {family.EMBEDDING, family.OUTPUT} <= shapes.keys():
        embedding, output = (weights.read(name, slice(0, 1)) for name in (family.EMBEDDING, family.OUTPUT))
        if not embedding.float().equal(output.float()):
            yield f"{family.OUTPUT} is no copy of the embedding, and model.tiedEmbeddings is true"


def listed(items: Sequence[str]) -> str:
    more = f" and {len(items) - MAX_LISTED} more" if len(items) > MAX_LISTED else ""
    return ", ".join(items[:MAX_LISTED]) + more


@torch.no_grad()
def fill(shards: Iterable[ShardedTensor], model: Model, weights: SafetensorsReader) -> None:
    """Of the optimizer's shards it takes the fp32 weights. What their files lack stays as it was drawn."""
    tensors = tensors_of(model)
    for shard in shards:
        key = shard.key.removeprefix(EXACT_COPY)
        if tensor := tensors.get(numbered(key, shard.global_offset)):
            _fill(shard, tensor, stacked_axes(key), weights)


def _fill(shard: ShardedTensor, tensor: Fused, stacked: int, weights: SafetensorsReader) -> None:
    top, *left = shard.global_offset[stacked:]
    values = shard.data[(0,) * (shard.data.ndim - len(tensor.shape))]
    columns = slice(left[0], left[0] + values.size(1)) if left else ALL
    stored = {name: fitting_rows(tensor, name, weights.shape(name)) for name in tensor.parts}
    for name, theirs, ours in tensor.spans(top, top + len(values)):
        if (count := min(theirs.stop, stored[name]) - theirs.start) > 0:
            values[ours][:count] = weights.read(name, slice(theirs.start, theirs.start + count), columns)
