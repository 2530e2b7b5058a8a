"""A step: the pipeline, then what is left of the weights' traffic, then the optimizer."""

from dataclasses import dataclass
from math import log, sqrt

from kubetron.parallelism.grid import microbatches
from kubetron.planning.gpus import ASSUMED, GPUS
from kubetron.planning.time import flops, update
from kubetron.planning.time.constants import Constants, constants_of
from kubetron.planning.time.device import Device, Priced
from kubetron.planning.time.network import Placement
from kubetron.planning.time.schedule import Stage, pipeline_seconds
from kubetron.planning.time.stage import output_layer, stage_works
from kubetron.planning.time.work import Work
from kubetron.recipe.schema.spec import Recipe


@dataclass(frozen=True)
class StepTime:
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
    placement: Placement | None = None,
    constants: Constants | None = None,
    priced: Priced | None = None,
) -> StepTime:
    """For a recipe that has passed the rules, on `gpu`, or else its own device, or else the assumed one."""
    name = next(name for name in (gpu, recipe.resources.device, ASSUMED) if name in GPUS)
    device = Device(recipe, GPUS[name].rates, constants or constants_of(name), placement, priced)
    ranks, count = recipe.parallelism.pipeline, microbatches(recipe)
    works = stage_works(device)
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
        "pipelineTraffic": _hops(device, busiest, count) + update.shared_table_seconds(device),
        "dataTraffic": max(update.data_traffic_seconds(device, work, count) for work in by_rank),
        "optimizer": max(update.optimizer_seconds(device, work) for work in by_rank),
    }
    return StepTime(recipe, name, parts | {"stragglers": _straggling(device) * sum(parts.values())})


def pass_seconds(recipe: Recipe, gpu: str, priced: Priced) -> float:
    """One micro-batch through every stage and back, with no update."""
    device = Device(recipe, GPUS[gpu].rates, constants_of(gpu), None, priced)
    return sum(work.seconds for work in stage_works(device)) * (1 + _straggling(device))


def _straggling(device: Device) -> float:
    """The slowest of n normally distributed speeds lies about sqrt(2 ln n) deviations out."""
    return device.constants.speed_spread * sqrt(2 * log(device.recipe.resources.devices))


def _by_rank(works: list[Work], ranks: int) -> list[Work]:
    """Ranks that are alike come once."""
    kinds = {tuple(sorted(map(id, works[rank::ranks]))): works[rank::ranks] for rank in range(ranks)}
    return [sum(chunks[1:], chunks[0]) for chunks in kinds.values()]


def _pipeline(device: Device, works: list[Work], count: int) -> float:
    unlike = {id(work): work for work in works}
    kinds = {key: Stage(work.forward, work.seconds - work.forward) for key, work in unlike.items()}
    stages, ranks = [kinds[id(work)] for work in works], device.sizes.pipeline
    links = device.recipe.communication
    if not links.defer_embedding_grad:
        return pipeline_seconds(stages, ranks, count)
    # The last rank computes the output layer's weight gradients while the others finish.
    deferred = device.once(output_layer).products / 3 * min(count, links.defer_limit or count)
    flush = sum(stage.backward for stage in stages[: ranks - 1])
    stages[-1] = Stage(stages[-1].forward, stages[-1].backward - deferred / count)
    return pipeline_seconds(stages, ranks, count) + max(0, deferred - flush)


def _hops(device: Device, busiest: Work, count: int) -> float:
    """Plain pipelines wait for each send. Interleaved ones do so only while they fill and drain."""
    ranks, chunks = device.sizes.pipeline, device.sizes.virtual_pipeline
    hop = device.network.send("pipeline", device.volumes.hop())
    if chunks == 1:
        return hop * (2 * (ranks - 1) + min(2, ranks - 1) * (count - 1))
    steady = 2 * hop * chunks * max(0, count - ranks)
    return 2 * hop * (ranks * chunks - 1) + device.overlapped(steady, busiest.seconds)
