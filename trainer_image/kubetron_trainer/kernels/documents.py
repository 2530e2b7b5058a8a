"""Causal attention that stays within a document, for `data.documentMask`.

A micro-batch keeps its shape and its split over the ranks, so that routers, rotary positions and the pipeline
see what they would without the mask. Only core attention lays the rows end to end, as the kernels for packed
sequences take them. Rotary attention sees only the distance between two positions, so they need not restart.

Megatron's ring over context ranks would need each document padded to a multiple of 2 x CP. So keys and values
are gathered instead, and a document that began on another rank has more keys here than queries.

The documents' bounds come as Megatron's `attention_mask`, which reaches every layer, recomputed or not. They
are on the host, so that no layer waits for the device: 0, and then each document's end, row after row.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.distributed import ProcessGroup
from torch.nn.attention import sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

from kubetron_trainer.kernels.attention import FOR_ANY_LENGTH, POSITION_STEP, CausalAttention

CACHED_MICRO_BATCHES = 64  # as many as a long pipeline has in flight
FLASH_ALIGNMENT = 8  # of a head's width

# Megatron hands Transformer Engine the name of a mask type, and its own enum lacks the second.
ThdMaskType = Enum("ThdMaskType", ["padding_causal", "padding_causal_bottom_right"])


@dataclass(frozen=True)
class DocumentSpans:
    """This rank's stretches of each document. A stretch's queries are the last positions of its keys."""

    query_lengths: list[int]
    key_lengths: list[int]
    packed: PackedSeqParams
    """The same on the device."""
    key_index: Tensor | None
    """With CP: where each key is among the gathered ones."""


type SpanKernel = Callable[[Tensor, Tensor, Tensor, DocumentSpans], Tensor]
"""Attends over queries, keys and values of the shape [tokens, heads, head width]."""


class DocumentAttention(CausalAttention):
    """Core attention within documents, on torch's kernels."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, **_: object) -> Tensor:  # type: ignore[override]
        if len(bounds) == query.size(1) + 1 and self.context_group.size() == 1:
            return self._attend(query, key, value)  # each row is one document, so cuDNN's kernel may run
        return attend_within_documents(query, key, value, bounds, self.context_group, self._attend_spans)

    def _attend_spans(self, query: Tensor, key: Tensor, value: Tensor, spans: DocumentSpans) -> Tensor:
        if not (self.training and self.dropout) and _suits_flash(query, key, value):
            packed = spans.packed
            output = varlen_attn(
                query,
                key,
                value,
                packed.cu_seqlens_q,
                packed.cu_seqlens_kv,
                packed.max_seqlen_q,
                packed.max_seqlen_kv,
                scale=self.scale,
                window_size=(-1, 0),  # causal, counted from the last key
                enable_gqa=True,
            )
            assert isinstance(output, Tensor)
            return output
        queries = query[:, None].split(spans.query_lengths)
        keys, values = (each[:, None].split(spans.key_lengths) for each in (key, value))
        with sdpa_kernel(FOR_ANY_LENGTH):
            return torch.cat(list(map(self._attend, queries, keys, values)))


def within_documents(base: Any) -> type[torch.nn.Module]:
    """Derives core attention within documents from Megatron's `TEDotProductAttention`."""

    class TeDocumentAttention(base):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            if "v_channels" in kwargs:  # latent attention, whose values come padded
                kwargs["v_channels"] = max(kwargs["k_channels"], kwargs["v_channels"])
            super().__init__(*args, **kwargs)
            self.context_group = kwargs["pg_collection"].cp

        def forward(self, query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, **_: object) -> Tensor:
            return attend_within_documents(query, key, value, bounds, self.context_group, self._attend_spans)

        def _attend_spans(self, query: Tensor, key: Tensor, value: Tensor, spans: DocumentSpans) -> Tensor:
            is_split = self.context_group.size() > 1
            mask_type = ThdMaskType.padding_causal_bottom_right if is_split else ThdMaskType.padding_causal
            output: Tensor = super().forward(query, key, value, None, mask_type, None, spans.packed)
            return output

    return TeDocumentAttention


