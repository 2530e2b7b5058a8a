"""The time of a step: the pipeline, then the traffic of weights that is left, then the update."""

from dataclasses import dataclass
from math import log, sqrt

from kubetron.parallelism.grid import microbatches
from kubetron.planning.hardware import ASSUMED, GPUS
from kubetron.planning.memory.shapes import FP32
from kubetron.planning.time import flops
from kubetron.planning.time.constants import Constants, constants_of
from kubetron.planning.time.device import DeviceCosts, Work, WorkCache
from kubetron.planning.time.network import NetworkPlacement
from kubetron.planning.time.schedule import StageTime, pipeline_seconds
from kubetron.planning.time.stage import output_layer, stage_times
from kubetron.recipe.schema.spec import Recipe

BUCKET = 40e6  # parameters, as Megatron groups them where it overlaps
BUCKET_FOR_EACH_RANK = 1e6
STEP_LAUNCHES = 100


@dataclass(frozen=True)
class StepTime:
    """The predicted time of one step, in its parts."""

    recipe: Recipe
    gpu: str
    parts: dict[str, float]
    """Seconds, as the busiest pipeline rank spends them. Traffic counts where it is not hidden."""

    @property
    def seconds(self) -> float:
        return sum(self.parts.values())

    @property
    def model_flops(self) -> float:
        return flops.model_flops(self.recipe)

    @property
    def mfu(self) -> float:
        return flops.mfu(self.recipe, self.gpu, self.seconds)

    @property
    def tokens_per_second(self) -> float:
        training = self.recipe.training
        return training.global_batch_size * training.sequence_length / self.seconds

    @property
    def tokens_per_second_per_device(self) -> float:
        return self.tokens_per_second / self.recipe.resources.devices


def estimate_step(
    recipe: Recipe,
    gpu: str | None = None,
    placement: NetworkPlacement | None = None,
    constants: Constants | None = None,
    work_cache: WorkCache | None = None,
) -> StepTime:
    """Predicts a step of a recipe that has passed the rules.

    It runs on `gpu`, or else on the recipe's own device, or else on the assumed one.
    """
    name = next(name for name in (gpu, recipe.resources.device, ASSUMED) if name in GPUS)
    device = DeviceCosts(recipe, GPUS[name].rates, constants or constants_of(name), placement, work_cache)
    ranks, count = recipe.parallelism.pipeline, microbatches(recipe)
    works = stage_times(device)
    by_rank = _by_rank(works, ranks)
    busiest = max(by_rank, key=lambda work: work.seconds) * count
    parts = {
        "matrixProducts": busiest.products,
        "attention": busiest.attention,
        "memoryBound": busiest.memory,
        "recompute": busiest.recompute,
        "host": busiest.host,
        "bubble": max(0, _pipeline(device, works, count) - busiest.seconds) if ranks > 1 else 0,
        "tensorTraffic": busiest.tensor,
        "contextTraffic": busiest.context,
        "expertTraffic": busiest.expert,
        "pipelineTraffic": _hops(device, busiest, count) + _shared_table_seconds(device),
        "dataTraffic": max(_data_traffic_seconds(device, work, count) for work in by_rank),
        "optimizer": max(_optimizer_seconds(device, work) for work in by_rank),
    }
    return StepTime(recipe, name, parts | {"stragglers": _straggling(device) * sum(parts.values())})


def pass_seconds(recipe: Recipe, gpu: str, work_cache: WorkCache) -> float:
    """The time of one micro-batch through every stage and back, with no update."""
    device = DeviceCosts(recipe, GPUS[gpu].rates, constants_of(gpu), None, work_cache)
    return sum(work.seconds for work in stage_times(device)) * (1 + _straggling(device))


def _straggling(device: DeviceCosts) -> float:
    """The slowest of n normally distributed speeds lies about sqrt(2 ln n) deviations out."""
    return device.constants.speed_spread * sqrt(2 * log(device.recipe.resources.devices))


