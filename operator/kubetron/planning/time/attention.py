"""What attention costs, from its norm to its residual."""

from kubetron.planning.memory.shapes import FP32
from kubetron.planning.time.device import Device
from kubetron.planning.time.linear import linear, norm, residual, shared_by_tensor_ranks
from kubetron.planning.time.work import Work

BLOCK = 128  # keys that a fused kernel takes at a time
USUAL_WIDTH = 256  # of a key and a value together, at which the efficiency holds
SOFTMAX_WIDTH = 64  # what a score's softmax costs, as so much more width
BACKWARD = 2.5  # a fused kernel makes the scores again
DROPOUT_SLOWDOWN = 1.3
DETERMINISTIC_SLOWDOWN = 1.3  # of the backward pass, which then sums in a fixed order
# Portable kernels, such as FlashAttention 2, use none of the instructions that came after the A100's.
PORTABLE_FLOPS = 660e12
PORTABLE_EFFICIENCY = 0.55
PACKED_EXAMPLE = 512  # tokens: a guess, since the planner does not read the data


def self_attention(device: Device, tokens: float, length: float, *, is_causal: bool) -> Work:
    """Over sequences of `length`, of which this rank has `tokens` in all."""
    model, mla = device.model, device.model.mla
    heads = model.attention_heads / device.sizes.tensor
    key_width = model.head_dim + mla.rope_head_dim * bool(mla.kv_rank)
    value_width = mla.value_head_dim if mla.kv_rank else model.head_dim
    first_norm = norm(device, device.hidden * tokens / device.tokens)
    work = _latent(device) if mla.kv_rank else _plain(device, tokens)
    scores = core(
        device,
        tokens * heads,
        _seen(device, length),
        key_width + value_width,
        is_causal=is_causal,
        is_portable=model.family == "retro" and not is_causal,
    )
    work += _shared_by_context_ranks(device, scores).recomputed(device.recomputes("core_attn"))
    work += linear(device, "linear_proj", tokens, heads * value_width, model.hidden_size)
    first_norm = first_norm.recomputed(device.recomputes("layernorm"))
    return first_norm + shared_by_tensor_ranks(device, work, tokens) + residual(device, tokens)


def cross_attention(device: Device, tokens: float, sources: float, length: float) -> Work:
    """Each of `tokens` attends to `length` of the `sources`."""
    model, hidden = device.model, device.model.hidden_size
    heads = model.attention_heads / device.sizes.tensor
    inner = heads * model.head_dim
    work = linear(device, "", tokens, hidden, inner) + linear(device, "", sources, hidden, 2 * inner)
    work += _rotation(device, (tokens + sources) * inner)
    work += core(device, tokens * heads, length, 2 * model.head_dim, is_causal=False, is_portable=True)
    work += linear(device, "", tokens, inner, hidden)
    first_norm = norm(device, device.hidden * tokens / device.tokens)
    return first_norm + shared_by_tensor_ranks(device, work, tokens) + residual(device, tokens)


def core(
    device: Device, queries: float, length: float, width: int, *, is_causal: bool, is_portable: bool = False
) -> Work:
    """`queries` counts each head's, and `width` is that of a key and a value."""
    drops = device.model.attention_dropout > 0
    if device.tuning.get("attention_backend") in ("unfused", "local"):
        return _in_steps(device, queries, length, width / 2)
    # Each call computes the blocks on the diagonal whole, and takes as long as a block to start and to end.
    calls = device.sizes.context if device.volumes.context_pattern == "ring" and device.has_engine else 1
    keys = (length / 2 if is_causal else length) + 1.5 * BLOCK * calls
    flops = 2 * queries * keys * (width + SOFTMAX_WIDTH) * USUAL_WIDTH / (USUAL_WIDTH + SOFTMAX_WIDTH)
    rate = device.peak * device.constants.attention_efficiency
    if is_portable or _lacks_cudnn(device):
        rate = min(rate, PORTABLE_FLOPS * PORTABLE_EFFICIENCY)
    forward = flops / rate * DROPOUT_SLOWDOWN**drops
    backward = BACKWARD * forward * DETERMINISTIC_SLOWDOWN ** bool(device.tuning.get("deterministic_mode"))
    # Outputs are merged after each call, and the queries' gradients are summed in fp32.
    outputs = queries * width / 2
    merging = device.moving(
        3 * outputs * device.width * (calls - 1), 3 * outputs * FP32 * calls, 2 * calls - 1
    )
    return Work(attention=forward + backward, forward=forward, launches=4 * calls) + merging


