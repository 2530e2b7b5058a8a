"""A split of the layers by what they cost. The plain one takes the embedding and the loss for a layer each,
but the embedding costs almost nothing, and the loss of a small model as much as several layers."""

from functools import lru_cache

from kubetron.recipe.layout_string import abbreviate
from kubetron.recipe.schema.model import Model


def tail_cost(model: Model, sequence_length: int) -> float:
    """Of the loss and the prediction layers, in layers. Only matrix products are counted."""
    moe, width = model.moe, model.attention_heads * model.head_dim
    inner = moe.top_k * moe.ffn_hidden_size + moe.shared_ffn_hidden_size
    columns = (model.gates + 1) * (inner if moe.experts else model.ffn_hidden_size)
    columns += 2 * width + (0 if model.mla.kv_rank else 2 * model.kv_heads * model.head_dim)
    loss = model.vocab_size / (columns + sequence_length * width / model.hidden_size)
    return loss + model.mtp.layers * (1 + loss)


@lru_cache(maxsize=512)
def split_by_cost(layers: int, predictions: int, tail: float, ranks: int, chunks: int) -> str:
    """Each layer goes to the rank with the least work, and there to the lightest chunk.

    Later ranks go first, since they hold fewer activations. Only the ends may be left with no layer.
    """
    stages = ranks * chunks
    counts = [int(0 < stage < stages - 1) for stage in range(stages)]
    costs = [*map(float, counts[:-1]), tail]
    loads = [sum(costs[rank::ranks]) for rank in range(ranks)]
    for _ in range(layers - sum(counts)):
        rank = min(reversed(range(ranks)), key=loads.__getitem__)
        stage = min(reversed(range(rank, stages, ranks)), key=costs.__getitem__)
        counts[stage] += 1
        costs[stage] += 1
        loads[rank] += 1
    parts = ["t" * count for count in counts]
    parts[0] = f"E{parts[0]}"
    parts[-1] += "m" * predictions + "L"
    return abbreviate(parts)
