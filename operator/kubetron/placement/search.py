"""The search within one pool of nodes.

If all groups of the heaviest dimension can stay within a level, they do: one slow group holds up every
step. Within that and keepWithin, it looks for the least bytes times tolls.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from kubetron.parallelism.groups import Limit, blocks
from kubetron.placement.annealing import anneal
from kubetron.placement.cluster import Node
from kubetron.placement.demand import Demand
from kubetron.placement.drafts import Draft
from kubetron.placement.layout import Layout
from kubetron.placement.limits import Nesting, hard_limits
from kubetron.placement.orders import orders
from kubetron.placement.packing import Packing
from kubetron.placement.replacing import fill_in
from kubetron.placement.room import Seats
from kubetron.placement.tidying import tidy
from kubetron.placement.tree import Tree


class Solution(NamedTuple):
    """The lesser is the better."""

    width: int
    """Levels above the node that the heaviest dimension's groups reach."""
    cost: int
    seats_in_pool: int
    nodes: list[str]


@dataclass(frozen=True)
class Search:
    demand: Demand
    seats: Seats
    """Enough for the pods that are not fixed."""
    fixed: Mapping[int, Node]

    @cached_property
    def tree(self) -> Tree:
        nodes = {node.name: node for node in (*self.fixed.values(), *(node for node, _ in self.seats))}
        rooms = Counter({node.name: room for node, room in self.seats})
        rooms.update(node.name for node in self.fixed.values())
        return Tree(self.demand.levels, ((nodes[name], room) for name, room in rooms.items()))

    @cached_property
    def fixed_seats(self) -> dict[int, int]:
        seats = {node.name: iter(node.seats) for node in self.tree.domains[-1]} if self.fixed else {}
        return {pod: next(seats[node.name]) for pod, node in sorted(self.fixed.items())}

    def can_keep(self, limits: list[Limit]) -> bool:
        if not limits:
            return True
        nesting = Nesting.of(self.demand, limits)
        if self.fixed:
            return fill_in(self.tree, self.demand.graph, nesting, self.fixed_seats) is not None
        return self.room(nesting) >= self.demand.pods

    def room(self, nesting: Nesting) -> int:
        """For pods in whole blocks, with none fixed."""
        return Packing(self.tree, nesting.grains).room(self.tree.root)

    def solve(self, *, is_quick: bool = False) -> Solution:
        """The hard limits must be known to fit. A quick solution is a draft."""
        demand, tree, graph = self.demand, self.tree, self.demand.graph
        depth, limits = next((depth, limits) for depth, limits in self._ambitions() if self.can_keep(limits))
        nesting = Nesting.of(demand, limits)
        groups = [blocks(demand.pods, demand.groups(axis)) for axis in graph.axes]
        seats = fill_in(tree, graph, nesting, self.fixed_seats) if self.fixed else None
        sizes = [len(found[0]) for found in groups]
        seats = seats or Draft(tree, graph, nesting, sizes).seats(orders(demand))
        layout = Layout(tree, graph, nesting, seats, self.fixed_seats)
        if not is_quick:
            units = [found for found in (*nesting.blocks, *groups) if len(found[0]) > 1]
            anneal(layout, [found for at, found in enumerate(units) if found not in units[:at]])
            tidy(layout)
        nodes = [tree.node_at[seat].name for seat in layout.seats]
        return Solution(tree.depth - depth, layout.cost, len(tree.codes), nodes)

    def _ambitions(self) -> Iterator[tuple[int, list[Limit]]]:
        """The hard limits, with the heaviest dimension kept within ever wider levels."""
        hard, tree = hard_limits(self.demand), self.tree
        for axis in self.demand.graph.axes[:1]:
            groups = self.demand.groups(axis)
            for depth in range(tree.depth, 0, -1):
                homes = {pod: tree.around(seat, depth) for pod, seat in self.fixed_seats.items()}
                is_split = any(len({homes[pod] for pod in group if pod in homes}) > 1 for group in groups)
                if not is_split and len(groups[0]) <= tree.largest[depth]:
                    yield depth, [*hard, (axis, depth)]
        yield 0, hard