def _lacks_cudnn(device: Device) -> bool:
    if device.has_engine:
        return bool(device.tuning.get("deterministic_mode"))
    return device.recipe.data.packing or device.sizes.context > 1 or device.model.family == "bert"


def _in_steps(device: Device, queries: float, length: float, width: float) -> Work:
    """With the whole matrix of scores in memory, masked half and all."""
    count, drops = queries / length, device.model.attention_dropout > 0
    products = device.product(length, length, width, count) + device.product(length, width, length, count)
    softmax = device.pointwise(queries * length, 2 + 2.5 * drops, 3 + 2.5 * drops, kernels=1 + drops)
    return Work(attention=3 * products + softmax.memory, forward=products + softmax.forward, launches=10)


def _seen(device: Device, length: float) -> float:
    """The length of a causal sequence whose queries see as many keys as these do."""
    if device.recipe.data.packing:
        return min(length, PACKED_EXAMPLE)
    size = device.tuning.get("window_size")
    if not size or not 0 <= size[0] < length or device.tuning.get("window_attn_skip_freq"):
        return length
    return float(size[0] * (2 - size[0] / length))


def _plain(device: Device, tokens: float) -> Work:
    model = device.model
    queries = model.attention_heads / device.sizes.tensor * model.head_dim
    keys = max(1, model.kv_heads / device.sizes.tensor) * model.head_dim
    columns = queries + 2 * model.kv_heads / device.sizes.tensor * model.head_dim
    work = linear(device, "linear_qkv", tokens, model.hidden_size, columns)
    work += device.pointwise(tokens * columns, 0, 2, kernels=0.5)  # the three gradients are joined
    if model.qk_norm:
        work += norm(device, tokens * queries) + norm(device, tokens * keys)
    return work if model.family == "bert" else work + _rotation(device, tokens * (queries + keys))


def _rotation(device: Device, elements: float) -> Work:
    """Of queries and keys."""
    return device.pointwise(elements, 2, 2, kernels=2)


def _latent(device: Device) -> Work:
    model, mla, tokens, own = device.model, device.model.mla, device.tokens, device.own_tokens
    heads, hidden = model.attention_heads / device.sizes.tensor, model.hidden_size
    queries, pairs = (
        heads * (model.head_dim + mla.rope_head_dim),
        heads * (model.head_dim + mla.value_head_dim),
    )
    down = linear(device, "linear_kv_down_proj", own, hidden, mla.kv_rank + mla.rope_head_dim)
    up = linear(device, "linear_kv_up_proj", tokens, mla.kv_rank, pairs)
    if mla.q_rank:
        down += linear(device, "linear_q_down_proj", own, hidden, mla.q_rank)
    up += linear(
        device, "linear_q_up_proj" if mla.q_rank else "linear_q_proj", tokens, mla.q_rank or hidden, queries
    )
    if model.qk_norm:
        down += norm(device, own * mla.kv_rank) + norm(device, own * mla.q_rank)
    # Positions are turned apart from the rest of a head, which is then put together again.
    is_fused = device.tuning.get("apply_rope_fusion")
    up += device.pointwise(tokens * (queries + pairs), *((2, 2, 2) if is_fused else (4, 5, 12)))
    return down + up.recomputed(device.recomputes("mla_up_proj"))


def _shared_by_context_ranks(device: Device, scores: Work) -> Work:
    ranks, network = device.sizes.context, device.network
    if ranks == 1:
        return scores
    ahead, back = device.volumes.context()
    if device.volumes.context_pattern == "all-to-all":
        forward = backward = network.all_to_all("context", ahead, calls=4)
        scores += device.moving(4 * ahead, 4 * back, kernels=8)  # into the order of the exchange, and back
    elif not device.has_engine or device.tuning.get("cp_comm_type") == "all_gather":
        forward = network.ring("context", ahead, calls=2)
        backward = forward * (1 + device.has_engine)  # torch's kernels keep what they gathered
        scores += device.moving(2 * ahead, 2 * ahead, kernels=4)
    else:  # each block of keys arrives while the one before is attended to
        hidden = (ranks - 1) / ranks
        sent = network.send("context", ahead * hidden, calls=ranks - 1)
        forward = device.overlapped(sent, scores.forward * hidden)
        backward = device.overlapped(sent * back / ahead, (scores.seconds - scores.forward) * hidden)
    return scores + Work(context=forward + backward, forward=forward, launches=4 * ranks)
