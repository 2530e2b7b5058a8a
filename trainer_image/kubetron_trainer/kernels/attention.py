"""Causal, padded and packed attention on torch's fused kernels.

On a GPU these never hold the whole matrix of scores. Shapes are [sequence, batch, heads, head width], as
Megatron passes them.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region, get_cuda_rng_tracker
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

POSITION_STEP = 128  # rotary angles and cuDNN's plans are cached for each longest length

# Not cuDNN's, which stops to build a plan for each length that it has not seen.
FOR_ANY_LENGTH = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass
class PackedSequences(PackedSeqParams):  # type: ignore[misc]
    """Where the examples of a packed row begin and end, as both sets of kernels take it."""

    lengths: tuple[int, ...] = ()
    """On the host, so that no layer waits for the device to learn them."""

    @classmethod
    def of(cls, on_host: Tensor, on_device: Tensor, *, restarts_positions: bool) -> Self:
        """Describes a row by two copies of its bounds: 0 and then each example's end, before any CP split.

        Rotary attention sees only the distance between two positions, so they need not restart at each
        example. Where they run on through the row, they can be applied to all of it at once.
        """
        lengths = tuple(end - start for start, end in pairwise(on_host.tolist()))
        step = POSITION_STEP * parallel_state.get_context_parallel_world_size()
        positions = -(-max(lengths) // step) * step if restarts_positions else sum(lengths)
        packed = cls(lengths=lengths)
        packed.qkv_format = "thd"
        packed.cu_seqlens_q = packed.cu_seqlens_kv = on_device
        packed.max_seqlen_q = packed.max_seqlen_kv = positions
        return packed


class CausalAttention(nn.Module):
    """A decoder's core attention, with context parallelism and packed rows."""

    def __init__(
        self,
        config: TransformerConfig,
        pg_collection: ProcessGroupCollection,
        softmax_scale: float | None = None,
        **_: object,
    ) -> None:
        super().__init__()
        self.scale = softmax_scale
        self.dropout = config.attention_dropout
        self.sequence_parallel = config.sequence_parallel
        self.context_group = pg_collection.cp

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: None,
        packed_seq_params: PackedSequences | None = None,
        **_: object,
    ) -> Tensor:
        """Packed examples come as one row, with no batch axis. Each is attended to alone, with no mask."""
        lengths = [len(query)]
        if packed_seq_params:
            query, key, value = query[:, None], key[:, None], value[:, None]
            lengths = [length // self.context_group.size() for length in packed_seq_params.lengths]
        keys, values = self._gather_sequences(key, lengths), self._gather_sequences(value, lengths)
        with sdpa_kernel(FOR_ANY_LENGTH) if packed_seq_params else nullcontext():
            outputs = list(map(self._attend_local_queries, _split(query, lengths), keys, values))
        output = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        return output[:, 0] if packed_seq_params else output

    def _attend_local_queries(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self.context_group.size() == 1:
            return self._attend(query, key, value)
        # The sequence is cut into 2 x CP parts, and rank r holds the r-th from each end.
        part, rank = len(query) // 2, self.context_group.rank()
        ends = (part * (rank + 1), len(key) - part * rank)
        halves = zip(query.chunk(2), ends, strict=True)
        return torch.cat([self._attend(half, key[:end], value[:end]) for half, end in halves])

    def _gather_sequences(self, local: Tensor, lengths: list[int]) -> Sequence[Tensor]:
        if self.context_group.size() == 1:
            return _split(local, lengths)
        gathered = gather_from_sequence_parallel_region(local.contiguous(), group=self.context_group)
        by_rank = [_split(share, lengths) for share in gathered.chunk(self.context_group.size())]
        halves = [
            zip(*(share.chunk(2) for share in shares), strict=True) for shares in zip(*by_rank, strict=True)
        ]
        return [torch.cat([*fronts, *reversed(backs)]) for fronts, backs in halves]

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """The queries are those of the last positions that `key` covers."""
        mask = causal_lower_right(len(query), len(key)) if len(query) < len(key) else None
        # In fp32 or with a mask, `enable_gqa` takes the kernel that holds all the scores.
        gqa = mask is None and query.dtype != torch.float32
        if not gqa:
            key, value = _repeat_kv_heads(key, value, query.size(2))
        query, key, value = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
        dropout = self.dropout if self.training else 0.0
        with _dropout_rng(dropout, self.sequence_parallel):
            output = F.scaled_dot_product_attention(
                query, key, value, mask, dropout, is_causal=mask is None, scale=self.scale, enable_gqa=gqa
            )
        return output.permute(2, 0, 1, 3).flatten(2)


class PaddedAttention(nn.Module):
    """Core attention in which every query sees every key but padding. The mask is [batch, 1, 1, keys]."""

    def __init__(self, config: TransformerConfig, softmax_scale: float | None = None, **_: object) -> None:
        super().__init__()
        self.scale = softmax_scale
        self.dropout = config.attention_dropout
        self.sequence_parallel = config.sequence_parallel

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, is_padding: Tensor | None, **_: object
    ) -> Tensor:
        key, value = _repeat_kv_heads(key, value, query.size(2))
        query, key, value = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
        is_seen = None if is_padding is None else ~is_padding
        dropout = self.dropout if self.training else 0.0
        with _dropout_rng(dropout, self.sequence_parallel):
            output = F.scaled_dot_product_attention(query, key, value, is_seen, dropout, scale=self.scale)
        return output.permute(2, 0, 1, 3).flatten(2)


def _split(rows: Tensor, lengths: list[int]) -> Sequence[Tensor]:
    return rows.split(lengths) if len(lengths) > 1 else [rows]  # a split's backward pass copies


def _repeat_kv_heads(key: Tensor, value: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    if (repeats := heads // key.size(2)) > 1:
        return key.repeat_interleave(repeats, dim=2), value.repeat_interleave(repeats, dim=2)
    return key, value


def _dropout_rng(dropout: float, sequence_parallel: bool) -> AbstractContextManager[None]:
    """Tensor ranks hold different heads, so need different masks. With SP Megatron has forked already."""
    return get_cuda_rng_tracker().fork() if dropout and not sequence_parallel else nullcontext()
