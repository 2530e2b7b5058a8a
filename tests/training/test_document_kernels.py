"""What each kernel for documents is handed, at random bounds and layouts, against a block-diagonal mask.

Flash attention and Transformer Engine need a GPU. Each has a stand-in here, which follows its arguments as
its documentation defines them, and makes the checks that it would.
"""

from itertools import pairwise
from random import Random
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from tests.training.harness import in_worker

HEADS, KV_HEADS, WIDTH, SCALE = 4, 2, 8, 0.3


def attend(query, key, value, is_seen):
    """Over [tokens, heads, head width]."""
    key, value = (each.repeat_interleave(HEADS // KV_HEADS, 1).transpose(0, 1) for each in (key, value))
    scores = SCALE * query.transpose(0, 1) @ key.transpose(1, 2)
    return (scores.masked_fill(~is_seen, -1e30).softmax(-1) @ value).transpose(0, 1)


def attend_packed(query, key, value, query_ends, key_ends, most_queries, most_keys, *, from_last_key):
    import torch

    assert query_ends.dtype == key_ends.dtype == torch.int32
    assert (query_ends[-1], key_ends[-1], key.shape) == (len(query), len(key), value.shape)
    is_seen = torch.zeros(len(query), len(key), dtype=torch.bool)
    for (top, bottom), (left, right) in zip(pairwise(query_ends), pairwise(key_ends), strict=True):
        queries, keys = int(bottom - top), int(right - left)
        assert 0 < queries <= most_queries <= most_keys >= keys
        is_seen[top:bottom, left:right] = torch.ones(queries, keys).tril(
            keys - queries if from_last_key else 0
        )
    return attend(query, key, value, is_seen)


def flash(*arguments, scale, window_size, enable_gqa):
    assert (scale, window_size, enable_gqa) == (SCALE, (-1, 0), True)
    return attend_packed(*arguments, from_last_key=True)


class TransformerEngine:
    def __init__(self, k_channels, v_channels, **_):
        self.widths = (k_channels, v_channels)

    def forward(self, query, key, value, attention_mask, attn_mask_type, attention_bias, packed):
        assert (key.size(-1), value.size(-1)) == self.widths
        assert (attention_mask, attention_bias, packed.qkv_format, packed.local_cp_size) == (
            None,
            None,
            "thd",
            1,
        )
        from_last_key = {"padding_causal": False, "padding_causal_bottom_right": True}[attn_mask_type.name]
        sizes = (packed.cu_seqlens_q, packed.cu_seqlens_kv, packed.max_seqlen_q, packed.max_seqlen_kv)
        return attend_packed(query, key, value, *sizes, from_last_key=from_last_key).flatten(1)


def gap_of_a_random_case(kernel, draw):
    import torch

    from kubetron_trainer.kernels import documents

    ranks, rows, value_width = draw.randint(1, 4), draw.randint(1, 3), draw.choice([WIDTH, 6])
    length, rank, chance = (
        2 * ranks * draw.randint(1, 5),
        draw.randrange(ranks),
        draw.choice([0, 0.1, 0.3, 1]),
    )
    bounds = [at for at in range(rows * length + 1) if at % length == 0 or draw.random() < chance]
    shapes = ((HEADS, WIDTH), (KV_HEADS, WIDTH), (KV_HEADS, value_width))
    whole = [torch.randn(length, rows, *shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def share(tensor, rank):
        parts = tensor.chunk(2 * ranks)
        return torch.cat([parts[rank], parts[-1 - rank]])

    document = torch.bucketize(torch.arange(rows * length), torch.tensor(bounds), right=True)
    flat = attend(
        *(each.transpose(0, 1).flatten(0, 1) for each in whole), (document[:, None] == document).tril()
    )
    expected = share(flat.reshape(rows, length, -1).transpose(0, 1), rank)

    attention = (
        documents.within_documents(TransformerEngine) if kernel == "te" else documents.DocumentAttention
    )
    module = attention(
        config=SimpleNamespace(attention_dropout=0, sequence_parallel=False),
        pg_collection=SimpleNamespace(cp=SimpleNamespace(rank=lambda: rank, size=lambda: ranks)),
        softmax_scale=SCALE,
        k_channels=WIDTH,
        v_channels=value_width,
    )
    gathered = [torch.cat([share(each, other) for other in range(ranks)]) for each in whole[1:]]
    with (
        patch.object(documents, "gather_from_sequence_parallel_region", side_effect=gathered),
        patch.object(documents, "_suits_flash", return_value=kernel == "flash"),
        patch.object(documents, "varlen_attn", autospec=True, side_effect=flash),
    ):
        output = module.forward(*(share(each, rank) for each in whole), torch.tensor(bounds))
    weights = torch.randn_like(expected)
    ours, theirs = ([each, *torch.autograd.grad(each, whole, weights)] for each in (output, expected))
    return max((one - other).abs().max().item() for one, other in zip(ours, theirs, strict=True))


def largest_gap(kernel):
    import torch

    torch.manual_seed(0)
    return max(gap_of_a_random_case(kernel, Random(seed)) for seed in range(40))


@pytest.mark.parametrize("kernel", ["a call for each", "flash", "te"])
def test_outputs_and_gradients_are_those_of_a_block_diagonal_mask(kernel):
    assert in_worker(largest_gap, kernel) < 1e-12
