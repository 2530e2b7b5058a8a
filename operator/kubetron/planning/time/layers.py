"""The time of each block of a layer: attention and the MLP, each from its norm to its residual.

First come the parts that every block is made of: a norm, linear layers, tensor-parallel traffic and a
residual.
"""

from kubetron.planning.memory.shapes import FP32
from kubetron.planning.time.device import DeviceCosts, Work
from kubetron.planning.time.flops import share_within_documents
from kubetron.recipe.layers import Block, LinearShape

KEY_TILE = 128  # keys that a fused kernel takes at a time
USUAL_WIDTH = 256  # of a key and a value together, at which the efficiency holds
SOFTMAX_WIDTH = 64  # what a score's softmax costs, as so much more width
BACKWARD = 2.5  # a fused kernel makes the scores again
DROPOUT_SLOWDOWN = 1.3
DETERMINISTIC_SLOWDOWN = 1.3  # of the backward pass, which then sums in a fixed order
# Portable kernels, such as FlashAttention 2, use none of the instructions that came after the A100's.
PORTABLE_FLOPS = 660e12
PORTABLE_EFFICIENCY = 0.55
PACKED_EXAMPLE = 512  # tokens: a guess, since the planner does not read the data


def norm(device: DeviceCosts, elements: float) -> Work:
    return device.pointwise(elements, 2, 4, kernels=1.5)


def _residual(device: DeviceCosts, tokens: float) -> Work:
    """The residual sum, and that of its two gradients. Dropout keeps a mask, and has a backward pass."""
    drops = device.model.hidden_dropout > 0
    unfused = 2 * drops * (not device.passthrough.get("bias_dropout_fusion", device.has_te))
    elements = device.hidden * tokens / device.tokens
    return device.pointwise(elements, 3 + drops / 2 + unfused, 3 + 2.5 * drops, kernels=1 + drops)


def linear(device: DeviceCosts, layer: LinearShape, rows: float) -> Work:
    """This rank's part of a linear layer over `rows` tokens, with its adapter."""
    inputs, outputs = layer.local_widths(device.sharding)
    work = device.matrix(rows, inputs, outputs, fp8=device.is_fp8, is_trained=not device.is_frozen)
    if device.is_fp8:
        work += _fp8_casts(device, rows, inputs, outputs)
    if layer.has_bias and not device.is_frozen:  # its gradient
        work += device.pointwise(rows * outputs, 0, 1, kernels=0.5)
    peft = device.recipe.peft
    if peft.is_on and layer.name in (peft.targets or ()):
        work += device.matrix(rows, inputs, peft.rank, fp8=False, is_trained=True)
        work += device.matrix(rows, peft.rank, outputs, fp8=False, is_trained=True)
        work += device.pointwise(rows * outputs, 3, 0)
        work += device.pointwise(rows * inputs, 2.5 * (peft.dropout > 0), 3 + 2.5 * (peft.dropout > 0))
    return work


def _fp8_casts(device: DeviceCosts, rows: float, inputs: float, outputs: float) -> Work:
    """The casts of the input and of the output's gradient. With SP, they come before the gather."""
    shared = device.sizes.tensor if device.sizes.sequence else 1
    own = (width / shared if width == device.model.hidden_size else width for width in (inputs, outputs))
    forward, backward = (rows * width * device.cast_bytes for width in own)
    return device.moving(forward, backward, kernels=device.cast_bytes / 4)


def activation(device: DeviceCosts, inner: float) -> Work:
    """The MLP's activation function over `inner` elements of its output."""
    if device.model.activation != "swiglu":
        return device.pointwise(inner, 2, 3)
    if device.passthrough.get("bias_activation_fusion", True):
        return device.pointwise(inner, 3, 5)
    return device.pointwise(inner, 5, 13, kernels=3)


def _shared_by_tensor_ranks(device: DeviceCosts, block: Work, tokens: float) -> Work:
    """Adds the collectives before and after a block."""
    sizes, messages = device.sizes, device.messages
    if sizes.tensor == 1:
        return block
    ahead, back = (size * tokens / device.tokens for size in messages.block())
    forward = device.network.ring("tensor", ahead, calls=2)
    # A frozen layer gathers nothing for its weight's gradient, whose product would also hide the rest.
    regathers = sizes.sequence and not device.is_frozen
    backward = device.network.ring("tensor", back, calls=3) if regathers else forward
    if device.recipe.communication.tensor_overlap:
        share, cost = 1 / 2 if device.is_frozen else 1 / 3, device.constants.tensor_overlap_cost
        forward = device.overlapped(forward, block.products * share, cost)
        backward = device.overlapped(backward, block.products * (1 - share), cost)
    elif not device.is_frozen:
        waited_for = backward * (back - ahead) / back  # the gather of the output's gradient
        backward = waited_for + device.overlapped(backward - waited_for, block.products / 3)
    return block + Work(
        tensor=forward + backward, forward=forward, launches=2 + 2 * sizes.sequence + regathers
    )


