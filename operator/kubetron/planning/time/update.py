"""What a pipeline rank does for its weights: gathering them, reducing their gradients, and the optimizer."""

from kubetron.planning.memory.shapes import FP32
from kubetron.planning.time.device import Device
from kubetron.planning.time.work import Work

BUCKET = 40e6  # parameters, as Megatron groups them where it overlaps
BUCKET_FOR_EACH_RANK = 1e6
STEP_LAUNCHES = 100


def data_traffic_seconds(device: Device, rank: Work, count: int) -> float:
    """What a step of `count` micro-batches waits for. `rank` is the work of all of a rank's stages."""
    sizes, links, (gathered, reduced) = device.sizes, device.recipe.communication, device.volumes.parameter()
    forward, backward = rank.forward, rank.seconds - rank.forward
    if sizes.fsdp:
        gather = _exchange(device, rank.held, rank.held_routed, gathered)
        reduce = _exchange(device, rank.trained, rank.trained_routed, reduced - gathered)
        each = device.overlapped(gather, forward) + device.overlapped(gather + reduce, backward)
        return count * each + (gather + reduce) / device.model.layers  # the first gather and the last reduce
    # Interleaved, the traffic also has the other chunks' passes over a group of micro-batches beside it.
    chunks = sizes.virtual_pipeline
    beside = (min(count, sizes.pipeline) * (chunks - 1) + 1) / chunks
    seconds = 0.0
    for width, overlaps, window in (
        (gathered, links.overlap_param_gather, forward * beside),
        (reduced, links.overlap_grad_reduce, backward * beside),
    ):
        traffic = _exchange(device, rank.trained, rank.trained_routed, width)
        if overlaps and traffic:
            alone = traffic * min(1, _bucket(device) / (rank.trained + rank.trained_routed))
            traffic = alone + device.overlapped(traffic - alone, window)
        seconds += traffic
    return seconds


def shared_table_seconds(device: Device) -> float:
    return (
        0
        if device.is_frozen or not (size := device.volumes.shared_table())
        else device.network.send("pipeline", size)
    )


def optimizer_seconds(device: Device, rank: Work) -> float:
    recipe, grid, gradient = device.recipe, device.network.grid, device.volumes.gradient_width
    updated = trained = rank.trained + rank.trained_routed
    if recipe.optimizer.distributed or device.sizes.fsdp:
        updated = rank.trained / (grid.data * grid.context) + rank.trained_routed / grid.expert_data
    # The gradient is read for its norm, clipped and used. Adam rewrites its state, which gives the weight.
    if recipe.optimizer.precision_aware:
        each = 4 * gradient + 2 * (FP32 + 2 * device.width) + device.width
    else:
        each = (gradient + FP32) * (gradient < FP32) + 4 * FP32 + 2 * 3 * FP32 + FP32 + device.width
    # The whole buffer is zeroed and scaled, and FP8 casts the new weights.
    whole = (updated if device.sizes.fsdp else trained) * 3 * gradient + trained * device.cast_bytes
    return (updated * each + whole) / device.bandwidth + STEP_LAUNCHES * device.constants.launch_seconds


def _bucket(device: Device) -> float:
    ranks = device.network.reach("gradient").ranks
    return float(device.recipe.megatron.ddp.get("bucket_size") or max(BUCKET, BUCKET_FOR_EACH_RANK * ranks))


def _exchange(device: Device, dense: float, routed: float, width: float) -> float:
    in_buckets = device.sizes.fsdp or device.recipe.communication.overlap_grad_reduce
    size, ring = _bucket(device) if in_buckets else dense + routed + 1, device.network.ring
    return ring("gradient", dense * width, max(1, dense / size)) + ring(
        "expert_data", routed * width, max(1, routed / size)
    )
