"""A first placement, of a whole run or of replacement pods, which keeps every limit.

A whole run is placed by pairing a line of pods with a line of slots. The pairing that suits the spines need
not suit the leaves of one spine, so each domain then pairs its own pods again.

The pods are lined up so that cutting the line into domains cuts little traffic. They form a sheet, with a
row for each pipeline stage. Rank order keeps rows whole, and so the data-parallel rings; going down the
columns keeps pipelines whole; strips and bands lie in between.
"""

from collections.abc import Iterator, Mapping, Sequence
from math import lcm
from typing import NamedTuple

from kubetron.parallelism.groups import enclosing_span
from kubetron.placement.demand import Demand, Link, TrafficGraph
from kubetron.placement.optimize import cost_of
from kubetron.placement.packing import BlockSizes, Nesting, Packing, anchor
from kubetron.placement.topology import Domain, Tree

ORDERS_KEPT = 3
MAX_CHILD_VISITS = 40_000  # beyond which leftover blocks are packed in batches
FEW_LINKS = 2000  # up to which every order is tried with every line of slots


class _Pairing(NamedTuple):
    cost: int
    pods: Sequence[int]
    slots: Sequence[int]


class InitialPlacement:
    """The search for a whole run's first placement."""

    def __init__(self, tree: Tree, graph: TrafficGraph, nesting: Nesting, group_sizes: Sequence[int]) -> None:
        self._tree, self._graph, self._nesting, self._group_sizes = tree, graph, nesting, group_sizes

    def slots(self, orders: Sequence[Sequence[int]]) -> list[int]:
        """The slot of each pod, from the best of those orders of the pods."""
        placed: dict[int, int] = {}
        self._place_within(self._tree.root, orders, self._graph.links, placed)
        return [placed[pod] for pod in range(self._graph.pods)]

    def _place_within(
        self, domain: Domain, orders: Sequence[Sequence[int]], links: Sequence[Link], placed: dict[int, int]
    ) -> None:
        """`orders` and `links` are those of the domain's pods. Their places in it affect no others."""
        while len(domain.children) == 1 and domain.children[0].children:
            (domain,) = domain.children
        pods = orders[0]
        if placed and (domain.is_flat or not links):
            return
        so_far = [self._pair(links, pods, [placed[pod] for pod in pods])] if placed else []
        best = min((*so_far, *self._pairings(domain, orders, links)), key=lambda pairing: pairing.cost)
        placed.update(zip(best.pods, best.slots, strict=True))
        if all(child.is_flat for child in domain.children):
            return
        home = {pod: self._tree.domain_of(placed[pod], domain.depth + 1) for pod in pods}
        inner = {child: ([list[int]() for _ in orders], list[Link]()) for child in home.values()}
        for index, order in enumerate(orders):
            for pod in order:
                inner[home[pod]][0][index].append(pod)
        for link in links:
            if home[link[0]] is home[link[1]]:
                inner[home[link[0]]][1].append(link)
        for child, (its_orders, its_links) in inner.items():
            self._place_within(child, its_orders, its_links, placed)

    def _pairings(
        self, domain: Domain, orders: Sequence[Sequence[int]], links: Sequence[Link]
    ) -> Iterator[_Pairing]:
        """The best for each line of slots. Block sizes are tried a depth at a time, from the narrowest."""
        hard, count = self._nesting.block_sizes, len(orders[0])
        lines = list(dict.fromkeys(tuple(self._nesting.gather(order, domain.depth)) for order in orders))
        slots = self._line_of_slots(domain, count, hard)
        ranked = sorted((self._pair(links, line, slots) for line in lines), key=lambda pairing: pairing.cost)
        yield ranked[0]
        kept = [
            pairing.pods for pairing in ranked[: None if len(self._graph.links) <= FEW_LINKS else ORDERS_KEPT]
        ]
        costs, seen = {hard: ranked[0].cost}, {tuple(slots)}
        for depth in range(self._tree.depth, domain.depth, -1):
            base = min(costs, key=costs.__getitem__)
            for size in self._sizes(depth, count):
                tried = tuple(lcm(old, size) if at <= depth else old for at, old in enumerate(base))
                if tried == base or tuple(slots := self._line_of_slots(domain, count, tried)) in seen:
                    continue
                seen.add(tuple(slots))
                best = min((self._pair(links, line, slots) for line in kept), key=lambda found: found.cost)
                costs[tried] = best.cost
                yield best

    def _sizes(self, depth: int, count: int) -> list[int]:
        """The block sizes to try at a depth. A group that no domain holds counts, to be packed by itself."""
        largest = self._tree.largest[depth]
        sizes = (size for size in _divisors(self._graph.pods) if size <= count and largest > 1)
        return [size for size in sizes if size <= largest or (size in self._group_sizes and size < count)]

    def _line_of_slots(self, domain: Domain, count: int, block_sizes: BlockSizes) -> list[int]:
        """Whole blocks while they fit. Then the rest, a block at a time, in what is left over."""
        packing, block = Packing(self._tree, block_sizes, within=domain), block_sizes[domain.depth + 1]
        whole = min(count - count % block, packing.room(domain))
        slots = packing.take(domain, whole) if whole else []
        if len(slots) < count:
            packing = Packing(self._tree, self._nesting.block_sizes, slots, within=domain)
            block *= 1 + (count - len(slots)) // block * len(domain.children) // MAX_CHILD_VISITS
            while len(slots) < count:
                slots += packing.take(domain, min(block, count - len(slots)))
        return slots

    def _pair(self, links: Sequence[Link], pods: Sequence[int], slots: Sequence[int]) -> _Pairing:
        codes = dict(zip(pods, map(self._tree.codes.__getitem__, slots), strict=True))
        return _Pairing(cost_of(self._tree, links, codes), pods, slots)


