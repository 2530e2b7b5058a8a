"""Whether a recipe fits its GPU, and the smallest change that would make it fit.

A recipe that cannot fit is refused, and one that may not fit draws a warning. So does one whose nodes may
have other GPUs than those that it was checked for.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import reduce

from kubetron.planning.gpu_labels import PRODUCT_LABEL, SLICE_PRODUCT, kind_of, product_of
from kubetron.planning.hardware import (
    GPUS,
    GpuMemory,
    largest_gpu,
    likeliest_gpu,
    node_selector,
    on_model,
    smallest_bytes,
)
from kubetron.planning.memory.estimate import Memory, memory_by_rank, peak_bytes
from kubetron.planning.memory.overhead import is_close, most_communicators, nccl_bytes
from kubetron.planning.search_budget import Rewrite, with_budget
from kubetron.planning.storage import GIB
from kubetron.recipe.merge import merge
from kubetron.recipe.problems import Problem
from kubetron.recipe.schema.spec import Recipe
from kubetron.rules.base import Problems
from kubetron.rules.training import fp8_suits_the_gpu_and_the_shapes

COMFORTABLE = 0.9  # the share of the GPU that a suggested recipe takes at most

MAX_MOVES = 16
WORTHWHILE = 0.97  # a move must leave no more than this of the peak
GPUS_ON_FAST_LINKS = 8


type Changes = dict[str, object]
"""Values by the paths of their fields."""


def fits_the_gpu(recipe: Recipe, capacity: GpuMemory, launched: Recipe | None, rewrite: Rewrite) -> Problems:
    """An error or a warning if the peak is near `capacity` or above it, with the nearest change that fits."""
    rank, memory = max(enumerate(memory_by_rank(recipe)), key=lambda pair: pair[1].total)
    if not is_close(recipe, memory.total, capacity.bytes):
        return
    where = f"pipeline rank {rank}" if recipe.parallelism.pipeline > 1 else "each device"
    needs = f"{where} needs about {memory.total / GIB:,.1f} GiB ({_breakdown(memory)})"
    if memory.total <= capacity.bytes:
        message = f"{needs}, which leaves little of {capacity} for CUDA, NCCL and fragmentation"
        if count := len(most_communicators(recipe)):
            message += f": NCCL's {count} communicators take about {nccl_bytes(recipe) / GIB:.1f} GiB"
    else:
        message = f"{needs}, more than {capacity}"
    is_refused = recipe.checks.memory == "refuse" and _cannot_fit(recipe, memory, capacity, launched)
    fixes = [_nearest(recipe, capacity.bytes, rewrite)]
    if capacity.is_assumed:
        fixes.append("name your GPU in resources.device")
    if is_refused:
        fixes.append("set checks.memory: warn to try anyway")
    yield Problem("resources", message, "; or ".join(fixes), is_warning=not is_refused)


def gpu_mismatches(recipe: Recipe, node_labels: Sequence[Mapping[str, str]]) -> Problems:
    """Where the GPUs that a run may get differ from those that the rules have passed it for.

    Nodes' labels only draw warnings, since a pool may gain other nodes.
    """
    yield from _selects_another_gpu(recipe)
    yield from _rests_on_no_label(recipe, node_labels)
    yield from _lacks_fp8(recipe, node_labels)
    if not recipe.scheduling.is_placed_by_kubetron:  # Kubetron's own placer reads the memory labels
        yield from _lacks_memory(recipe, node_labels)


def _cannot_fit(recipe: Recipe, memory: Memory, capacity: GpuMemory, launched: Recipe | None) -> bool:
    """Whether it is too large whatever the GPU and the examples' lengths turn out to be."""
    if launched and launched.checks == recipe.checks and peak_bytes(launched) >= memory.total:
        return False  # a run that was admitted is not ended by a later release's arithmetic
    may_be_short = recipe.data.is_sft and not recipe.data.packing
    most = max(gpu.mib for gpu in GPUS.values()) * 2**20 if capacity.is_assumed else capacity.bytes
    if recipe.resources.device not in GPUS and most > GPUS["H200"].mib * 2**20:
        # Only Blackwell has so much, and it keeps fewer copies of weights in FP8.
        memory = max(memory_by_rank(on_model(recipe, "B200")), key=lambda memory: memory.total)
    return (memory.state if may_be_short else memory.total) > most


