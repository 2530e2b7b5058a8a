"""The dry run: what `kubetron plan` and `kubetron presets` print, and what the status sums up."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict

from pydantic import Field

from kubetron.parallelism.grid import Grid, microbatches
from kubetron.parallelism.pipeline import stages, stages_of_rank
from kubetron.planning.goodput import Goodput, goodput_of
from kubetron.planning.hardware import PlannedHardware, largest_gpu, likeliest_gpu
from kubetron.planning.host import host_memory, host_needs
from kubetron.planning.memory.estimate import Memory, memory_by_rank, peak_bytes
from kubetron.planning.memory.overhead import most_communicators, nccl_bytes
from kubetron.planning.parameters import rank_parameters, total_parameters
from kubetron.planning.search.layout import Layout
from kubetron.planning.speed import Speed, five_digits, speed_of
from kubetron.planning.storage import GIB, checkpoint_bytes
from kubetron.planning.time import NetworkPlacement, estimate_step
from kubetron.recipe import presets
from kubetron.recipe.base import Json
from kubetron.recipe.layout_string import abbreviate
from kubetron.recipe.resolve import find_basis, resolve
from kubetron.recipe.schema.spec import Recipe
from kubetron.report import Record


class PlannedRank(Record):
    """One pipeline rank, with all of its chunks."""

    layers: list[int]
    embedding: bool
    mtp_layers: int
    loss: bool
    parameters: int
    peak_memory_gib: float = Field(serialization_alias="peakMemoryGiB")
    memory_bytes: dict[str, int]
    """What makes up that peak."""


class PlannedGpu(Record):
    """The GPU that a plan's memory is judged by, and the model that its speed is predicted for."""

    name: str
    memory_gib: float = Field(serialization_alias="memoryGiB")
    assumed: bool
    model: str
    """What the speed is predicted for."""
    model_assumed: bool


class PlannedHost(Record):
    """What each pod needs of its node, as Kubernetes' quantities."""

    cpu: str
    memory: str
    memory_bytes: dict[str, int]
    """What makes up that memory."""


class RunnerUp(Record):
    """A layout that `parallelism.auto` found to be nearly as fast as the one that it chose."""

    layout: str
    step_seconds: float
    slowdown: float
    """Against the chosen layout, with neither placed in a cluster."""
    peak_memory_gib: float = Field(serialization_alias="peakMemoryGiB")
    spec: Json
    """The fields that ask for it."""


class Plan(Speed):
    """All that is predicted of a run. `kubetron plan -o json` prints it."""

    parameters: int
    layout: str
    devices: int
    data_parallel: int
    microbatches: int
    pipeline_layout: str
    stages: list[PlannedRank]
    tokens_per_step: int
    tokens: int
    checkpoint_bytes: int
    goodput: Goodput | None
    peak_memory_gib: float = Field(serialization_alias="peakMemoryGiB")
    """Allocated, on the worst rank."""
    communicators: int
    nccl_memory_gib: float = Field(serialization_alias="ncclMemoryGiB")
    """What those keep on a GPU, besides the peak."""
    gpu: PlannedGpu | None
    """What `fits` was judged by. A run on the CPU has none, and fits."""
    fits: bool
    host: PlannedHost
    runners_up: list[RunnerUp]


def make_plan(
    recipe: Recipe,
    node_labels: Sequence[Mapping[str, str]] = (),
    placement: NetworkPlacement | None = None,
    runners_up: Sequence[Recipe] = (),
    gpu_hours_per_failure: float | None = None,
) -> Plan:
    """Predicts a run that has passed the rules. `node_labels` tell what GPUs the cluster has, if known."""
    hardware, capacity = likeliest_gpu(recipe, node_labels), largest_gpu(recipe, node_labels)
    grid, training = Grid.of(recipe), recipe.training
    tokens_per_step = training.global_batch_size * training.sequence_length
    memories = memory_by_rank(recipe)
    peak = max(memory.total for memory in memories)
    gpu = PlannedGpu(
        name=capacity.name,
        memory_gib=_in_gib(capacity.bytes),
        assumed=capacity.is_assumed,
        model=hardware.model,
        model_assumed=hardware.is_assumed,
    )
    speed = speed_of(recipe, hardware, placement)
    return Plan(
        **dict(speed),
        parameters=total_parameters(recipe),
        layout=str(grid),
        devices=grid.world,
        data_parallel=grid.data,
        microbatches=microbatches(recipe),
        pipeline_layout=abbreviate(stages(recipe)),
        stages=[_stage(recipe, rank, memory) for rank, memory in enumerate(memories)],
        tokens_per_step=tokens_per_step,
        tokens=tokens_per_step * training.planned_steps,
        checkpoint_bytes=checkpoint_bytes(recipe),
        goodput=goodput_of(recipe, speed, gpu_hours_per_failure),
        peak_memory_gib=_in_gib(peak),
        communicators=len(most_communicators(recipe)),
        nccl_memory_gib=_in_gib(nccl_bytes(recipe)) if recipe.resources.on_gpu else 0,
        gpu=gpu if recipe.resources.on_gpu else None,
        fits=peak <= capacity.bytes or not recipe.resources.on_gpu,
        host=PlannedHost(
            **host_needs(recipe).as_quantities(),
            memory_bytes={use: round(size) for use, size in host_memory(recipe).items()},
        ),
        runners_up=[_runner_up(other, recipe, hardware) for other in runners_up],
    )


def peak_memory_gib(recipe: Recipe) -> float:
    return _in_gib(peak_bytes(recipe))


def describe_presets() -> list[Json]:
    """A summary of each preset."""
    return [_describe(name) for name in presets.names()]


def _runner_up(recipe: Recipe, chosen: Recipe, gpu: PlannedHardware) -> RunnerUp:
    seconds = estimate_step(recipe, gpu.model).seconds
    return RunnerUp(
        layout=str(Grid.of(recipe)),
        step_seconds=five_digits(seconds),
        slowdown=five_digits(seconds / estimate_step(chosen, gpu.model).seconds - 1),
        peak_memory_gib=peak_memory_gib(recipe),
        spec=Layout.of(recipe).as_spec(),
    )


def _stage(recipe: Recipe, rank: int, memory: Memory) -> PlannedRank:
    chunks = stages_of_rank(recipe, rank)
    return PlannedRank(
        layers=[chunk.count("t") for chunk in chunks],
        embedding="E" in chunks[0],
        mtp_layers=chunks[-1].count("m"),
        loss="L" in chunks[-1],
        parameters=rank_parameters(recipe, rank),
        peak_memory_gib=_in_gib(memory.total),
        memory_bytes={name: round(size) for name, size in asdict(memory).items()},
    )


def _in_gib(size: float) -> float:
    return five_digits(size / GIB)


def _describe(name: str) -> Json:
    spec = {"preset": name}
    recipe = resolve(spec, find_basis(spec, {}), folder=name)
    plan = make_plan(recipe)
    return {
        "name": name,
        "description": presets.load(name).description,
        "variants": ["default", *presets.load(name).variants],
        "tasks": ["pretrain", "finetune"] if presets.has_fine_tuning(name) else ["pretrain"],
        "parameters": plan.parameters,
        "nodes": recipe.resources.nodes,
        "devicesPerNode": recipe.resources.devices_per_node,
        "layout": plan.layout,
    }
