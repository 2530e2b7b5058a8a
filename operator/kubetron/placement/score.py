"""Scores a placement, whoever made it. `nodes` always has the node of each pod index."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from kubetron.parallelism.groups import AXES, rank_groups
from kubetron.placement.cluster import Node
from kubetron.placement.demand import Demand, TrafficGraph
from kubetron.placement.optimize import cost_of
from kubetron.placement.packing import hard_limits
from kubetron.placement.solver import PoolSolver, pluralize
from kubetron.placement.topology import path
from kubetron.recipe.schema.runtime import Level, level_names
from kubetron.recipe.schema.spec import Recipe
from kubetron.report import Record

CLEARLY_BETTER = 0.9


class Spread(Record):
    """How far the groups of one parallel dimension are spread."""

    widest: str
    """The narrowest level that holds each of the groups: `node`, one of the topology, or `cluster`."""
    split_groups: int
    """Groups that leave a domain of the narrowest level that the nodes are labeled with, or else a node."""


@dataclass(frozen=True)
class PlacementScore:
    """How well a placement suits a run's traffic."""

    dimensions: dict[str, Spread]
    warnings: list[str]
    is_rank_order_lost: bool
    """Whether the same nodes in another order would be clearly better."""


def assess(recipe: Recipe, levels: Sequence[Level], nodes: Sequence[Node]) -> PlacementScore:
    """Scores the placement that has each pod on its node in `nodes`."""
    names, paths = level_names(levels), [path(node, levels) for node in nodes]
    depths = {axis: _group_depths(recipe, axis, paths) for axis in (*AXES, "all")}
    narrowest = narrowest_depth(levels, nodes)
    dimensions: dict[str, Spread] = {
        axis: Spread(
            widest=names[min(depths[axis], default=-1)], split_groups=_wider(depths[axis], narrowest)
        )
        for axis in AXES
    }
    warnings = []
    nvlink = next((depth for depth, level in enumerate(levels, 1) if level.nvlink), len(levels) + 1)
    if count := _wider(depths["tensor"], nvlink):
        warnings.append(
            f"tensor parallelism crosses the network in {pluralize(count, 'group')}, which is far slower"
            " than NVLink; lower parallelism.tensor, or keep it within an NVLink level of the topology"
        )
    for axis, level in recipe.scheduling.keep_within.limits.items():
        if count := _wider(depths[axis], names.index(level)):
            warnings.append(f"keepWithin {{{axis}: {level}}} is broken by {pluralize(count, 'group')}")
    widths = {axis: len(levels) + 1 - min(found, default=len(levels) + 1) for axis, found in depths.items()}
    return PlacementScore(dimensions, warnings, _is_order_lost(recipe, levels, nodes, widths))


def narrowest_depth(levels: Sequence[Level], nodes: Sequence[Node]) -> int:
    """The depth of the narrowest level that the nodes are labeled with, where groups count as split."""
    labeled = [
        at for at, level in enumerate(levels, 1) if any(level.node_label in node.labels for node in nodes)
    ]
    return max(labeled, default=len(levels) + 1)


def crossing_bytes(
    graph: TrafficGraph, levels: Sequence[Level], nodes: Sequence[Node]
) -> dict[str, dict[str, int]]:
    """For each level and dimension, the bytes of a step that pass from one of its domains to another."""
    paths, crossing = [path(node, levels) for node in nodes], {}
    for depth, name in enumerate(level_names(levels)[1:], 1):
        domains = [found[:depth] for found in paths]
        crossing[name] = {
            str(axis): sum(sent for one, other, sent in links if domains[one] != domains[other])
            for axis, links in graph.by_axis.items()
        }
    return crossing


def _group_depths(recipe: Recipe, axis: str, paths: Sequence[tuple[str, ...]]) -> Counter[int]:
    """How many groups have their narrowest common domain at each depth."""
    devices, depths = recipe.resources.devices_per_node, Counter[int]()
    for ranks in rank_groups(recipe, axis):
        found = [paths[pod] for pod in {rank // devices for rank in ranks}]
        pairs = enumerate(zip(min(found), max(found), strict=True))
        depths[next((depth for depth, (one, other) in pairs if one != other), len(found[0]))] += 1
    return depths


def _wider(depths: Counter[int], than: int) -> int:
    return sum(count for depth, count in depths.items() if depth < than)


def _is_order_lost(
    recipe: Recipe, levels: Sequence[Level], nodes: Sequence[Node], widths: dict[str, int]
) -> bool:
    demand = Demand.of(recipe, {}, levels)
    by_name, counts = {node.name: node for node in nodes}, Counter(node.name for node in nodes)
    solver = PoolSolver(demand, [(by_name[name], count) for name, count in counts.items()], {})
    if not demand.graph.axes or not solver.can_keep(hard_limits(demand)):
        return False
    tree, best = solver.tree, solver.solve(is_quick=True)
    first_slots = {node.name: node.slots.start for node in tree.domains[-1]}
    slots = [first_slots[node.name] for node in nodes]
    if best.width < widths[demand.graph.axes[0]]:
        return True
    # Domains that each hold one stretch of ranks are in rank order, even if a cleverer one exists.
    is_in_order = all(
        len(stretches := [domain for domain, _ in groupby(tree.domain_of(slot, depth) for slot in slots)])
        == len(set(stretches))
        for depth in range(1, tree.depth + 1)
    )
    cost = cost_of(tree, demand.graph.links, [tree.codes[slot] for slot in slots])
    floor = tree.least_distance * sum(sent for *_, sent in demand.graph.links)
    return not is_in_order and best.cost - floor < CLEARLY_BETTER * (cost - floor)
