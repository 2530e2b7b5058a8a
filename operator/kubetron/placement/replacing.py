"""A first placement for pods that join others, which keeps every limit."""

from collections.abc import Mapping

from kubetron.placement.graph import Graph
from kubetron.placement.limits import Nesting, anchor
from kubetron.placement.packing import Packing
from kubetron.placement.tree import Domain, Tree


def fill_in(tree: Tree, graph: Graph, nesting: Nesting, fixed: Mapping[int, int]) -> list[int] | None:
    """Seats around the `fixed` ones, or None if the limits leave too few.

    The narrowest blocks go first, since they have the least choice.
    """
    packing, placed = Packing(tree, nesting.grains, list(fixed.values())), dict(fixed)
    grains = (*nesting.grains[1:], 1)
    for depth in range(tree.depth, -1, -1):
        for block in nesting.blocks[depth]:
            if (first := anchor(tree, block, depth, fixed)) is None:
                continue
            home = tree.around(fixed[first], depth)
            loose = nesting.gather((pod for pod in block if pod not in placed), depth)
            if packing.room(home) < len(loose):
                return None
            for start in range(0, len(loose), grains[depth]):
                part = loose[start : start + grains[depth]]
                near = _nearest_with_room(tree, graph, packing, home, part, placed)
                placed |= zip(part, packing.take(near, len(part)), strict=True)
    return [placed[pod] for pod in range(graph.pods)]


def _nearest_with_room(
    tree: Tree, graph: Graph, packing: Packing, home: Domain, part: list[int], placed: Mapping[int, int]
) -> Domain:
    """The narrowest domain in `home` that has both the part's heaviest peer and room for the part."""
    peers = [(sent, placed[other]) for pod in part for other, sent in graph.peers[pod] if other in placed]
    _, seat = max((peer for peer in peers if peer[1] in home.seats), default=(0, None))
    for depth in range(tree.depth, home.depth, -1):
        if seat is not None and packing.room(near := tree.around(seat, depth)) >= len(part):
            return near
    return home
