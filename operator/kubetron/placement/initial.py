"""A first placement, of a whole run or of replacement pods, which keeps every limit.

A first placement of a whole run, which keeps every limit.

It pairs a line of pods with a line of seats. The pairing that suits the spines need not suit the leaves of
one spine, so each domain then drafts its own pods again.

Ways to line the pods up, so that cutting the line into domains cuts little traffic.

The pods form a sheet, with a row for each pipeline stage. Rank order keeps rows whole, and so the
data-parallel rings; going down the columns keeps pipelines whole; strips and bands lie in between.

A first placement for pods that join others, which keeps every limit.
"""

from collections.abc import Iterator, Mapping, Sequence
from math import lcm
from typing import NamedTuple

from kubetron.parallelism.groups import enclosing_span
from kubetron.placement.demand import Demand, Graph, Link
from kubetron.placement.optimize import cost_of
from kubetron.placement.packing import Grains, Nesting, Packing, anchor
from kubetron.placement.topology import Domain, Tree

ORDERS_KEPT = 3
MOST_LOOKS = 40_000  # at a domain's children, beyond which leftover blocks take their turns in batches
FEW_LINKS = 2000  # up to which every order is tried with every line of seats


class _Pairing(NamedTuple):
    cost: int
    pods: Sequence[int]
    seats: Sequence[int]


class Draft:
    def __init__(self, tree: Tree, graph: Graph, nesting: Nesting, group_sizes: Sequence[int]) -> None:
        self._tree, self._graph, self._nesting, self._group_sizes = tree, graph, nesting, group_sizes

    def seats(self, orders: Sequence[Sequence[int]]) -> list[int]:
        """For each pod."""
        placed: dict[int, int] = {}
        self._settle(self._tree.root, orders, self._graph.links, placed)
        return [placed[pod] for pod in range(self._graph.pods)]

    def _settle(
        self, domain: Domain, orders: Sequence[Sequence[int]], links: Sequence[Link], placed: dict[int, int]
    ) -> None:
        """`orders` and `links` are those of the domain's pods. Where in it they sit matters to no others."""
        while len(domain.children) == 1 and domain.children[0].children:
            (domain,) = domain.children
        pods = orders[0]
        if placed and (domain.is_flat or not links):
            return
        so_far = [self._pair(links, pods, [placed[pod] for pod in pods])] if placed else []
        best = min((*so_far, *self._pairings(domain, orders, links)), key=lambda pairing: pairing.cost)
        placed.update(zip(best.pods, best.seats, strict=True))
        if all(child.is_flat for child in domain.children):
            return
        home = {pod: self._tree.around(placed[pod], domain.depth + 1) for pod in pods}
        inner = {child: ([list[int]() for _ in orders], list[Link]()) for child in home.values()}
        for index, order in enumerate(orders):
            for pod in order:
                inner[home[pod]][0][index].append(pod)
        for link in links:
            if home[link[0]] is home[link[1]]:
                inner[home[link[0]]][1].append(link)
        for child, (its_orders, its_links) in inner.items():
            self._settle(child, its_orders, its_links, placed)

    def _pairings(
        self, domain: Domain, orders: Sequence[Sequence[int]], links: Sequence[Link]
    ) -> Iterator[_Pairing]:
        """The best for each line of seats. Grains are tried a depth at a time, from the narrowest."""
        hard, count = self._nesting.grains, len(orders[0])
        lines = list(dict.fromkeys(tuple(self._nesting.gather(order, domain.depth)) for order in orders))
        seats = self._line_of_seats(domain, count, hard)
        ranked = sorted((self._pair(links, line, seats) for line in lines), key=lambda pairing: pairing.cost)
        yield ranked[0]
        kept = [
            pairing.pods for pairing in ranked[: None if len(self._graph.links) <= FEW_LINKS else ORDERS_KEPT]
        ]
        costs, seen = {hard: ranked[0].cost}, {tuple(seats)}
        for depth in range(self._tree.depth, domain.depth, -1):
            base = min(costs, key=costs.__getitem__)
            for size in self._sizes(depth, count):
                grains = tuple(lcm(grain, size) if at <= depth else grain for at, grain in enumerate(base))
                if grains != base and tuple(seats := self._line_of_seats(domain, count, grains)) not in seen:
                    seen.add(tuple(seats))
                    best = min(
                        (self._pair(links, line, seats) for line in kept), key=lambda found: found.cost
                    )
                    costs[grains] = best.cost
                    yield best

    def _sizes(self, depth: int, count: int) -> list[int]:
        """A group that no domain holds still counts, because it then gets a turn of its own."""
        largest = self._tree.largest[depth]
        sizes = (size for size in divisors(self._graph.pods) if size <= count and largest > 1)
        return [size for size in sizes if size <= largest or (size in self._group_sizes and size < count)]

    def _line_of_seats(self, domain: Domain, count: int, grains: Grains) -> list[int]:
        """Whole blocks of `grains` while they fit. Then the rest, a block at a time, in what is left over."""
        packing, block = Packing(self._tree, grains, within=domain), grains[domain.depth + 1]
        whole = min(count - count % block, packing.room(domain))
        seats = packing.take(domain, whole) if whole else []
        if len(seats) < count:
            packing = Packing(self._tree, self._nesting.grains, seats, within=domain)
            block *= 1 + (count - len(seats)) // block * len(domain.children) // MOST_LOOKS
            while len(seats) < count:
                seats += packing.take(domain, min(block, count - len(seats)))
        return seats

    def _pair(self, links: Sequence[Link], pods: Sequence[int], seats: Sequence[int]) -> _Pairing:
        codes = dict(zip(pods, map(self._tree.codes.__getitem__, seats), strict=True))
        return _Pairing(cost_of(self._tree, links, codes), pods, seats)


def divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def orders(demand: Demand) -> list[tuple[int, ...]]:
    """Rank order comes first, and so wins a tie."""
    return list(dict.fromkeys(map(tuple, _orders(demand))))


def _orders(demand: Demand) -> Iterator[Sequence[int]]:
    pods, stages = demand.pods, demand.graph.stages
    yield range(pods)
    if pods % stages:  # stages share pods
        return
    width = pods // stages
    rows = [range(first, first + width) for first in range(0, pods, width)]
    yield from _snakes(rows)
    yield from _snakes(list(zip(*rows, strict=True)))
    # The replicas of an expert, or of a slice of a wide tensor group, lie a whole group apart.
    for span in sorted({enclosing_span(pods, demand.groups(axis)) for axis in ("tensor", "expert")}):
        if 1 < span < width:
            yield from _snakes([[pod for start in range(span) for pod in row[start::span]] for row in rows])


def _snakes(rows: Sequence[Sequence[int]]) -> Iterator[list[int]]:
    """For each width of strip: down the first strip, up the second, and so on."""
    for width in divisors(len(rows[0])):
        yield [
            pod
            for strip, first in enumerate(range(0, len(rows[0]), width))
            for row in (rows[::-1] if strip % 2 else rows)
            for pod in row[first : first + width]
        ]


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
