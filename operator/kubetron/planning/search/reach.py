"""scheduling.keepWithin, as the most pods that a group may have. A wider one would wait for ever."""

from collections import Counter
from collections.abc import Mapping, Sequence
from math import ceil

from kubetron.parallelism.grid import Grid
from kubetron.recipe.schema.runtime import NODE, Level
from kubetron.recipe.schema.spec import Recipe

type Reach = tuple[tuple[str, int], ...]


def reach_of(recipe: Recipe, levels: Sequence[Level], node_labels: Sequence[Mapping[str, str]]) -> Reach:
    """A level whose size no label tells sets no limit."""
    most = {NODE: 1}
    for level in levels:
        domains = Counter(labels[level.node_label] for labels in node_labels if level.node_label in labels)
        if domains:
            most[level.name] = max(domains.values())
    limits = recipe.scheduling.keep_within.limits
    if recipe.scheduling.placer == "scheduler":  # which keeps no two pods together
        limits = dict.fromkeys(limits, NODE)
    return tuple((axis, most[level]) for axis, level in limits.items() if level in most and axis != "all")


def is_within(reach: Reach, grid: Grid, devices_per_node: int) -> bool:
    stage = grid.world // grid.pipeline
    # The ranks of a group, and the consecutive ranks that they lie among.
    groups = {
        "tensor": (max(grid.tensor, grid.expert_tensor),) * 2,
        "context": (grid.context, grid.tensor * grid.context),
        "expert": (grid.expert, grid.expert_tensor * grid.expert),
        "data": (max(grid.data * grid.context, grid.expert_data), stage),
        "pipeline": (grid.pipeline, grid.world),
    }
    for axis, most in reach:
        ranks, span = groups[axis]
        straddles = bool(devices_per_node % span and span % devices_per_node)
        if min(ranks, ceil(span / devices_per_node) + straddles) > most:
            return False
    return True