def _breakdown(memory: Memory) -> str:
    return ", ".join(f"{name} {size / GIB:,.1f}" for name, size in asdict(memory).items() if size >= GIB / 20)


def _nearest(recipe: Recipe, capacity: float, rewrite: Rewrite) -> str:
    if remedy := _nearest_fit(recipe, capacity, rewrite):
        return f"it needs {remedy.peak / GIB:,.1f} GiB with {remedy}"
    return "shorten training.sequenceLength, or spread the model over more devices"


@dataclass(frozen=True)
class _Remedy:
    """Changes to a recipe, with the recipe and the peak that they give."""

    changes: Changes
    recipe: Recipe
    peak: float

    def fits(self, capacity: float) -> bool:
        return self.peak <= COMFORTABLE * capacity and not is_close(self.recipe, self.peak, capacity)

    def __str__(self) -> str:
        return ", ".join(f"{path}: {_as_yaml(value)}" for path, value in self.changes.items())


def _nearest_fit(recipe: Recipe, capacity: float, rewrite: Rewrite) -> _Remedy | None:
    """A few changes that fit the GPU. The model, the data and the global batch stay, and nodes come last."""
    best, rewrite = _Remedy({}, recipe, peak_bytes(recipe)), with_budget(recipe, rewrite)
    for _ in range(MAX_MOVES):
        options = list(_tried(best, _in_place(best.recipe), rewrite))
        options = options or list(_tried(best, _on_more_nodes(best.recipe), rewrite))
        if not options:
            return None
        if fitting := next((option for option in options if option.fits(capacity)), None):
            return _pruned(fitting, capacity, rewrite)
        best = min(options, key=lambda option: option.peak)
    return None


