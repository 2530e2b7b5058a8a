"""The dry run: what `kubetron plan` prints and the status sums up."""

from dataclasses import asdict

from pydantic import Field

from kubetron.parallelism.grid import Grid, microbatches
from kubetron.parallelism.pipeline import stages, stages_of_rank
from kubetron.planning.gpus import capacity_of
from kubetron.planning.memory.estimate import Memory, memory_by_rank, peak_bytes
from kubetron.planning.parameters import rank_parameters, total_parameters
from kubetron.planning.storage import GIB, checkpoint_bytes
from kubetron.recipe.layout_string import abbreviate
from kubetron.recipe.spec import Recipe
from kubetron.report import Record


class Stage(Record):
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
    name: str
    memory_gib: float = Field(serialization_alias="memoryGiB")
    assumed: bool


class Plan(Record):
    parameters: int
    layout: str
    devices: int
    data_parallel: int
    microbatches: int
    pipeline_layout: str
    stages: list[Stage]
    tokens_per_step: int
    tokens: int
    checkpoint_bytes: int
    peak_memory_gib: float = Field(serialization_alias="peakMemoryGiB")
    """Allocated, on the worst rank."""
    gpu: PlannedGpu | None
    """What `fits` was judged by. A run on the CPU has none, and fits."""
    fits: bool


def make_plan(recipe: Recipe, gpu_mib: int | None = None) -> Plan:
    """`gpu_mib` is the memory of the cluster's GPUs, where it is known."""
    grid, training = Grid.of(recipe), recipe.training
    tokens_per_step = training.global_batch_size * training.sequence_length
    memories, capacity = memory_by_rank(recipe), capacity_of(recipe.resources.device, gpu_mib)
    peak = max(memory.total for memory in memories)
    gpu = PlannedGpu(name=capacity.name, memory_gib=_in_gib(capacity.bytes), assumed=capacity.is_assumed)
    return Plan(
        parameters=total_parameters(recipe),
        layout=str(grid),
        devices=grid.world,
        data_parallel=grid.data,
        microbatches=microbatches(recipe),
        pipeline_layout=abbreviate(stages(recipe)),
        stages=[_stage(recipe, rank, memory) for rank, memory in enumerate(memories)],
        tokens_per_step=tokens_per_step,
        tokens=tokens_per_step * training.steps,
        checkpoint_bytes=checkpoint_bytes(recipe),
        peak_memory_gib=_in_gib(peak),
        gpu=gpu if recipe.resources.on_gpu else None,
        fits=peak <= capacity.bytes or not recipe.resources.on_gpu,
    )


def peak_memory_gib(recipe: Recipe) -> float:
    return _in_gib(peak_bytes(recipe))


def _stage(recipe: Recipe, rank: int, memory: Memory) -> Stage:
    chunks = stages_of_rank(recipe, rank)
    return Stage(
        layers=[chunk.count("t") for chunk in chunks],
        embedding="E" in chunks[0],
        mtp_layers=chunks[-1].count("m"),
        loss="L" in chunks[-1],
        parameters=rank_parameters(recipe, rank),
        peak_memory_gib=_in_gib(memory.total),
        memory_bytes={name: round(size) for name, size in asdict(memory).items()},
    )


def _in_gib(size: float) -> float:
    """To five digits, which a tiny model needs too."""
    return float(f"{size / GIB:.5g}")