def attend_within_documents(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, group: ProcessGroup, kernel: SpanKernel
) -> Tensor:
    """Runs a kernel for packed sequences on tensors of the shape [sequence, batch, heads, head width]."""
    (length, rows, heads, width), value_width = query.shape, value.size(-1)
    spans = document_spans(tuple(bounds.tolist()), rows, group.rank(), group.size(), query.device)

    def seen(local: Tensor) -> Tensor:
        if spans.key_index is None:
            return _end_to_end(local)
        gathered: Tensor = gather_from_sequence_parallel_region(local.contiguous(), group=group)
        return gathered.flatten(0, 1).index_select(0, spans.key_index)

    key, value = seen(key), seen(value)
    if value_width < width:  # flash attention has one width, so Megatron too pads packed latent values
        value = F.pad(value, (0, width - value_width))
    output = kernel(_end_to_end(query), key, value, spans).view(rows, length, heads, -1)
    return output[..., :value_width].transpose(0, 1).flatten(2).contiguous()


@lru_cache(CACHED_MICRO_BATCHES)
def document_spans(
    bounds: tuple[int, ...], rows: int, rank: int, ranks: int, device: torch.device
) -> DocumentSpans:
    """What one of `ranks` context ranks attends to. All layers share the result."""
    length = bounds[-1] // rows
    # With CP a row is cut into 2 x CP parts, and rank r holds the r-th from each end.
    part, mine = (length // (2 * ranks), (rank, 2 * ranks - 1 - rank)) if ranks > 1 else (length, (0,))
    query_lengths, key_lengths, seen = [], [], []
    for start in (row * length + number * part for row in range(rows) for number in mine):
        end = start + part
        first, *inner = bounds[bisect_right(bounds, start) - 1 : bisect_left(bounds, end)]
        query_lengths += [after - before for before, after in pairwise([start, *inner, end])]
        key_lengths += [after - before for before, after in pairwise([first, *inner, end])]
        seen.append(torch.arange(first, end))
    packed = PackedSeqParams(
        qkv_format="thd",
        cu_seqlens_q=_cumulative(query_lengths, device),
        cu_seqlens_kv=_cumulative(key_lengths, device),
        max_seqlen_q=-(-max(query_lengths) // POSITION_STEP) * POSITION_STEP,
        max_seqlen_kv=-(-max(key_lengths) // POSITION_STEP) * POSITION_STEP,
        local_cp_size=1,  # turns off Transformer Engine's own exchange of keys
    )
    index = _to_device(_gathered_order(rows, length, ranks)[torch.cat(seen)], device) if ranks > 1 else None
    return DocumentSpans(query_lengths, key_lengths, packed, index)


def _gathered_order(rows: int, length: int, ranks: int) -> Tensor:
    """For each token, row after row, its place in a gathered [rank, half, position, row]."""
    fronts, backs = torch.arange(length * rows).view(ranks, 2, -1, rows).unbind(1)
    return torch.cat([fronts, backs.flip(0)]).view(length, rows).T.flatten()


def _end_to_end(rows: Tensor) -> Tensor:
    return rows.transpose(0, 1).flatten(0, 1)


def _cumulative(lengths: Sequence[int], device: torch.device) -> Tensor:
    return _to_device(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32), device)


def _to_device(tensor: Tensor, device: torch.device) -> Tensor:
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def _suits_flash(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether one kernel can take all the documents. If not, each gets a fused call of its own."""
    if not query.is_cuda or query.size(-1) % FLASH_ALIGNMENT:
        return False
    query, key, value = (each.transpose(0, 1)[None] for each in (query, key, value))
    return can_use_flash_attention(SDPAParams(query, key, value, None, 0.0, False, True))
