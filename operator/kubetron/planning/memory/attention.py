"""What attention keeps, from its norm to its output projection."""

from kubetron.planning.memory.cost import Cost
from kubetron.planning.memory.shapes import FP32, Shapes


def attention(shapes: Shapes) -> Cost:
    model = shapes.model
    projections = _latent(shapes) if model.mla.kv_rank else _plain(shapes)
    return projections + Cost(shapes.dropout(shapes.hidden, model.hidden_dropout))


def _plain(shapes: Shapes) -> Cost:
    model = shapes.model
    queries = shapes.split(model.attention_heads * model.head_dim)
    keys = shapes.split(max(model.kv_heads, shapes.sizes.tensor) * model.head_dim)
    kept = shapes.norm(shapes.hidden) + shapes.linear(shapes.hidden, "linear_qkv")
    kept += shapes.norm(queries + keys) * model.qk_norm
    return Cost(kept) + _core(shapes, queries, keys, keys, queries)


def _latent(shapes: Shapes) -> Cost:
    model, mla = shapes.model, shapes.model.mla
    queries = shapes.split(model.attention_heads * (model.head_dim + mla.rope_head_dim))
    values = shapes.split(model.attention_heads * mla.value_head_dim)
    normed = shapes.linear(shapes.hidden, "linear_q_down_proj", "linear_kv_down_proj", "linear_q_proj")
    normed = min(normed, 2 * shapes.hidden) if shapes.is_fp8 else normed
    down = Cost(shapes.norm(shapes.hidden) + normed)
    if shapes.has_engine and shapes.recomputes("layernorm"):
        down = down.without(normed)
    compressed = shapes.norm(shapes.whole(mla.q_rank + mla.kv_rank)) * model.qk_norm
    compressed += shapes.linear(shapes.whole(mla.kv_rank), "linear_kv_up_proj")
    compressed += shapes.linear(shapes.whole(mla.q_rank), "linear_q_up_proj") if mla.q_rank else 0
    core = _core(shapes, queries, queries, values, values)
    if shapes.has_engine and shapes.recomputes("mla_up_proj"):
        core = core.without((2 * queries + values) * shapes.width)
    return down + Cost(compressed) + core


def _core(shapes: Shapes, queries: float, keys: float, values: float, outputs: float) -> Cost:
    """With the projection after it. The arguments are elements."""
    model, width = shapes.model, shapes.width
    inputs = (queries + keys + values) * width
    has_no_kernel = not shapes.on_gpu and (model.attention_dropout > 0 or queries != outputs)
    if has_no_kernel:
        core = Cost(_in_steps(shapes, queries, outputs))
    else:
        statistics = shapes.split(model.attention_heads) * FP32
        kept = (queries + outputs) * width + _keys_and_values(shapes, keys + values, queries + outputs)
        # The backward kernel makes each head's own gradients, and sums those of the queries in fp32.
        gradients = (2 * queries + 2 * outputs) * width + queries * FP32
        core = Cost(kept + statistics, scratch=gradients + _in_transit(shapes, keys + values))
    if shapes.recomputes("core_attn"):
        return core.recomputed(inputs) + Cost(shapes.linear(outputs, "linear_proj"))
    return core + Cost(shapes.linear(outputs, "linear_proj", is_kept=not (has_no_kernel or _copies(shapes))))


def _keys_and_values(shapes: Shapes, shared: float, for_each_head: float) -> float:
    ranks = shapes.sizes.context
    if shapes.has_engine or (ranks == 1 and shapes.width < FP32 and shapes.model.family != "bert"):
        return shared * shapes.width
    if shared == for_each_head:
        return ranks * shared * shapes.width
    # The torch kernels then copy them for each head, and with CP for each of a rank's two parts.
    return for_each_head * shapes.width * (ranks + 0.5 if ranks > 1 else 1)


def _in_transit(shapes: Shapes, keys_and_values: float) -> float:
    """Each context rank's keys and values pass through, or their gradients."""
    ranks = shapes.sizes.context
    return (ranks > 1) * max(ranks, 4) * keys_and_values * shapes.width


def _copies(shapes: Shapes) -> bool:
    """Whether the kernel's output is rearranged on its way to the projection."""
    if shapes.has_engine:
        return shapes.recipe.megatron.transformer.get("cp_comm_type") == "a2a"
    is_batch_first = shapes.on_gpu and shapes.width == FP32 and shapes.recipe.training.micro_batch_size > 1
    return shapes.sizes.context > 1 or shapes.recipe.data.packing or is_batch_first


def _in_steps(shapes: Shapes, queries: float, outputs: float) -> float:
    """torch's way without a fused kernel, which keeps the whole matrix of scores, in fp32."""
    model, ranks = shapes.model, shapes.sizes.context
    seen = ranks + 0.5 if ranks > 1 else 1
    keys_a_query = shapes.recipe.training.sequence_length * (seen / ranks / 2 if ranks > 1 else 1)
    scores = shapes.split(model.attention_heads) * keys_a_query * (3 if model.attention_dropout else 1)
    # BERT's values are a view, which keeps the queries and keys beside them unless it is cast.
    beside = 2 * queries * (model.family == "bert" and shapes.width == FP32)
    return (queries + seen * (queries + outputs) + scores + beside) * FP32
