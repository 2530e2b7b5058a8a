"""Rotary positions in one pass over the queries and keys. Megatron's plain layers make seven."""

from typing import Any

import torch
from megatron.core.transformer.attention import SelfAttention
from torch import Tensor


class RotaryAttention(SelfAttention):  # type: ignore[misc]
    def _adjust_key_value_for_inference(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Megatron calls this in training too, just before it rotates by the angles that this hands back."""
        query, key, value, angles, *rest = super()._adjust_key_value_for_inference(*args, **kwargs)
        is_plain = not self.config.rotary_interleaved and self._yarn_concentration_factor == 1
        if angles and is_plain and angles[0].shape == (len(query), 1, 1, query.size(-1)):
            query, key = _Rotation.apply(query, key, angles[0])  # type: ignore[no-untyped-call]
            angles = None
        # As a view, the values would keep the queries and keys from before their rotation in memory.
        return query, key, value.contiguous(), angles, *rest


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
        ctx.angles = angles = angles.chunk(2, dim=-1)[0]  # the two halves are the same
        return _rotate_both(query.detach(), key.detach(), angles.cos(), angles.sin())

    @staticmethod
    def backward(ctx: Any, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor, None]:
        return *_rotate_both(query, key, ctx.angles.cos(), -ctx.angles.sin()), None


@torch.compile
def _rotate_both(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return _rotate(query, cos, sin), _rotate(key, cos, sin)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    halves = (first * cos - second * sin, second * cos + first * sin)
    return torch.cat([half.to(heads.dtype) for half in halves], dim=-1)
