"""Gives each pod index a node, or says why it cannot.

Gives each pod index a node, or says why it cannot.

The search within one pool of nodes.

If all groups of the heaviest dimension can stay within a level, they do: one slow group holds up every
step. Within that and keepWithin, it looks for the least bytes times tolls.

Why a run cannot be placed, in numbers.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import NamedTuple

from kubetron.parallelism.groups import Limit, blocks
from kubetron.placement.cluster import Cluster, Node
from kubetron.placement.demand import Demand
from kubetron.placement.initial import Draft, fill_in, orders
from kubetron.placement.optimize import PodAssignment, anneal, tidy
from kubetron.placement.packing import Nesting, Packing, hard_limits
from kubetron.placement.slots import Slots, Survey, eligible, spread, survey, total
from kubetron.placement.topology import Tree
from kubetron.recipe.quantities import ONE
from kubetron.recipe.schema.runtime import level_names

__all__ = ["Placement", "Shortage", "eligible", "find_shortage", "place"]

NONE_FIXED: Mapping[int, str] = MappingProxyType({})

MOST_REASONS = 5


@dataclass(frozen=True)
class Placement:
    nodes: list[str]
    """By the pod's index."""


@dataclass(frozen=True)
class Shortage:
    message: str


def place(
    demand: Demand, cluster: Cluster, *, fixed: Mapping[int, str] = NONE_FIXED, avoid: Collection[str] = ()
) -> Placement | Shortage:
    """`fixed` pods stay where they are, and count in `cluster.used` already. No other goes to `avoid`."""
    found = _searches(demand, cluster, fixed, avoid)
    return found if isinstance(found, Shortage) else Placement(min(search.solve() for search in found).nodes)


def find_shortage(
    demand: Demand, cluster: Cluster, *, fixed: Mapping[int, str] = NONE_FIXED, avoid: Collection[str] = ()
) -> Shortage | None:
    """What `place` would say, without its search."""
    if not (fixed or hard_limits(demand)):  # then room is all that counts, and no tree need be built
        room = survey(demand, cluster, [], avoid)
        is_enough = any(total(seats) >= demand.pods for seats in room.pools.values())
        return None if is_enough else too_few_nodes(demand, room, demand.pods)
    found = _searches(demand, cluster, fixed, avoid)
    return found if isinstance(found, Shortage) else None


class Solution(NamedTuple):
    """The lesser is the better."""

    width: int
    """Levels above the node that the heaviest dimension's groups reach."""
    cost: int
    seats_in_pool: int
    nodes: list[str]


@dataclass(frozen=True)
class PoolSolver:
    demand: Demand
    seats: Slots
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
        layout = PodAssignment(tree, graph, nesting, seats, self.fixed_seats)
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


def _searches(
    demand: Demand, cluster: Cluster, fixed: Mapping[int, str], avoid: Collection[str]
) -> list[PoolSolver] | Shortage:
    """One for each kind of GPU on which the run fits."""
    known = {node.name: node for node in cluster.nodes} if fixed else {}
    held = {pod: known.get(name) or Node(name) for pod, name in fixed.items()}
    found, wanted = survey(demand, cluster, list(held.values()), avoid), demand.pods - len(fixed)
    pools = [seats for _, seats in sorted(found.pools.items()) if total(seats) >= wanted] if wanted else [[]]
    if not pools:
        return too_few_nodes(demand, found, wanted)
    limits, searches = hard_limits(demand), []
    has_devices = demand.requests.get(demand.recipe.resources.resource_name or "")
    for seats in sorted(pools, key=total):
        choices = [seats] if has_devices else spread(seats, wanted, Counter(fixed.values()))
        tries = [PoolSolver(demand, choice, held) for choice in choices]
        searches += [search for search in tries if search.can_keep(limits)][:1]
    return searches or broken_limits(tries[-1])


def too_few_nodes(demand: Demand, survey: Survey, wanted: int) -> Shortage:
    kind, seats = max(sorted(survey.pools.items()), key=lambda pool: total(pool[1]), default=("", []))
    resources, room = demand.recipe.resources, total(seats)
    count = demand.requests.get(resources.resource_name or "", 0) // ONE
    devices = counted(count, "free GPU") if resources.on_gpu else f"{count} free {resources.resource_name}"
    if count and room == len(seats):
        have = "none has" if not room else "1 has" if room == 1 else f"{room} have"
        message = f"needs {counted(wanted, 'node')} with {devices}, {have} {'it' if count == 1 else 'them'}"
    else:
        each = f" with {devices} each" if count else ""
        message = f"needs room for {counted(wanted, 'pod')}{each}, there is room for {room}"
    reasons = survey.ruled_out.copy()
    if others := sum(map(len, survey.pools.values())) - len(seats):
        reasons[f"with another kind of GPU than {kind or 'the unlabeled'}"] = others
    listed = sorted(reasons.items(), key=lambda reason: (-reason[1], reason[0]))[:MOST_REASONS]
    ruled_out = ", ".join(f"{number} {reason}" for reason, number in listed)
    return Shortage(f"{message}; ruled out: {ruled_out}" if listed else message)


def broken_limits(search: PoolSolver) -> Shortage:
    """Names one limit that cannot be met, or else all, which cannot be met together."""
    demand, limits = search.demand, hard_limits(search.demand)
    limits = next(([limit] for limit in limits if not search.can_keep([limit])), limits)
    named = " with ".join(_words(demand, limit) for limit in limits)
    if search.fixed:
        wanted = counted(demand.pods - len(search.fixed), "pod")
        return Shortage(f"keepWithin cannot be met: {named} leaves no room for {wanted} beside the others")
    nesting, depth = Nesting.of(demand, limits), min(depth for _, depth in limits)
    size, level = nesting.grains[depth], level_names(demand.levels)[depth]
    if size == demand.pods and len(limits) == 1:
        most = search.tree.largest[depth]
        arithmetic = f"room for {size} pods in one {level}, and the most that one has is {most}"
    else:
        groups, fitting = counted(demand.pods // size, "group"), search.room(nesting) // size
        arithmetic = f"room for {groups} of {size} pods, each in one {level}, and there is room for {fitting}"
    labels = [level.node_label for level in demand.levels[depth - 1 : depth]]
    bare = sum(label not in node.labels for label in labels for node, _ in search.seats)
    hint = f"; {bare} of the free nodes lack the label {labels[0]}" if bare else ""
    return Shortage(f"keepWithin cannot be met: {named} needs {arithmetic}{hint}")


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _words(demand: Demand, limit: Limit) -> str:
    axis, depth = limit
    return f"{{{axis}: {level_names(demand.levels)[depth]}}}"
