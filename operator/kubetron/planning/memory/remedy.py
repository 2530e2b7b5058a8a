"""The smallest change that makes a recipe fit."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

from kubetron.planning.effort import Rewrite, rationed
from kubetron.planning.memory.estimate import peak_bytes
from kubetron.recipe.merge import merge
from kubetron.recipe.schema.spec import Recipe

MOST_MOVES = 16
WORTHWHILE = 0.97  # a move must leave no more than this of the peak
GPUS_ON_FAST_LINKS = 8

type Changes = dict[str, object]
"""Values by the paths of their fields."""


@dataclass(frozen=True)
class Remedy:
    changes: Changes
    recipe: Recipe
    peak: float

    def __str__(self) -> str:
        return ", ".join(f"{path}: {_as_yaml(value)}" for path, value in self.changes.items())


def nearest_fit(recipe: Recipe, room: float, rewrite: Rewrite) -> Remedy | None:
    """Neither the model, the data nor the global batch changes, and nodes are added last."""
    best, rewrite = Remedy({}, recipe, peak_bytes(recipe)), rationed(recipe, rewrite)
    for _ in range(MOST_MOVES):
        options = list(_tried(best, _in_place(best.recipe), rewrite))
        options = options or list(_tried(best, _on_more_nodes(best.recipe), rewrite))
        if not options:
            return None
        if fitting := next((option for option in options if option.peak <= room), None):
            return _pruned(fitting, room, rewrite)
        best = min(options, key=lambda option: option.peak)
    return None


def _in_place(recipe: Recipe) -> Iterator[Changes]:
    """Those that cost the least speed come first."""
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
        recipe = recipe.model_copy(
            update={
                "resources": resources.model_copy(update={"devices_per_node": 2 * resources.devices_per_node})
            }
        )
    yield more
    yield from (more | changes for changes in _wider(recipe))


def _tried(start: Remedy, moves: Iterator[Changes], rewrite: Rewrite) -> Iterator[Remedy]:
    for move in moves:
        remedy = _applied(start.changes | move, rewrite)
        if remedy and remedy.peak < WORTHWHILE * start.peak:
            yield remedy


def _pruned(remedy: Remedy, room: float, rewrite: Rewrite) -> Remedy:
    """Later moves may have made an earlier one needless."""
    for path in list(remedy.changes):
        without = _applied(
            {other: value for other, value in remedy.changes.items() if other != path}, rewrite
        )
        if without and without.peak <= (remedy.peak if path == "parallelism.sequence" else room):
            remedy = without
    return remedy


def _applied(changes: Changes, rewrite: Rewrite) -> Remedy | None:
    nested = ({path.partition(".")[0]: {path.partition(".")[2]: value}} for path, value in changes.items())
    recipe = rewrite(reduce(merge, nested, {}))
    return Remedy(changes, recipe, peak_bytes(recipe)) if recipe else None


def _as_yaml(value: object) -> str:
    return str(value).replace("'", "").replace("True", "true").replace("False", "false")
