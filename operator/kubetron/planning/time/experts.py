"""The time of an MoE block: the router, the tokens' way to their experts and back, and the experts.

Tokens are taken to spread evenly over the experts.
"""

from dataclasses import replace

from kubetron.planning.memory.shapes import FP32
from kubetron.planning.time.device import KERNEL_SECONDS, DeviceCosts, Work
from kubetron.planning.time.layers import activation, mlp, with_norm_and_residual

DISPATCH_LAUNCHES = 6  # of both passes: two exchanges each, and one of counts or scores


def moe_block(device: DeviceCosts) -> Work:
    """The second half of an MoE layer."""
    moe, traffic = device.model.moe, _dispatch(device)
    block = device.launched(_router(device), "moe_router") + _sorting(device) + _experts(device)
    if moe.shared_ffn_hidden_size:
        shared = device.launched(device.once(_shared_experts), "moe_router")
        block += shared.recomputed(device.recomputes("shared_experts"))
        if moe.shared_expert_overlap and traffic.seconds:
            traffic *= device.overlapped(traffic.seconds, shared.seconds) / traffic.seconds
    block = device.launched(block + traffic, "moe").recomputed(device.recomputes("moe"))
    return with_norm_and_residual(device, block, device.tokens)


def waits_for_counts(device: DeviceCosts) -> bool:
    """Whether the host stops in each forward pass of a layer, to read how many tokens each expert got."""
    moe = device.model.moe
    return moe.experts > 0 and not moe.pad_to_capacity and not device.is_one_graph


def _shared_experts(device: DeviceCosts) -> Work:
    return mlp(device, device.tokens, device.linears.shared_experts)


def _router(device: DeviceCosts) -> Work:
    """The router's scores, its choice and its losses."""
    moe, tokens, (router,) = device.model.moe, device.own_tokens, device.linears.router
    work = device.matrix(tokens, router.inputs, router.outputs, fp8=False, is_trained=not device.is_frozen)
    steps = 4 if device.passthrough.get("moe_router_fusion") else 16
    scores = steps * tokens * moe.experts * FP32
    return work + device.moving(scores, scores, steps)


def _sorting(device: DeviceCosts) -> Work:
    """The permutation of tokens by expert, and back."""
    moe = device.model.moe
    # What a sort reads: each token once, or as often as DeepEP has brought one here.
    read = _copies(device, device.sizes.expert) if moe.dispatcher == "flex" else 1
    passes = 2 * (1 + read / moe.top_k if moe.permute_fusion else 3)
    if moe.dispatcher == "alltoall" and 1 < device.sizes.expert < moe.experts:
        passes += 4  # it sorts by rank before the exchange, and by local expert after it
    work = device.pointwise(device.hidden * moe.top_k * moe.load, passes, passes, kernels=passes)
    stall = device.constants.routing_seconds * waits_for_counts(device)
    return work + Work(host=stall, forward=stall)


def _experts(device: DeviceCosts) -> Work:
    moe, sizes = device.model.moe, device.sizes
    fc1, fc2 = (layer.local_widths(device.sharding) for layer in device.linears.routed_experts)
    local, inner = moe.experts // sizes.expert, fc2[0]
    rows = device.own_tokens * moe.top_k * moe.load * sizes.expert_tensor / local
    together = local if moe.grouped_gemm else 1
    # One kernel then takes all experts, and applies the activation and the next cast as it writes.
    is_fused = device.passthrough.get("use_transformer_engine_op_fuser")
    work = Work()
    for inputs, outputs in (fc1, fc2):
        work += device.matrix(
            rows, inputs, outputs, together, fp8=device.is_fp8, is_trained=not device.is_frozen
        )
    if device.is_fp8:
        size, hidden = rows * together * device.cast_bytes, fc1[0]
        between = (0, 0) if is_fused else (inner, fc1[1])
        work += device.moving(size * (hidden + between[0]), size * (hidden + between[1]), kernels=4)
    if not is_fused:
        work += activation(device, rows * together * inner).recomputed(device.recomputes("moe_act"))
    if moe.grouped_gemm and not is_fused:
        work += _one_by_one(device, local)
    work *= local / together
    return replace(work, trained=0, held=0, trained_routed=work.trained, held_routed=work.held)


def _one_by_one(device: DeviceCosts, experts: int) -> Work:
    """Transformer Engine's grouped layers start a product, and in FP8 a cast, for each expert in turn."""
    casts = 2 * experts * device.is_fp8
    forward, backward = 2 * experts + casts, 2 * experts * (2 - device.is_frozen) + casts
    launches = (forward + backward) * device.constants.expert_seconds / device.constants.launch_seconds
    return Work(
        products=(forward + backward) * KERNEL_SECONDS, forward=forward * KERNEL_SECONDS, launches=launches
    )


def _dispatch(device: DeviceCosts) -> Work:
    moe, network, messages = device.model.moe, device.network, device.messages
    size = messages.expert().forward
    if moe.dispatcher == "allgather":
        between = network.ring("expert", size, calls=2)
    elif moe.dispatcher == "flex":
        ranks, near, _ = network.locality("expert")
        token = size * moe.load / moe.top_k
        between = network.forwarded(
            "expert", token * _copies(device, ranks), token * _copies(device, ranks / near), calls=2
        )
    else:
        between = network.all_to_all("expert", size * moe.load, calls=2)
    within = network.ring("expert_tensor", messages.expert_tensor().forward * moe.load, calls=2)
    launches = DISPATCH_LAUNCHES * (bool(between) + bool(within))
    return Work(expert=2 * between, tensor=2 * within, forward=between + within, launches=launches)


def _copies(device: DeviceCosts, places: float) -> float:
    """How many of so many places, which share the experts evenly, hold one of a token's."""
    moe = device.model.moe
    # Each of a token's groups lies in a place of its own, or over several, while there are enough of them.
    reached = min(places, moe.group_top_k * max(1, places / moe.groups))
    return float(reached * (1 - (1 - 1 / reached) ** moe.top_k))
