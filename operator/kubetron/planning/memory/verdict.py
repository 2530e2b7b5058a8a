"""Refuses a recipe that cannot fit its GPU, and warns of one that may not."""

from dataclasses import asdict

from kubetron.planning.effort import Rewrite
from kubetron.planning.gpus import GPUS, Capacity
from kubetron.planning.hardware import on_model
from kubetron.planning.memory.estimate import Memory, memory_by_rank, peak_bytes
from kubetron.planning.memory.remedy import nearest_fit
from kubetron.planning.storage import GIB
from kubetron.recipe.problems import Problem
from kubetron.recipe.schema.spec import Recipe
from kubetron.rules.base import Problems

# The estimate is of what torch allocates. Its allocator holds more, and CUDA and NCCL have their own.
FRAGMENTATION = 1.03
OUTSIDE_TORCH = 1.5 * GIB
COMFORTABLE = 0.9  # the share of the GPU that a suggested recipe takes at most


def room_in(capacity: float) -> float:
    """The highest peak that draws no warning."""
    return (capacity - OUTSIDE_TORCH) / FRAGMENTATION


def is_close(peak: float, capacity: float) -> bool:
    return peak > room_in(capacity)


def fits_the_gpu(recipe: Recipe, capacity: Capacity, launched: Recipe | None, rewrite: Rewrite) -> Problems:
    rank, memory = max(enumerate(memory_by_rank(recipe)), key=lambda pair: pair[1].total)
    if not is_close(memory.total, capacity.bytes):
        return
    where = f"pipeline rank {rank}" if recipe.parallelism.pipeline > 1 else "each device"
    needs = f"{where} needs about {memory.total / GIB:,.1f} GiB ({_breakdown(memory)})"
    if memory.total <= capacity.bytes:
        message = f"{needs}, which leaves little of {capacity} for CUDA, NCCL and fragmentation"
    else:
        message = f"{needs}, more than {capacity}"
    is_refused = recipe.checks.memory == "refuse" and _cannot_fit(recipe, memory, capacity, launched)
    room = min(COMFORTABLE * capacity.bytes, room_in(capacity.bytes))
    fixes = [_nearest(recipe, room, rewrite)]
    fixes += ["name your GPU in resources.device"] * capacity.is_assumed
    fixes += ["set checks.memory: warn to try anyway"] * is_refused
    yield Problem("resources", message, "; or ".join(fixes), is_warning=not is_refused)


def _cannot_fit(recipe: Recipe, memory: Memory, capacity: Capacity, launched: Recipe | None) -> bool:
    """Whatever the unknowns are."""
    if launched and launched.checks == recipe.checks and peak_bytes(launched) >= memory.total:
        return False  # a run that was admitted is not ended by a later release's arithmetic
    may_be_short = recipe.data.has_examples and not recipe.data.packing
    most = max(gpu.mib for gpu in GPUS.values()) * 2**20 if capacity.is_assumed else capacity.bytes
    if recipe.resources.device not in GPUS and most > GPUS["H200"].mib * 2**20:
        # Only Blackwell has so much, and it keeps fewer copies of weights in FP8.
        memory = max(memory_by_rank(on_model(recipe, "B200")), key=lambda memory: memory.total)
    return (memory.state if may_be_short else memory.total) > most


def _breakdown(memory: Memory) -> str:
    return ", ".join(f"{name} {size / GIB:,.1f}" for name, size in asdict(memory).items() if size >= GIB / 20)


def _nearest(recipe: Recipe, room: float, rewrite: Rewrite) -> str:
    if remedy := nearest_fit(recipe, room, rewrite):
        return f"it needs {remedy.peak / GIB:,.1f} GiB with {remedy}"
    return "shorten training.sequenceLength, or spread the model over more devices"
