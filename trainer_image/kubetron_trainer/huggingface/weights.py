"""Reads slices of the safetensors in a model's folder."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kubetron.huggingface.architectures.bert import modernized
from kubetron.huggingface.config import ConfigError, parse
from kubetron.huggingface.hub import RefusedError
from kubetron.recipe.base import Json

CONFIG, SINGLE_FILE, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
SCALE_SUFFIX = "_scale_inv"
ALL = slice(None)


def read_config(path: Path) -> Json:
    try:
        return parse(path.read_bytes())
    except ConfigError as error:
        raise RefusedError(f"{path} {error}; restore it") from None


def read_index(path: Path) -> dict[str, str]:
    """The file of each tensor."""
    try:
        return {name: str(file) for name, file in json.loads(path.read_bytes())["weight_map"].items()}
    except (ValueError, LookupError, TypeError, AttributeError):
        raise RefusedError(f"{path} is not an index of safetensors; fetch it again") from None


class Weights:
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
            raise RefusedError(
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
            raise RefusedError(
                f"{(self._folder / name).resolve()} is damaged or cut short ({error}); "
                "delete it and fetch it again, with git lfs if it came from a clone"
            ) from None
