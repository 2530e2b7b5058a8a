"""The same groups, as the annotations of Kueue's topology-aware scheduling."""

import json
from collections.abc import Sequence

from kubetron.parallelism.groups import kept_within, layers, slice_sizes
from kubetron.placement.cluster import Node
from kubetron.placement.demand import Graph
from kubetron.placement.packing import Grains, Packing
from kubetron.placement.score import narrowest_depth
from kubetron.placement.slots import Slots, gpu_kind, total
from kubetron.placement.topology import Tree
from kubetron.recipe.quantities import ONE
from kubetron.recipe.schema.runtime import HOSTNAME_LABEL, Level
from kubetron.recipe.schema.spec import Recipe

PREFIX = "kueue.x-k8s.io/podset-"
WORTH_WAITING_FOR = 0.25  # of the heaviest dimension's bytes


def annotations(recipe: Recipe, levels: Sequence[Level], nodes: Sequence[Node]) -> dict[str, str]:
    """For the pod template. `nodes` are the eligible ones, or none where the cluster is not known."""
    labels = ["", *(level.node_label for level in levels), HOSTNAME_LABEL]
    sizes = _derived_sizes(recipe, levels, nodes) or slice_sizes(recipe, levels, kept_within(recipe, levels))
    slices, found = layers(sizes), {}
    if slices and slices[0][1] == recipe.resources.nodes:
        found["required-topology"] = labels[slices.pop(0)[0]]
    elif depths := [depth for depth, _ in slices[:1]] + _narrowest(levels, nodes):
        found["preferred-topology"] = labels[min(depths)]  # Kueue refuses slices above the pod set's level
    if len(slices) == 1:
        ((depth, size),) = slices
        found |= {"slice-required-topology": labels[depth], "slice-size": str(size)}
    elif slices:
        constraints = [{"topology": labels[depth], "size": size} for depth, size in slices]
        found["slice-required-topology-constraints"] = json.dumps(constraints)
    return {PREFIX + key: value for key, value in found.items()}


def _narrowest(levels: Sequence[Level], nodes: Sequence[Node]) -> list[int]:
    """The narrowest depth that Kueue can be expected to know, if there is one."""
    if not nodes:  # most clusters have no NVLink labels
        return [depth for depth, level in enumerate(levels, 1) if not level.nvlink][-1:]
    return [depth] if (depth := narrowest_depth(levels, nodes)) <= len(levels) else []


def _derived_sizes(recipe: Recipe, levels: Sequence[Level], nodes: Sequence[Node]) -> Grains | None:
    """keepWithin's, with the heaviest groups that slices can hold in the narrowest level that they fit."""
    pods = recipe.resources.nodes
    trees = [Tree(levels, seats) for seats in _pools(recipe, nodes) if total(seats) >= pods]
    if not trees or not _narrowest(levels, nodes):
        return None
    graph, hard = Graph.of(recipe), kept_within(recipe, levels)
    for axis in graph.axes:
        if graph.totals[axis] < WORTH_WAITING_FOR * graph.totals[graph.axes[0]]:
            break
        if slice_sizes(recipe, levels, [(axis, 1)])[1] == pods:
            continue
        for depth in range(narrowest_depth(levels, nodes), 0, -1):
            sizes = slice_sizes(recipe, levels, [*hard, (axis, depth)])
            is_known = any(levels[depth - 1].node_label in node.labels for node in nodes)
            if is_known and any(Packing(tree, sizes).room(tree.root) >= pods for tree in trees):
                return sizes
    return None


def _pools(recipe: Recipe, nodes: Sequence[Node]) -> list[Slots]:
    resources, pools = recipe.resources, dict[str, Slots]()
    for node in nodes:
        devices = node.allocatable.get(resources.resource_name or "", 0) // ONE
        pools.setdefault(gpu_kind(recipe, node), []).append(
            (node, max(1, devices // resources.devices_per_node))
        )
    return list(pools.values())