def self_attention(device: DeviceCosts, tokens: float, length: float, *, is_causal: bool) -> Work:
    """Self-attention over sequences of `length`, of which this rank has `tokens` in all."""
    model, mla = device.model, device.model.mla
    heads = model.attention_heads / device.sizes.tensor
    first_norm = norm(device, device.hidden * tokens / device.tokens)
    work = _latent_attention(device) if mla.kv_rank else _plain_attention(device, tokens)
    has_mask = device.recipe.data.document_mask  # with which latent values are padded to the keys' width
    width = model.key_head_dim + max(model.value_head_dim, model.key_head_dim if has_mask else 0)
    scores = _core_attention(
        device,
        tokens * heads,
        _effective_length(device, length),
        width,
        is_causal=is_causal,
        is_portable=model.traits.has_retrieval and not is_causal,
    )
    if has_mask and device.recipe.training.micro_batch_size > 1:  # rows are laid end to end, and back
        elements = tokens * heads * width * (1 + model.kv_heads / model.attention_heads)
        scores += device.pointwise(elements, 2, 2, kernels=4)
    work += _shared_by_context_ranks(device, scores).recomputed(device.recomputes("core_attn"))
    work += linear(device, device.linears.attention[-1], tokens)
    first_norm = first_norm.recomputed(device.recomputes("layernorm"))
    return first_norm + _shared_by_tensor_ranks(device, work, tokens) + _residual(device, tokens)


def cross_attention(device: DeviceCosts, tokens: float, sources: float, length: float) -> Work:
    """RETRO's cross-attention, in which each of `tokens` attends to `length` of the `sources`."""
    model, (q, kv, projection) = device.model, device.linears.cross_attention
    heads = model.attention_heads / device.sizes.tensor
    inner = heads * model.head_dim
    work = linear(device, q, tokens) + linear(device, kv, sources)
    work += _rotation(device, (tokens + sources) * inner)
    work += _core_attention(
        device, tokens * heads, length, 2 * model.head_dim, is_causal=False, is_portable=True
    )
    work += linear(device, projection, tokens)
    first_norm = norm(device, device.hidden * tokens / device.tokens)
    return first_norm + _shared_by_tensor_ranks(device, work, tokens) + _residual(device, tokens)


def _core_attention(
    device: DeviceCosts,
    queries: float,
    length: float,
    width: int,
    *,
    is_causal: bool,
    is_portable: bool = False,
) -> Work:
    """The attention kernel. `queries` counts each head's, and `width` is that of a key and a value."""
    drops = device.model.attention_dropout > 0
    if device.passthrough.get("attention_backend") in ("unfused", "local"):
        return _unfused_attention(device, queries, length, width / 2)
    # Each call computes the blocks on the diagonal whole, and takes as long as a block to start and to end.
    is_ring = device.messages.context_pattern == "ring" and not _keeps_gathered_keys(device)
    calls = device.sizes.context if is_ring else 1
    keys = (length / 2 if is_causal else length) + 1.5 * KEY_TILE * calls
    is_fp8 = bool(device.passthrough.get("fp8_dot_product_attention"))  # which leaves the softmax as it is
    flops = (
        2
        * queries
        * keys
        * (width / (1 + is_fp8) + SOFTMAX_WIDTH)
        * USUAL_WIDTH
        / (USUAL_WIDTH + SOFTMAX_WIDTH)
    )
    rate = device.peak * device.constants.attention_efficiency
    if is_portable or _lacks_cudnn(device):
        rate = min(rate, PORTABLE_FLOPS * PORTABLE_EFFICIENCY)
    forward = flops / rate * DROPOUT_SLOWDOWN**drops
    backward = BACKWARD * forward
    if device.passthrough.get("deterministic_mode"):
        backward *= DETERMINISTIC_SLOWDOWN
    # Outputs are merged after each call, and the queries' gradients are summed in fp32.
    outputs = queries * width / 2
    merging = device.moving(
        3 * outputs * device.width * (calls - 1), 3 * outputs * FP32 * calls, 2 * calls - 1
    )
    work = Work(attention=forward + backward, forward=forward, launches=4 * calls) + merging
    if is_fp8:  # the inputs are cast, and then the output and its gradient
        heads, cast = device.model.kv_heads / device.model.attention_heads, outputs * device.cast_bytes
        work += device.moving(cast * (1 + 2 * heads), 2 * cast, kernels=3)
    return work


def _lacks_cudnn(device: DeviceCosts) -> bool:
    if device.has_te:
        return bool(device.passthrough.get("deterministic_mode"))
    data = device.recipe.data
    varies = data.packing or data.document_mask or device.model.traits.has_padding_mask
    return varies or device.sizes.context > 1


def _keeps_gathered_keys(device: DeviceCosts) -> bool:
    """Whether context ranks gather all keys and values once, and keep them for the backward pass."""
    return not device.has_te or device.recipe.data.document_mask