def pod_orders(demand: Demand) -> list[tuple[int, ...]]:
    """The orders in which to try the pods. Rank order comes first, and so wins a tie."""
    return list(dict.fromkeys(map(tuple, _orders(demand))))


def place_replacements(
    tree: Tree, graph: TrafficGraph, nesting: Nesting, fixed: Mapping[int, int]
) -> list[int] | None:
    """The slot of each pod, with new pods near the `fixed` ones; None if the limits leave too few.

    The narrowest blocks go first, since they have the least choice.
    """
    packing, placed = Packing(tree, nesting.block_sizes, list(fixed.values())), dict(fixed)
    block_sizes = (*nesting.block_sizes[1:], 1)
    for depth in range(tree.depth, -1, -1):
        for block in nesting.blocks[depth]:
            if (first := anchor(tree, block, depth, fixed)) is None:
                continue
            home = tree.domain_of(fixed[first], depth)
            loose = nesting.gather((pod for pod in block if pod not in placed), depth)
            if packing.room(home) < len(loose):
                return None
            for start in range(0, len(loose), block_sizes[depth]):
                part = loose[start : start + block_sizes[depth]]
                near = _nearest_with_room(tree, graph, packing, home, part, placed)
                placed |= zip(part, packing.take(near, len(part)), strict=True)
    return [placed[pod] for pod in range(graph.pods)]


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
    for width in _divisors(len(rows[0])):
        yield [
            pod
            for strip, first in enumerate(range(0, len(rows[0]), width))
            for row in (rows[::-1] if strip % 2 else rows)
            for pod in row[first : first + width]
        ]


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def _nearest_with_room(
    tree: Tree,
    graph: TrafficGraph,
    packing: Packing,
    home: Domain,
    part: list[int],
    placed: Mapping[int, int],
) -> Domain:
    """The narrowest domain in `home` that has both the part's heaviest peer and room for the part."""
    peers = [(sent, placed[other]) for pod in part for other, sent in graph.peers[pod] if other in placed]
    _, slot = max((peer for peer in peers if peer[1] in home.slots), default=(0, None))
    for depth in range(tree.depth, home.depth, -1):
        if slot is not None and packing.room(near := tree.domain_of(slot, depth)) >= len(part):
            return near
    return home
