"""What a layer's second half costs: one feed-forward block, or a router and its experts."""

from dataclasses import replace

from kubetron.planning.memory.shapes import FP32
from kubetron.planning.time.device import Device
from kubetron.planning.time.linear import activation, linear, norm, residual, shared_by_tensor_ranks
from kubetron.planning.time.work import Work


def dense(device: Device, tokens: float) -> Work:
    block = _block(device, tokens, device.model.ffn_hidden_size).recomputed(device.recomputes("mlp"))
    return _with_norm_and_residual(device, block, tokens)


def with_experts(device: Device) -> Work:
    """With the tokens shared evenly over the experts."""
    moe, traffic = device.model.moe, _dispatch(device)
    block = _router(device) + _experts(device)
    if moe.shared_ffn_hidden_size:
        shared = device.once(_shared_experts)
        block += shared.recomputed(device.recomputes("shared_experts"))
        if moe.shared_expert_overlap and traffic.seconds:
            traffic *= device.overlapped(traffic.seconds, shared.seconds) / traffic.seconds
    block = (block + traffic).recomputed(device.recomputes("moe"))
    return _with_norm_and_residual(device, block, device.tokens)


def _with_norm_and_residual(device: Device, block: Work, tokens: float) -> Work:
    first = norm(device, device.hidden * tokens / device.tokens).recomputed(device.recomputes("layernorm"))
    return first + block + residual(device, tokens)


def _block(device: Device, tokens: float, columns: int) -> Work:
    hidden, inner = device.model.hidden_size, columns / device.sizes.tensor
    work = linear(device, "linear_fc1", tokens, hidden, device.model.gates * inner)
    work += activation(device, tokens * inner) + linear(device, "linear_fc2", tokens, inner, hidden)
    return shared_by_tensor_ranks(device, work, tokens)


def _shared_experts(device: Device) -> Work:
    return _block(device, device.tokens, device.model.moe.shared_ffn_hidden_size)


def _router(device: Device) -> Work:
    """It scores the tokens, and they are sorted by expert and back."""
    model, moe, tokens = device.model, device.model.moe, device.own_tokens
    work = device.matrix(tokens, model.hidden_size, moe.experts, fp8=False, is_trained=not device.is_frozen)
    steps = 4 if device.tuning.get("moe_router_fusion") else 16
    work += device.moving(steps * tokens * moe.experts * FP32, steps * tokens * moe.experts * FP32, steps)
    # All-to-all sorts twice each way: by rank before it, and by local expert after it.
    sorts = 2 if moe.dispatcher == "alltoall" and 1 < device.sizes.expert < moe.experts else 1
    passes = 2 * sorts * (1 + 1 / moe.top_k if moe.permute_fusion else 3) + 2 * (sorts - 1)
    copies = device.hidden * moe.top_k * device.model.moe.load
    work += device.pointwise(copies, passes, passes, kernels=passes)
    stall = 0 if moe.pad_to_capacity else device.constants.routing_seconds
    return work + Work(host=stall, forward=stall)


def _experts(device: Device) -> Work:
    model, moe, sizes = device.model, device.model.moe, device.sizes
    local, inner = moe.experts // sizes.expert, moe.ffn_hidden_size / sizes.expert_tensor
    rows = device.own_tokens * moe.top_k * device.model.moe.load * sizes.expert_tensor
    together = local if moe.grouped_gemm else 1
    work = Work()
    for inputs, outputs in ((model.hidden_size, device.model.gates * inner), (inner, model.hidden_size)):
        work += device.matrix(
            rows / local, inputs, outputs, together, fp8=device.is_fp8, is_trained=not device.is_frozen
        )
        if device.is_fp8:
            size = rows * together / local * device.cast_bytes
            work += device.moving(size * inputs, size * outputs, kernels=2)
    if moe.grouped_gemm:
        each_pass = 2 * local * device.constants.expert_seconds
        work += Work(products=each_pass * (3 - device.is_frozen), forward=each_pass)
    work += activation(device, rows * together / local * inner).recomputed(device.recomputes("moe_act"))
    work *= local / together
    return replace(work, trained=0, held=0, trained_routed=work.trained, held_routed=work.held)


def _dispatch(device: Device) -> Work:
    moe, network, volumes = device.model.moe, device.network, device.volumes
    if moe.dispatcher == "allgather":
        between = network.ring("expert", volumes.expert().forward, calls=2)
    else:
        size = volumes.expert().forward * device.model.moe.load
        between = network.all_to_all("expert", size, calls=2, far_share=_far_share(device))
    within = network.ring("expert_tensor", volumes.expert_tensor().forward * device.model.moe.load, calls=2)
    launches = 6 * (bool(between) + bool(within))
    return Work(expert=2 * between, tensor=2 * within, forward=between + within, launches=launches)


def _far_share(device: Device) -> float:
    """DeepEP sends a token to an NVLink domain once, however many of its experts are there."""
    moe, reach = device.model.moe, device.network.reach("expert")
    if moe.dispatcher != "flex":
        return 1
    # Each of a token's groups lies in a domain of its own, or over several, while there are enough of them.
    spanned = reach.ranks / reach.near
    domains = min(spanned, moe.group_top_k * max(1, spanned / moe.groups))
    return float(domains * (1 - (1 - 1 / domains) ** moe.top_k) / moe.top_k)
