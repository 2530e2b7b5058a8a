"""The activation memory of each block of a layer: attention, the MLP and experts.

Each block runs from its norm to its residual, and is counted by the tensors that it keeps for one
micro-batch's backward pass.
"""

from kubetron.planning.memory.shapes import FP32, ActivationMemory, Shapes
from kubetron.recipe.layers import Block

INDEX_BYTES = 8  # int64


def attention_block(shapes: Shapes) -> ActivationMemory:
    """Self-attention, from its norm to the dropout after its output projection."""
    model = shapes.model
    projections = _latent_attention(shapes) if model.mla.kv_rank else _plain_attention(shapes)
    return projections + ActivationMemory(shapes.dropout(shapes.hidden, model.hidden_dropout))


def _plain_attention(shapes: Shapes) -> ActivationMemory:
    model, (qkv, _) = shapes.model, shapes.linears.attention
    queries = shapes.split(model.attention_heads * model.head_dim)
    keys = shapes.split(max(model.kv_heads, shapes.sizes.tensor) * model.head_dim)
    kept = shapes.norm(shapes.hidden) + shapes.linear(shapes.hidden, qkv)
    kept += shapes.norm(queries + keys) * model.qk_norm
    return ActivationMemory(kept) + _core(shapes, queries, keys, keys, queries)


def _latent_attention(shapes: Shapes) -> ActivationMemory:
    model, mla = shapes.model, shapes.model.mla
    *to_queries, kv_down, kv_up, _ = shapes.linears.attention
    queries = shapes.split(model.attention_heads * model.key_head_dim)
    values = shapes.split(model.attention_heads * model.value_head_dim)
    normed = shapes.linear(shapes.hidden, to_queries[0], kv_down)
    normed = min(normed, 2 * shapes.hidden) if shapes.is_fp8 and not shapes.recipe.peft.is_on else normed
    down = ActivationMemory(shapes.norm(shapes.hidden) + normed)
    if shapes.has_te and shapes.recomputes("layernorm"):
        down = down.without(normed)
    compressed = shapes.norm(shapes.whole(mla.q_rank + mla.kv_rank)) if model.qk_norm else 0
    for up in (kv_up, *to_queries[1:]):
        compressed += shapes.linear(shapes.whole(up.inputs), up)
    core = _core(shapes, queries, queries, values, values)
    if shapes.has_te and shapes.recomputes("mla_up_proj"):
        core = core.without((2 * queries + values) * shapes.width)
    return down + ActivationMemory(compressed) + core


def _core(shapes: Shapes, queries: float, keys: float, values: float, outputs: float) -> ActivationMemory:
    """Core attention, with the projection after it. The arguments are elements."""
    model, width, projection = shapes.model, shapes.width, shapes.linears.attention[-1]
    inputs, projected = (queries + keys + values) * width, outputs
    if shapes.recipe.data.document_mask and outputs < queries:  # latent values are padded to the keys' width
        values = outputs = queries
    has_no_kernel = not shapes.on_gpu and (model.attention_dropout > 0 or queries != outputs)
    if has_no_kernel:
        core = ActivationMemory(_unfused_attention(shapes, queries, outputs))
    else:
        statistics = shapes.split(model.attention_heads) * FP32
        kept = (queries + outputs) * width + _keys_and_values(shapes, keys + values, queries + outputs)
        # The backward kernel makes each head's own gradients, and sums those of the queries in fp32.
        gradients = (2 * queries + 2 * outputs) * width + queries * FP32
        core = ActivationMemory(kept + statistics, scratch=gradients + _in_transit(shapes, keys + values))
    if shapes.recomputes("core_attn"):
        return core.recomputed(inputs) + ActivationMemory(shapes.linear(projected, projection))
    is_kept = not (has_no_kernel or _copies(shapes) or projected < outputs)
    return core + ActivationMemory(shapes.linear(projected, projection, is_kept=is_kept))


def _keys_and_values(shapes: Shapes, shared: float, for_each_head: float) -> float:
    ranks = shapes.sizes.context
    # At most, each of a rank's two parts sees all that comes before it.
    seen = ranks + 0.5 if ranks > 1 else 1
    if shapes.recipe.data.document_mask and (shared == for_each_head or _has_one_call(shapes)):
        return seen * shared * shapes.width
    if shapes.has_te or (ranks == 1 and shapes.width < FP32 and not shapes.model.traits.has_padding_mask):
        return shared * shapes.width
    if shared == for_each_head:
        return ranks * shared * shapes.width
    # The torch kernels then copy them for each head, and with CP for each of a rank's two parts.
    return for_each_head * shapes.width * seen


def _has_one_call(shapes: Shapes) -> bool:
    """Whether one kernel takes all the documents of a micro-batch, and shares keys between heads."""
    return shapes.has_te or (shapes.on_gpu and shapes.width < FP32 and not shapes.model.attention_dropout)


def _in_transit(shapes: Shapes, keys_and_values: float) -> float:
    """Each context rank's keys and values pass through, or their gradients."""
    ranks = shapes.sizes.context
    return (ranks > 1) * max(ranks, 4) * keys_and_values * shapes.width