def _in_place(recipe: Recipe) -> Iterator[Changes]:
    """Changes that keep the devices, those that cost the least speed first."""
    sizes, training = recipe.parallelism, recipe.training
    yield {"optimizer.distributed": True}
    yield {"parallelism.sequence": sizes.tensor > 1}
    smaller = (size for size in range(training.micro_batch_size // 2, 0, -1))
    divisor = next((size for size in smaller if training.micro_batch_size % size == 0), 1)
    yield {"training.microBatchSize": divisor}
    yield {"training.microBatchSize": 1}
    yield from _wider(recipe)
    if training.recompute.granularity == "none":
        modules = ["moe" if recipe.model.moe.experts else "mlp"]
        yield {"training.recompute": {"granularity": "selective", "modules": modules}}
    has_method = training.recompute.granularity == "full"
    yield {
        "training.recompute": {"granularity": "full"}
        | ({"method": "uniform", "layers": 1} if has_method else {})
    }
    yield {"parallelism.fsdp": True}


def _wider(recipe: Recipe) -> Iterator[Changes]:
    sizes = recipe.parallelism
    if recipe.model.moe.experts:
        yield {"parallelism.expert": 2 * sizes.expert}
    if 2 * sizes.tensor <= min(recipe.resources.devices_per_node, GPUS_ON_FAST_LINKS):
        yield {"parallelism.tensor": 2 * sizes.tensor, "parallelism.sequence": True}
    layout: Changes = {} if sizes.pipeline_layout == "auto" else {"parallelism.pipelineLayout": "auto"}
    yield {"parallelism.pipeline": 2 * sizes.pipeline} | layout
    yield {"parallelism.context": 2 * sizes.context}


def _on_more_nodes(recipe: Recipe) -> Iterator[Changes]:
    resources = recipe.resources
    more: Changes = {"resources.nodes": 2 * resources.nodes}
    if resources.nodes == 1 and 2 * resources.devices_per_node <= GPUS_ON_FAST_LINKS:
        more = {"resources.devicesPerNode": 2 * resources.devices_per_node}
        doubled = resources.model_copy(update={"devices_per_node": 2 * resources.devices_per_node})
        recipe = recipe.model_copy(update={"resources": doubled})
    yield more
    yield from (more | changes for changes in _wider(recipe))


def _tried(start: _Remedy, moves: Iterator[Changes], rewrite: Rewrite) -> Iterator[_Remedy]:
    for move in moves:
        remedy = _applied(start.changes | move, rewrite)
        if remedy and remedy.peak < WORTHWHILE * start.peak:
            yield remedy


def _pruned(remedy: _Remedy, capacity: float, rewrite: Rewrite) -> _Remedy:
    """Drops each change that later ones have made needless."""
    for path in list(remedy.changes):
        without = _applied(
            {other: value for other, value in remedy.changes.items() if other != path}, rewrite
        )
        is_free = path == "parallelism.sequence"  # so it stays wherever it saves anything
        if without and (without.peak <= remedy.peak if is_free else without.fits(capacity)):
            remedy = without
    return remedy


def _applied(changes: Changes, rewrite: Rewrite) -> _Remedy | None:
    nested = ({path.partition(".")[0]: {path.partition(".")[2]: value}} for path, value in changes.items())
    recipe = rewrite(reduce(merge, nested, {}))
    return _Remedy(changes, recipe, peak_bytes(recipe)) if recipe else None


def _as_yaml(value: object) -> str:
    return str(value).replace("'", "").replace("True", "true").replace("False", "false")


def _selects_another_gpu(recipe: Recipe) -> Problems:
    device, product = recipe.resources.device, product_of(node_selector(recipe))
    if product and device in GPUS and product not in GPUS[device].products:
        message = f"it asks for {product} and resources.device for the {device}, so no node can match"
        yield Problem(
            "podTemplate.spec.nodeSelector", message, "drop the label, or set resources.device: gpu"
        )


def _rests_on_no_label(recipe: Recipe, node_labels: Sequence[Mapping[str, str]]) -> Problems:
    device = recipe.resources.device
    if device not in GPUS or not node_labels or product_of(node_selector(recipe)):
        return
    products = GPUS[device].products
    if not recipe.scheduling.is_placed_by_kubetron:  # the others see only real labels
        node_labels = [{**labels, SLICE_PRODUCT: ""} for labels in node_labels]
    if any(product_of(labels) in products for labels in node_labels):
        return
    effect = (
        "waits for one that is" if all(map(kind_of, node_labels)) else "may get any GPU that has no label"
    )
    message = f"no node is labelled as having the {device}, so the run {effect}"
    fix = f"if some have it, install GPU Feature Discovery or label them {PRODUCT_LABEL}={products[0]}"
    yield Problem("resources.device", message, fix, is_warning=True)


def _lacks_fp8(recipe: Recipe, node_labels: Sequence[Mapping[str, str]]) -> Problems:
    if recipe.training.precision != "fp8" or (likeliest := likeliest_gpu(recipe, node_labels)).is_assumed:
        return
    is_selected = bool(product_of(node_selector(recipe)))
    for problem in fp8_suits_the_gpu_and_the_shapes(on_model(recipe, likeliest.model)):
        if is_selected:
            message = f"the nodeSelector asks for the {likeliest.model}, and {problem.message}"
            yield Problem(problem.field, message, f"{problem.fix}, or select another GPU")
        else:
            message = f"most nodes for it have the {likeliest.model}, and {problem.message}"
            fix = f"{problem.fix}, or name another GPU in resources.device"
            yield Problem(problem.field, message, fix, is_warning=True)


def _lacks_memory(recipe: Recipe, node_labels: Sequence[Mapping[str, str]]) -> Problems:
    smallest, peak = smallest_bytes(recipe, node_labels), peak_bytes(recipe)
    if 0 < smallest < peak <= largest_gpu(recipe, node_labels).bytes:
        message = (
            f"a device needs {peak / GIB:,.1f} GiB, and scheduling.placer {recipe.scheduling.placer} may"
            f" choose nodes whose GPUs have {smallest / GIB:,.1f}"
        )
        yield Problem("resources.device", message, "name the GPU, or add a nodeSelector", is_warning=True)
