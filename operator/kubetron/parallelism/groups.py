"""The groups of ranks that communicate, and the pods that they tie together.

An axis is a dimension as users know it from keepWithin. For a scheduler that knows only slices of consecutive
pods, such as Kueue, the limits on groups are turned into sizes of slices. For one that goes by the pods'
labels, they are turned into subgroups.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from typing import Literal

from kubetron.parallelism.grid import Grid
from kubetron.recipe.schema.runtime import Level, level_names
from kubetron.recipe.schema.spec import Recipe

MAX_SLICE_LAYERS = 3  # that Kueue takes

type Axis = Literal["tensor", "context", "expert", "data", "pipeline"]
type Blocks = list[list[int]]

type Limit = tuple[str, int]
"""A field of keepWithin, and a depth."""

AXES: tuple[Axis, ...] = ("tensor", "context", "expert", "data", "pipeline")


@dataclass(frozen=True)
class Subgroups:
    """A division of a run's pods into sets of one size, each to be kept within one domain."""

    depth: int
    """Of the level that a set may not leave. With 0, it is only better for a set to be close together."""
    axes: tuple[str, ...]
    """The fields of keepWithin whose groups it does not cut."""
    blocks: Blocks

    @property
    def size(self) -> int:
        return len(self.blocks[0])

    @property
    def is_whole_run(self) -> bool:
        return len(self.blocks) == 1


def gradient_groups(grid: Grid) -> list[range]:
    """The groups that reduce gradients. Context-parallel ranks hold the same weights, and are in them."""
    stage = grid.world // grid.pipeline
    return [
        range(first + offset, first + stage, grid.tensor)
        for first in range(0, grid.world, stage)
        for offset in range(grid.tensor)
    ]


def rank_groups(recipe: Recipe, axis: str) -> list[range]:
    """The axis's groups of more than one rank. `axis` is any field of keepWithin."""
    return _rank_groups(Grid.of(recipe), recipe.model.moe.experts > 0, axis)


def _rank_groups(grid: Grid, has_experts: bool, axis: str) -> list[range]:
    match axis:
        case "tensor":
            groups = grid.groups("tensor") + (grid.groups("expert_tensor") if has_experts else [])
        case "data":
            groups = gradient_groups(grid) + (grid.groups("expert_data") if has_experts else [])
        case "context" | "expert" | "pipeline":
            groups = grid.groups(axis)
        case _:
            groups = [range(grid.world)]
    return [group for group in dict.fromkeys(groups) if len(group) > 1]


def pod_groups(recipe: Recipe, axis: str) -> Blocks:
    """The pods of each group that has several, once each."""
    has_experts, devices = recipe.model.moe.experts > 0, recipe.resources.devices_per_node
    return list(map(list, _pod_groups(Grid.of(recipe), has_experts, axis, devices)))


@lru_cache(maxsize=len(AXES) + 1)  # each level of a topology asks again, and it visits every rank
def _pod_groups(grid: Grid, has_experts: bool, axis: str, devices: int) -> list[tuple[int, ...]]:
    groups = _rank_groups(grid, has_experts, axis)
    pods = (tuple(dict.fromkeys(rank // devices for rank in group)) for group in groups)
    return [group for group in dict.fromkeys(pods) if len(group) > 1]


def blocks(pods: int, groups: Iterable[Sequence[int]]) -> Blocks:
    """The smallest sets of pods, all of one size, that cut none of `groups`."""
    block_of = [[pod] for pod in range(pods)]
    for first, *others in groups:
        for pod in others:
            kept, joining = block_of[first], block_of[pod]
            if kept is not joining:
                kept, joining = (kept, joining) if len(kept) >= len(joining) else (joining, kept)
                kept += joining
                for member in joining:
                    block_of[member] = kept
    found = sorted(sorted(block) for pod, block in enumerate(block_of) if block[0] == pod)
    # They differ only where the dense and the expert grid share no period.
    return found if len(set(map(len, found))) == 1 else [list(range(pods))]


def blocks_of(recipe: Recipe, axes: Iterable[str]) -> Blocks:
    """The blocks that cut no group of those axes."""
    return blocks(recipe.resources.nodes, (group for axis in axes for group in pod_groups(recipe, axis)))


def enclosing_span(pods: int, groups: Iterable[Sequence[int]]) -> int:
    """The fewest consecutive pods, dividing `pods`, whose runs cut none of `groups`."""
    ends: dict[int, int] = {}
    for group in groups:
        ends[min(group)] = max(ends.get(min(group), 0), max(group))
    spans, reached = [], 0
    for first in sorted(ends):  # each begins where the last ended, since thousands of them may overlap
        if ends[first] > reached:
            spans.append(range(max(first, reached), ends[first] + 1))
            reached = ends[first]
    return len(blocks(pods, spans)[0])


def kept_within(recipe: Recipe, levels: Sequence[Level]) -> list[Limit]:
    """The recipe's keepWithin, with each level as its depth."""
    names = level_names(levels)
    return [(axis, names.index(level)) for axis, level in recipe.scheduling.keep_within.limits.items()]


def required_subgroups(recipe: Recipe, levels: Sequence[Level]) -> list[Subgroups]:
    """The recipe's keepWithin as layers, widest first. Each set lies within a set of the layer before."""
    limits, layers = kept_within(recipe, levels), list[Subgroups]()
    for depth in sorted({at for _, at in limits}, reverse=True):
        axes = tuple(axis for axis, at in limits if at >= depth)
        layer = Subgroups(depth, axes, blocks_of(recipe, axes))
        if layer.size > (layers[0].size if layers else 1):
            layers.insert(0, layer)
    return layers


def in_one_layer(layers: list[Subgroups]) -> list[Subgroups]:
    """At most one layer below the whole run: the widest sets at the narrowest level, which is stricter."""
    parts = [layer for layer in layers if not layer.is_whole_run]
    return [*layers[: -len(parts)], replace(parts[0], depth=parts[-1].depth)] if parts else layers


def slice_sizes(recipe: Recipe, levels: Sequence[Level], limits: Sequence[Limit]) -> tuple[int, ...]:
    """For each depth, how many consecutive pods share a domain. Each size divides the one before."""
    pods = recipe.resources.nodes
    sizes = [pods] + [
        enclosing_span(
            pods, (group for axis, at in limits if at >= depth for group in pod_groups(recipe, axis))
        )
        for depth in range(1, len(levels) + 2)
    ]
    while len(depths := [depth for depth, size in slice_levels(sizes) if size < pods]) > MAX_SLICE_LAYERS:
        wide, narrow = depths[:2]  # the wide slices then keep to the narrow level, which is only stricter
        sizes[wide : narrow + 1] = [sizes[wide]] * (narrow + 1 - wide)
    return tuple(sizes)


def slice_levels(sizes: Sequence[int]) -> list[tuple[int, int]]:
    """The layers of slices: the depths and sizes that imply the rest, widest first."""
    steps = enumerate(pairwise([*sizes, 1]))
    return [(depth, size) for depth, (size, inner) in steps if depth and size > inner]