def _copies(shapes: Shapes) -> bool:
    """Whether the kernel's output is rearranged on its way to the projection."""
    if shapes.recipe.data.document_mask:
        return shapes.recipe.training.micro_batch_size > 1 or not _has_one_call(shapes)
    if shapes.has_te:
        return shapes.recipe.megatron.transformer.get("cp_comm_type") == "a2a"
    is_batch_first = shapes.on_gpu and shapes.width == FP32 and shapes.recipe.training.micro_batch_size > 1
    return shapes.sizes.context > 1 or shapes.recipe.data.packing or is_batch_first


def _unfused_attention(shapes: Shapes, queries: float, outputs: float) -> float:
    """torch's way without a fused kernel, which keeps the whole matrix of scores, in fp32."""
    model, ranks = shapes.model, shapes.sizes.context
    seen = ranks + 0.5 if ranks > 1 else 1
    keys_a_query = shapes.recipe.training.sequence_length * (seen / ranks / 2 if ranks > 1 else 1)
    scores = shapes.split(model.attention_heads) * keys_a_query * (3 if model.attention_dropout else 1)
    # With a padding mask, the values are a view, which keeps the queries and keys too unless it is cast.
    beside = 2 * queries * (model.traits.has_padding_mask and shapes.width == FP32)
    return (queries + seen * (queries + outputs) + scores + beside) * FP32


def mlp_block(shapes: Shapes) -> ActivationMemory:
    """The second half of a dense layer."""
    linears = shapes.linears.mlp
    block = ActivationMemory(shapes.linear(shapes.hidden, linears[0])) + _mlp_after_fc1(shapes, linears)
    norm = ActivationMemory(shapes.norm(shapes.hidden))
    if not shapes.recomputes("mlp"):
        return norm + block + _dropout(shapes)
    if shapes.has_te and not shapes.recipe.peft.is_on:  # the norm is fused into the block
        return (norm + block).recomputed(shapes.stream) + _dropout(shapes)
    return norm + block.recomputed(shapes.stream) + _dropout(shapes)


def moe_block(shapes: Shapes) -> ActivationMemory:
    """The second half of an MoE layer: the router, and the routed and shared experts."""
    shared = _mlp_after_fc1(shapes, shapes.linears.shared_experts)
    if shapes.recomputes("shared_experts"):
        shared = shared.recomputed(0)
    block = ActivationMemory(shapes.stream) + shared + _routed(shapes)
    if shapes.recomputes("moe"):
        block = block.recomputed(shapes.stream)
    if shapes.has_te and shapes.recomputes("layernorm"):
        block = block.without(shapes.stream)
    return ActivationMemory(shapes.norm(shapes.hidden)) + block + _dropout(shapes)


def _dropout(shapes: Shapes) -> ActivationMemory:
    return ActivationMemory(shapes.dropout(shapes.hidden, shapes.model.hidden_dropout))


def _mlp_after_fc1(shapes: Shapes, linears: Block) -> ActivationMemory:
    """An MLP, from the output of its first linear layer."""
    if not linears:
        return ActivationMemory()
    fc1, fc2 = linears
    inner, gathered = shapes.split(fc2.inputs), shapes.tokens * fc1.inputs * shapes.width
    scratch = max(
        inner * shapes.width + shapes.weight_gradient(fc2.local_weights(shapes.sharding)),
        (shapes.model.gates + shapes.recipe.peft.is_on) * inner * shapes.width,
        gathered - inner * shapes.width + shapes.weight_gradient(fc1.local_weights(shapes.sharding)),
    )
    return ActivationMemory(_activation(shapes, inner) + shapes.linear(inner, fc2), scratch=scratch)


def _activation(shapes: Shapes, inner: float) -> float:
    is_fused = shapes.recipe.megatron.transformer.get("bias_activation_fusion", True)
    return (shapes.model.gates if is_fused else shapes.model.gates**2) * inner * shapes.width


def _routed(shapes: Shapes) -> ActivationMemory:
    """The router and the routed experts, with the tokens shared evenly over the ranks."""
    model, moe, sizes = shapes.model, shapes.model.moe, shapes.sizes
    rows = shapes.own_tokens * moe.top_k * moe.load * sizes.expert_tensor
    fc1, fc2 = shapes.linears.routed_experts
    inputs, inner = rows * fc1.inputs, rows * fc2.inputs / sizes.expert_tensor
    kept = shapes.linear(inputs) + _activation(shapes, inner) + rows * (FP32 + 2 * INDEX_BYTES)
    if not (shapes.has_te and shapes.recomputes("moe_act")):
        kept += shapes.linear(inner)
    if model.activation == "gelu":  # its result is kept too, to be weighed by the router
        kept += inner * shapes.width
    # On their way back, tokens are sorted, exchanged and unsorted: each step copies the one before.
    in_transit = 3 * inputs * shapes.width
    if moe.dispatcher == "allgather":
        in_transit += 2 * shapes.stream * sizes.expert * sizes.expert_tensor
    return ActivationMemory(
        experts=kept + _router(shapes), scratch=max(in_transit, shapes.model.gates * inner * shapes.width)
    )


def _router(shapes: Shapes) -> float:
    """For each token and expert: its score, again for each loss, and its place in the sorted order."""
    moe = shapes.model.moe
    scores = 1 + (moe.balancing != "none") * (1 + (moe.score == "sigmoid")) + bool(moe.z_loss_scale)
    return shapes.whole(moe.experts * (scores * FP32 + INDEX_BYTES) + moe.top_k * (FP32 + INDEX_BYTES))
