"""First placements, which keep every limit."""

from collections.abc import Mapping, Sequence
from math import lcm

from kubetron.placement.graph import Graph, Link
from kubetron.placement.layout import cost_of
from kubetron.placement.limits import Nesting, anchor
from kubetron.placement.orders import divisors
from kubetron.placement.packing import Grains, Packing
from kubetron.placement.tree import Domain, Tree

ORDERS_KEPT = 4


def draft(tree: Tree, graph: Graph, nesting: Nesting, orders: Sequence[list[int]]) -> list[int]:
    """A seat for each pod: the best pairing found of a line of pods with a line of seats."""
    hard, tried = nesting.grains, {}

    def attempt(grains: Grains, lines: Sequence[list[int]]) -> list[list[int]]:
        seats = _line_of_seats(tree, grains, hard)
        costs = [_cost(tree, graph.links, order, seats) for order in lines]
        ranked = sorted(range(len(lines)), key=costs.__getitem__)
        tried[grains] = costs[ranked[0]], lines[ranked[0]], seats
        return [lines[index] for index in ranked]

    best, promising = hard, attempt(hard, orders)[:ORDERS_KEPT]
    is_cheap = len(orders) * len(graph.links) < 20_000
    for depth in range(tree.depth, 0, -1):
        largest, base = max(len(domain.seats) for domain in tree.domains[depth]), best
        for size in divisors(graph.pods):
            grains = tuple(lcm(grain, size) if at <= depth else grain for at, grain in enumerate(base))
            if size <= largest and grains not in tried:
                attempt(grains, orders if is_cheap else promising)
                best = min(best, grains, key=lambda grains: tried[grains][0])
    _, order, seats = tried[best]
    placed = dict(zip(order, seats, strict=True))
    for depth in range(tree.depth):
        _reorder(tree, graph, placed, depth, orders)
    return [placed[pod] for pod in range(graph.pods)]


def _line_of_seats(tree: Tree, grains: Grains, hard: Grains) -> list[int]:
    """Whole blocks of `grains` while they fit. Then the rest, a block at a time, in what is left over."""
    pods, packing = hard[0], Packing(tree, grains)
    seats = packing.take(tree.root, min(pods, packing.room(tree.root)))
    if len(seats) < pods:
        packing = Packing(tree, hard, seats)
        while len(seats) < pods:
            seats += packing.take(tree.root, grains[1])
    return seats


def _cost(tree: Tree, links: Sequence[Link], order: Sequence[int], seats: Sequence[int]) -> int:
    return cost_of(tree, links, dict(zip(order, map(tree.codes.__getitem__, seats), strict=True)))


def _reorder(
    tree: Tree, graph: Graph, placed: dict[int, int], depth: int, orders: Sequence[list[int]]
) -> None:
    """The order that suits the spines need not suit the leaves, so each domain chooses its own."""
    home = {pod: tree.around(seat, depth) for pod, seat in placed.items()}
    inside: dict[Domain, list[Link]] = {}
    for link in graph.links:
        if home[link[0]] is home[link[1]]:
            inside.setdefault(home[link[0]], []).append(link)
    mixed = {domain for domain in inside if 1 < len(domain.children) < len(domain.seats)}
    lines: dict[Domain, dict[tuple[int, ...], None]] = {domain: {} for domain in mixed}
    for order in (list(placed), *orders) if mixed else ():
        parts: dict[Domain, list[int]] = {}
        for pod in order:
            parts.setdefault(home[pod], []).append(pod)
        for domain in mixed:
            lines[domain][tuple(parts[domain])] = None
    for domain, (current, *others) in lines.items():
        seats = [placed[pod] for pod in current]
        best = min(current, *others, current, key=lambda line: _cost(tree, inside[domain], line, seats))
        for pod, seat in zip(best, seats, strict=True):
            del placed[pod]  # the dict's order is the line of seats, which the next depth needs
            placed[pod] = seat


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
            loose = nesting.gather(pod for pod in block if pod not in placed)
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
