"""RETRO's two cross-attentions. Heads are [sequence, batch, heads, head width], as Megatron has them.

Chunks are cut between the linear layers, where each tensor rank has all tokens, so sequence parallelism
needs nothing more. The encoder's batch runs over (neighbor, chunk, sequence): a reshape then lays the
neighbors of one chunk side by side.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch.nn.functional as F
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.common.embeddings.rope_utils import apply_rotary_pos_emb
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn

from kubetron_trainer.kernels.attention import PaddedAttention
from kubetron_trainer.kernels.interface import Kernels

type Norm = Callable[[], nn.Module]


class Geometry(NamedTuple):
    """What all layers of one forward pass share."""

    angles: Tensor
    """Rotary, for the positions of a sequence or a neighbor, whichever has more."""
    is_text: Tensor
    """[neighbors, chunks x batch, 2 x chunk size]"""

    @property
    def chunk_size(self) -> int:
        return self.is_text.size(-1) // 2


def padding_mask(is_text: Tensor) -> Tensor:
    """For rows of keys. A softmax over no key is NaN, so a row with no text hides none: ignore its output."""
    return (~is_text & is_text.any(dim=-1, keepdim=True))[:, None, None]


class CrossAttention(MegatronModule):  # type: ignore[misc]
    """With its norm and its residual."""

    def __init__(self, config: TransformerConfig, kernels: Kernels, norm: Norm) -> None:
        super().__init__(config)
        hidden, width = config.hidden_size, config.num_attention_heads * config.kv_channels
        column, row = kernels.linears()
        shared = {"config": config, "skip_bias_add": False, "is_expert": False}
        inward = shared | {"init_method": config.init_method, "gather_output": False, "bias": True}
        outward = shared | {"init_method": config.output_layer_init_method, "input_is_parallel": True}
        self.norm = norm()
        self.linear_q = column(hidden, width, **inward)
        self.linear_kv = column(hidden, 2 * width, **inward)
        self.core_attention = PaddedAttention(config)
        # No bias, so that a token with nothing to read passes unchanged.
        self.linear_proj = row(width, hidden, bias=False, **outward)

    def forward(self, states: Tensor, context: Tensor, geometry: Geometry) -> Tensor:
        config = self.config
        query = self.linear_q(self.norm(states))[0].unflatten(-1, (-1, config.kv_channels))
        key, value = self.linear_kv(context)[0].unflatten(-1, (-1, 2 * config.kv_channels)).chunk(2, dim=-1)
        read, _ = self.linear_proj(self._attend(query, key, value, geometry).contiguous())
        add = get_bias_dropout_add(self.training, config.bias_dropout_fusion)
        summed: Tensor = add((read, None), states, config.hidden_dropout)
        return summed

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, geometry: Geometry) -> Tensor:
        raise NotImplementedError

    def _rotated(self, heads: Tensor, geometry: Geometry, first: int = 0) -> Tensor:
        angles = geometry.angles[first : first + len(heads)]
        rotated: Tensor = apply_rotary_pos_emb(heads, angles, self.config)
        return rotated


class ChunkReader(CrossAttention):
    """In the encoder: each token of a neighbor attends to the whole chunk that retrieved it."""

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, geometry: Geometry) -> Tensor:
        key, value = (_by_chunk(heads, geometry.chunk_size) for heads in (key, value))
        queries = _side_by_side(self._rotated(query, geometry), geometry)
        read: Tensor = self.core_attention(queries, self._rotated(key, geometry), value, None)
        return read.reshape(*query.shape[:2], -1)


class NeighborReader(CrossAttention):
    """In the decoder: a chunk's neighbors serve its last token, and all but the last of the next chunk."""

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, geometry: Geometry) -> Tensor:
        (length, batch), size = query.shape[:2], geometry.chunk_size
        shift = size - 1
        shifted = _by_chunk(F.pad(query[shift:], (0, 0, 0, 0, 0, 0, 0, shift)), size)
        is_text = geometry.is_text.permute(1, 2, 0).flatten(1)
        read = self.core_attention(
            self._rotated(shifted, geometry, first=shift),  # a neighbor lines up with the chunk it is like
            _side_by_side(self._rotated(key, geometry), geometry),
            _side_by_side(value, geometry),
            padding_mask(is_text),
        )
        read = read.masked_fill(~is_text.any(dim=1, keepdim=True), 0)
        in_order = read.unflatten(1, (-1, batch)).transpose(0, 1).flatten(0, 1)
        return F.pad(in_order[: length - shift], (0, 0, 0, 0, shift, 0))


def _by_chunk(heads: Tensor, size: int) -> Tensor:
    """From [sequence, batch] to [chunk size, chunks x batch]."""
    return heads.reshape(-1, size, *heads.shape[1:]).transpose(0, 1).flatten(1, 2)


def _side_by_side(heads: Tensor, geometry: Geometry) -> Tensor:
    """From [tokens, neighbors x chunks x batch] to [tokens x neighbors, chunks x batch]."""
    return heads.reshape(-1, geometry.is_text.size(1), *heads.shape[2:])