def _unfused_attention(device: DeviceCosts, queries: float, length: float, width: float) -> Work:
    """Unfused attention, with the whole matrix of scores in memory, masked half and all."""
    count, drops = queries / length, device.model.attention_dropout > 0
    products = device.product(length, length, width, count) + device.product(length, width, length, count)
    softmax = device.pointwise(queries * length, 2 + 2.5 * drops, 3 + 2.5 * drops, kernels=1 + drops)
    return Work(attention=3 * products + softmax.memory, forward=products + softmax.forward, launches=10)


def _effective_length(device: DeviceCosts, length: float) -> float:
    """The length of a causal sequence whose queries see as many keys as these do."""
    if device.recipe.data.packing:
        return min(length, PACKED_EXAMPLE)
    size, masked = device.passthrough.get("window_size"), length * busiest_share(device)
    if not size or not 0 <= size[0] < length or device.passthrough.get("window_attn_skip_freq"):
        return masked
    return min(masked, float(size[0] * (2 - size[0] / length)))


def busiest_share(device: DeviceCosts) -> float:
    """The share of causal attention that is left to the context rank for which the others wait.

    A row's split is even for one document, and not for several. The factor is fitted to drawn documents.
    """
    unevenness = 0.63 * (1 - 1 / device.sizes.context) ** 1.5 if device.recipe.data.document_mask else 0
    return float(share_within_documents(device.recipe) * (1 + unevenness))


def _plain_attention(device: DeviceCosts, tokens: float) -> Work:
    model, (qkv, _) = device.model, device.linears.attention
    queries = model.attention_heads / device.sizes.tensor * model.head_dim
    keys = max(1, model.kv_heads / device.sizes.tensor) * model.head_dim
    _, columns = qkv.local_widths(device.sharding)
    work = linear(device, qkv, tokens)
    work += device.pointwise(tokens * columns, 0, 2, kernels=0.5)  # the three gradients are joined
    if model.qk_norm:
        work += norm(device, tokens * queries) + norm(device, tokens * keys)
    return work if model.traits.has_learned_positions else work + _rotation(device, tokens * (queries + keys))


def _rotation(device: DeviceCosts, elements: float) -> Work:
    """RoPE on so many elements of queries and keys."""
    return device.pointwise(elements, 2, 2, kernels=2)


def _latent_attention(device: DeviceCosts) -> Work:
    model, mla, tokens, own = device.model, device.model.mla, device.tokens, device.own_tokens
    down, up, columns = Work(), Work(), 0.0
    for layer in device.linears.attention[:-1]:
        if layer.mode == "latent":
            down += linear(device, layer, own)
        else:
            up += linear(device, layer, tokens)
            columns += layer.local_widths(device.sharding)[1]
    if model.qk_norm:
        down += norm(device, own * mla.kv_rank) + norm(device, own * mla.q_rank)
    # RoPE is applied apart from the rest of a head, which is then put together again.
    is_fused = device.passthrough.get("apply_rope_fusion")
    forward, backward, kernels = (2, 2, 2) if is_fused else (4, 5, 12)
    up += device.pointwise(tokens * columns, forward, backward, kernels)
    return down + up.recomputed(device.recomputes("mla_up_proj"))


def _shared_by_context_ranks(device: DeviceCosts, scores: Work) -> Work:
    ranks, network = device.sizes.context, device.network
    if ranks == 1:
        return scores
    ahead, back = device.messages.context()
    if device.messages.context_pattern == "all-to-all":
        forward = backward = network.all_to_all("context", ahead, calls=4)
        scores += device.moving(4 * ahead, 4 * back, kernels=8)  # into the order of the exchange, and back
    elif _keeps_gathered_keys(device) or device.passthrough.get("cp_comm_type") == "all_gather":
        forward = network.ring("context", ahead, calls=2)
        backward = forward if _keeps_gathered_keys(device) else 2 * forward
        scores += device.moving(2 * ahead, 2 * ahead, kernels=4)
    else:  # each block of keys arrives while the one before is attended to
        hidden = (ranks - 1) / ranks
        sent = network.send("context", ahead * hidden, calls=ranks - 1)
        forward = device.overlapped(sent, scores.forward * hidden)
        backward = device.overlapped(sent * back / ahead, (scores.seconds - scores.forward) * hidden)
    return scores + Work(context=forward + backward, forward=forward, launches=4 * ranks)


def mlp_block(device: DeviceCosts, tokens: float) -> Work:
    """The second half of a dense layer."""
    block = mlp(device, tokens, device.linears.mlp).recomputed(device.recomputes("mlp"))
    return with_norm_and_residual(device, block, tokens)


def with_norm_and_residual(device: DeviceCosts, block: Work, tokens: float) -> Work:
    first = norm(device, device.hidden * tokens / device.tokens).recomputed(device.recomputes("layernorm"))
    return first + block + _residual(device, tokens)


def mlp(device: DeviceCosts, tokens: float, linears: Block) -> Work:
    """Two linear layers and the activation between them, with their traffic."""
    fc1, fc2 = linears
    inner, _ = fc2.local_widths(device.sharding)
    work = linear(device, fc1, tokens) + (activation(device, tokens * inner) + linear(device, fc2, tokens))
    return _shared_by_tensor_ranks(device, work, tokens)
