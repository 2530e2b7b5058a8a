"""The activation memory of each block of a layer: attention, feed-forward, experts and retrieval.

What attention keeps, from its norm to its output projection.

What a layer's second half keeps: one feed-forward block, or a router and its experts.

What RETRO adds to a decoder's layers: attention to the neighbors, and the layers of their encoder.
"""

from kubetron.planning.memory.shapes import FP32, Cost, Shapes
from kubetron.recipe.layers import Block

INDEX = 8


def attention(shapes: Shapes) -> Cost:
    model = shapes.model
    projections = _latent(shapes) if model.mla.kv_rank else _plain(shapes)
    return projections + Cost(shapes.dropout(shapes.hidden, model.hidden_dropout))


def _plain(shapes: Shapes) -> Cost:
    model, (qkv, _) = shapes.model, shapes.linears.attention
    queries = shapes.split(model.attention_heads * model.head_dim)
    keys = shapes.split(max(model.kv_heads, shapes.sizes.tensor) * model.head_dim)
    kept = shapes.norm(shapes.hidden) + shapes.linear(shapes.hidden, qkv)
    kept += shapes.norm(queries + keys) * model.qk_norm
    return Cost(kept) + _core(shapes, queries, keys, keys, queries)


def _latent(shapes: Shapes) -> Cost:
    model, mla = shapes.model, shapes.model.mla
    *to_queries, kv_down, kv_up, _ = shapes.linears.attention
    queries = shapes.split(model.attention_heads * model.key_head_dim)
    values = shapes.split(model.attention_heads * model.value_head_dim)
    normed = shapes.linear(shapes.hidden, to_queries[0], kv_down)
    normed = min(normed, 2 * shapes.hidden) if shapes.is_fp8 else normed
    down = Cost(shapes.norm(shapes.hidden) + normed)
    if shapes.has_te and shapes.recomputes("layernorm"):
        down = down.without(normed)
    compressed = shapes.norm(shapes.whole(mla.q_rank + mla.kv_rank)) if model.qk_norm else 0
    for up in (kv_up, *to_queries[1:]):
        compressed += shapes.linear(shapes.whole(up.inputs), up)
    core = _core(shapes, queries, queries, values, values)
    if shapes.has_te and shapes.recomputes("mla_up_proj"):
        core = core.without((2 * queries + values) * shapes.width)
    return down + Cost(compressed) + core


def _core(shapes: Shapes, queries: float, keys: float, values: float, outputs: float) -> Cost:
    """With the projection after it. The arguments are elements."""
    model, width, projection = shapes.model, shapes.width, shapes.linears.attention[-1]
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
        return core.recomputed(inputs) + Cost(shapes.linear(outputs, projection))
    return core + Cost(shapes.linear(outputs, projection, is_kept=not (has_no_kernel or _copies(shapes))))


def _keys_and_values(shapes: Shapes, shared: float, for_each_head: float) -> float:
    ranks = shapes.sizes.context
    if shapes.has_te or (ranks == 1 and shapes.width < FP32 and not shapes.model.traits.has_padding_mask):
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
    if shapes.has_te:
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
    beside = 2 * queries * (model.traits.has_padding_mask and shapes.width == FP32)
    return (queries + seen * (queries + outputs) + scores + beside) * FP32


def dense(shapes: Shapes) -> Cost:
    mlp = shapes.linears.mlp
    block = Cost(shapes.linear(shapes.hidden, mlp[0])) + _block(shapes, mlp)
    norm = Cost(shapes.norm(shapes.hidden))
    if not shapes.recomputes("mlp"):
        return norm + block + _dropout(shapes)
    is_one_module = shapes.has_te and not shapes.recipe.peft.is_on  # the norm is fused into the block
    both = (
        (norm + block).recomputed(shapes.stream) if is_one_module else norm + block.recomputed(shapes.stream)
    )
    return both + _dropout(shapes)


def with_experts(shapes: Shapes) -> Cost:
    shared = _block(shapes, shapes.linears.shared_experts)
    if shapes.recomputes("shared_experts"):
        shared = shared.recomputed(0)
    block = Cost(shapes.stream) + shared + _routed(shapes)
    if shapes.recomputes("moe"):
        block = block.recomputed(shapes.stream)
    if shapes.has_te and shapes.recomputes("layernorm"):
        block = block.without(shapes.stream)
    return Cost(shapes.norm(shapes.hidden)) + block + _dropout(shapes)


def _dropout(shapes: Shapes) -> Cost:
    return Cost(shapes.dropout(shapes.hidden, shapes.model.hidden_dropout))


def _block(shapes: Shapes, mlp: Block) -> Cost:
    """An MLP, from the output of its first linear layer."""
    if not mlp:
        return Cost()
    fc1, fc2 = mlp
    inner, gathered = shapes.split(fc2.inputs), shapes.tokens * fc1.inputs * shapes.width
    scratch = max(
        inner * shapes.width + shapes.weight_gradient(fc2.local_weights(shapes.sharding)),
        (shapes.model.gates + shapes.recipe.peft.is_on) * inner * shapes.width,
        gathered - inner * shapes.width + shapes.weight_gradient(fc1.local_weights(shapes.sharding)),
    )
    return Cost(_activation(shapes, inner) + shapes.linear(inner, fc2), scratch=scratch)


