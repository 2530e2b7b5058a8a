"""The values under a recipe's `megatron`, as Megatron's configurations take them."""

from typing import Any

import torch
from megatron.core.transformer.enums import AttnBackend

from kubetron.recipe.base import Json


def decoded(values: Json) -> dict[str, Any]:
    """The rules have checked each name and its kind."""
    return {name: _decode(name, value) for name, value in values.items()}


def _decode(name: str, value: Any) -> Any:
    if name.endswith("_dtype"):
        return getattr(torch, value)
    if name == "attention_backend":
        return AttnBackend[value]
    return tuple(value) if name == "window_size" else value