def _by_rank(works: list[Work], ranks: int) -> list[Work]:
    """Ranks that are alike come once."""
    kinds = {tuple(sorted(map(id, works[rank::ranks]))): works[rank::ranks] for rank in range(ranks)}
    return [sum(chunks[1:], chunks[0]) for chunks in kinds.values()]


def _pipeline(device: DeviceCosts, works: list[Work], count: int) -> float:
    unlike = {id(work): work for work in works}
    kinds = {key: StageTime(work.forward, work.seconds - work.forward) for key, work in unlike.items()}
    stages, ranks = [kinds[id(work)] for work in works], device.sizes.pipeline
    communication = device.recipe.communication
    if not communication.defer_embedding_grad:
        return pipeline_seconds(stages, ranks, count)
    # The last rank computes the output layer's weight gradients while the others finish.
    deferred = device.once(output_layer).products / 3 * min(count, communication.defer_limit or count)
    flush = sum(stage.backward for stage in stages[: ranks - 1])
    stages[-1] = StageTime(stages[-1].forward, stages[-1].backward - deferred / count)
    return pipeline_seconds(stages, ranks, count) + max(0, deferred - flush)


def _hops(device: DeviceCosts, busiest: Work, count: int) -> float:
    """Plain pipelines wait for each send. Interleaved ones do so only while they fill and drain."""
    ranks, chunks = device.sizes.pipeline, device.sizes.virtual_pipeline
    hop = device.network.send("pipeline", device.messages.hop())
    if chunks == 1:
        return hop * (2 * (ranks - 1) + min(2, ranks - 1) * (count - 1))
    steady = 2 * hop * chunks * max(0, count - ranks)
    return 2 * hop * (ranks * chunks - 1) + device.overlapped(steady, busiest.seconds)


def _data_traffic_seconds(device: DeviceCosts, rank: Work, count: int) -> float:
    """The data-parallel traffic that a step waits for. `rank` is the work of all of a rank's stages."""
    sizes, communication, (gathered, reduced) = (
        device.sizes,
        device.recipe.communication,
        device.messages.parameter(),
    )
    if device.recipe.megatron.ddp.get("fp8_param_gather"):  # as published runs have it, and no recipe may
        gathered, reduced = gathered / 2, reduced - gathered / 2 * sizes.fsdp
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
        (gathered, communication.overlap_param_gather, forward * beside),
        (reduced, communication.overlap_grad_reduce, backward * beside),
    ):
        traffic = _exchange(device, rank.trained, rank.trained_routed, width)
        if overlaps and traffic:
            alone = traffic * min(1, _bucket(device) / (rank.trained + rank.trained_routed))
            traffic = alone + device.overlapped(traffic - alone, window)
        seconds += traffic
    return seconds


def _shared_table_seconds(device: DeviceCosts) -> float:
    """The exchange of a shared embedding's gradient between the first pipeline rank and the last."""
    size = 0 if device.is_frozen else device.messages.shared_table()
    return device.network.send("pipeline", size) if size else 0


def _optimizer_seconds(device: DeviceCosts, rank: Work) -> float:
    recipe, grid, gradient = device.recipe, device.network.grid, device.messages.gradient_width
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


def _bucket(device: DeviceCosts) -> float:
    ranks = device.network.locality("gradient").ranks
    return float(device.recipe.megatron.ddp.get("bucket_size") or max(BUCKET, BUCKET_FOR_EACH_RANK * ranks))


def _exchange(device: DeviceCosts, dense: float, routed: float, width: float) -> float:
    in_buckets = device.sizes.fsdp or device.recipe.communication.overlap_grad_reduce
    size, ring = _bucket(device) if in_buckets else dense + routed + 1, device.network.ring
    return ring("gradient", dense * width, max(1, dense / size)) + ring(
        "expert_data", routed * width, max(1, routed / size)
    )
