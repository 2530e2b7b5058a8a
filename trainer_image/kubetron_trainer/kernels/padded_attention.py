"""Attention in which every query sees every key, but no padding."""

from contextlib import nullcontext

import torch.nn.functional as F
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn


class PaddedAttention(nn.Module):
    """Shapes are [sequence, batch, heads, head width], and the mask's is [batch, 1, 1, keys]."""

    def __init__(self, config: TransformerConfig, softmax_scale: float | None = None, **_: object) -> None:
        super().__init__()
        self.scale = softmax_scale
        self.dropout = config.attention_dropout
        self.sequence_parallel = config.sequence_parallel

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, is_padding: Tensor | None, **_: object
    ) -> Tensor:
        if (sharing := query.size(2) // key.size(2)) > 1:
            key, value = key.repeat_interleave(sharing, dim=2), value.repeat_interleave(sharing, dim=2)
        query, key, value = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
        is_seen = None if is_padding is None else ~is_padding
        dropout = self.dropout if self.training else 0.0
        # Tensor ranks hold different heads, so need different masks. With SP Megatron has forked already.
        with get_cuda_rng_tracker().fork() if dropout and not self.sequence_parallel else nullcontext():
            output = F.scaled_dot_product_attention(query, key, value, is_seen, dropout, scale=self.scale)
        return output.permute(2, 0, 1, 3).flatten(2)