def _activation(shapes: Shapes, inner: float) -> float:
    is_fused = shapes.recipe.megatron.transformer.get("bias_activation_fusion", True)
    return (shapes.model.gates if is_fused else shapes.model.gates**2) * inner * shapes.width


def _routed(shapes: Shapes) -> Cost:
    """With the tokens shared evenly over the ranks."""
    model, moe, sizes = shapes.model, shapes.model.moe, shapes.sizes
    rows = shapes.own_tokens * moe.top_k * moe.load * sizes.expert_tensor
    fc1, fc2 = shapes.linears.routed_experts
    inputs, inner = rows * fc1.inputs, rows * fc2.inputs / sizes.expert_tensor
    kept = shapes.linear(inputs) + _activation(shapes, inner) + rows * (FP32 + 2 * INDEX)
    if not (shapes.has_te and shapes.recomputes("moe_act")):
        kept += shapes.linear(inner)
    if model.activation == "gelu":  # its result is kept too, to be weighed by the router
        kept += inner * shapes.width
    # On their way back, tokens are sorted, exchanged and unsorted: each step copies the one before.
    in_transit = 3 * inputs * shapes.width
    if moe.dispatcher == "allgather":
        in_transit += 2 * shapes.stream * sizes.expert * sizes.expert_tensor
    return Cost(
        experts=kept + _router(shapes), scratch=max(in_transit, shapes.model.gates * inner * shapes.width)
    )


def _router(shapes: Shapes) -> float:
    """For each token and expert: its score, again for each loss, and its place in the sorted order."""
    moe = shapes.model.moe
    scores = 1 + (moe.balancing != "none") * (1 + (moe.score == "sigmoid")) + bool(moe.z_loss_scale)
    return shapes.whole(moe.experts * (scores * FP32 + INDEX) + moe.top_k * (FP32 + INDEX))


def decoder_layers(shapes: Shapes) -> list[Cost]:
    retro = shapes.model.retro
    core = _cross_attention_core(
        shapes, of_neighbors(shapes), retro.neighbors * retro.neighbor_length, are_values_a_view=True
    )
    reader = _with_projections(shapes, core, copies=True)
    return _layers(shapes, attention(shapes), reader, shapes.model.layers, retro.decoder_cross_attention)


def encoder_layers(shapes: Shapes) -> list[Cost]:
    retro, encoder = shapes.model.retro, of_neighbors(shapes)
    core, is_recomputed = (
        _cross_attention_core(encoder, encoder, retro.neighbor_length),
        shapes.recomputes("core_attn"),
    )
    core = core.recomputed(3 * _heads(encoder) * shapes.width) if is_recomputed else core
    first_half = _with_projections(encoder, core, copies=is_recomputed)
    reader = _with_projections(
        encoder, _cross_attention_core(encoder, shapes, retro.chunk_size), copies=False
    )
    return _layers(encoder, first_half, reader, retro.encoder_layers, retro.encoder_cross_attention)


def contexts(shapes: Shapes) -> Cost:
    """What the cross-attentions read: the encoder's last norm, and a second norm of the decoder's states."""
    encoder = of_neighbors(shapes)
    chunks = shapes.stream * bool(shapes.model.retro.encoder_cross_attention)
    return Cost(encoder.norm(encoder.hidden) + encoder.stream + chunks, scratch=encoder.stream)


def of_neighbors(shapes: Shapes) -> Shapes:
    return Shapes(shapes.recipe, shapes.model.retro.retrieved_tokens(shapes.recipe.training.sequence_length))


def _layers(shapes: Shapes, first_half: Cost, reader: Cost, count: int, readers: list[int]) -> list[Cost]:
    second_half = dense(shapes)
    plain, reading = first_half + second_half, first_half + reader + second_half
    return [reading if index in readers else plain for index in range(count)]


def _with_projections(shapes: Shapes, core: Cost, *, copies: bool) -> Cost:
    """`copies` says that the projection does not read the very tensor that the kernel keeps."""
    model = shapes.model
    # On a GPU, the kernel that takes a mask puts the batch first.
    is_copied = copies or shapes.on_gpu or model.attention_dropout > 0
    outputs = _heads(shapes) * shapes.width * is_copied
    before = Cost(shapes.norm(shapes.hidden) + shapes.stream)
    return before + core + Cost(outputs + shapes.dropout(shapes.hidden, model.hidden_dropout))


def _cross_attention_core(
    shapes: Shapes, source: Shapes, span: int, *, are_values_a_view: bool = False
) -> Cost:
    """torch's attention, under both sets of kernels. Each query sees `span` of the source's keys."""
    queries, keys, rows = _heads(shapes), _heads(source), shapes.split(shapes.model.attention_heads)
    if shapes.model.attention_dropout and not shapes.on_gpu:  # which has no kernel for it
        return Cost((queries + 2 * keys + 3 * rows * span) * FP32)
    tensors = (2 * queries + 2 * keys) * shapes.width
    unturned_keys = keys * shapes.width * are_values_a_view
    return Cost(tensors + unturned_keys + rows * FP32, scratch=tensors + queries * FP32)


def _heads(shapes: Shapes) -> float:
    return shapes.split(shapes.model.attention_heads * shapes.model.head_dim)
