"""The solver: it gives each pod index a node, or says in numbers why it cannot.

If all groups of the heaviest dimension can stay within a level, they do: one slow group holds up every
step. Within that and keepWithin, it looks for the least sum of bytes times exit costs.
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
from kubetron.placement.initial import InitialPlacement, place_replacements, pod_orders
from kubetron.placement.optimize import PodAssignment, anneal, defragment
from kubetron.placement.packing import Nesting, Packing, hard_limits
from kubetron.placement.slots import FreeSlots, Slots, find_free_slots, spread, total
from kubetron.placement.topology import Tree
from kubetron.recipe.quantities import ONE
from kubetron.recipe.schema.runtime import level_names

NONE_FIXED: Mapping[int, str] = MappingProxyType({})
MAX_REASONS = 5


@dataclass(frozen=True)
class Placement:
    """The node of each of a run's pods."""

    nodes: list[str]
    """By the pod's index."""


@dataclass(frozen=True)
class Shortage:
    """Why a run cannot be placed."""

    message: str


def place(
    demand: Demand, cluster: Cluster, *, fixed: Mapping[int, str] = NONE_FIXED, avoid: Collection[str] = ()
) -> Placement | Shortage:
    """The best placement over all pools of GPUs, or why there is none.

    `fixed` pods stay where they are, and count in `cluster.used` already. No other goes to `avoid`.
    """
    found = _pool_solvers(demand, cluster, fixed, avoid)
    return found if isinstance(found, Shortage) else Placement(min(solver.solve() for solver in found).nodes)


def find_shortage(
    demand: Demand, cluster: Cluster, *, fixed: Mapping[int, str] = NONE_FIXED, avoid: Collection[str] = ()
) -> Shortage | None:
    """The shortage that `place` would find, without its search."""

    def search() -> Shortage | None:
        found = _pool_solvers(demand, cluster, fixed, avoid)
        return found if isinstance(found, Shortage) else None

    if fixed:
        return search()
    room, limits = find_free_slots(demand, cluster, [], avoid), hard_limits(demand)
    question = repr((demand.pods, limits and demand.levels, limits, [demand.groups(at) for at, _ in limits]))
    if question not in room.answers:
        # With no limits, room is all that counts, and no tree need be built.
        is_enough = not limits and any(slots >= demand.pods for slots in room.totals.values())
        room.answers[question] = None if is_enough else search()
    shortage: Shortage | None = room.answers[question]
    return shortage


class Solution(NamedTuple):
    """One pool's best placement. The lesser is the better."""

    width: int
    """Levels above the node that the heaviest dimension's groups reach."""
    cost: int
    slots_in_pool: int
    nodes: list[str]


@dataclass(frozen=True)
class PoolSolver:
    """The search within one pool of nodes."""

    demand: Demand
    slots: Slots
    """Enough for the pods that are not fixed."""
    fixed: Mapping[int, Node]

    @cached_property
    def tree(self) -> Tree:
        nodes = {node.name: node for node in (*self.fixed.values(), *(node for node, _ in self.slots))}
        rooms = Counter({node.name: room for node, room in self.slots})
        rooms.update(node.name for node in self.fixed.values())
        return Tree(self.demand.levels, ((nodes[name], room) for name, room in rooms.items()))

    @cached_property
    def fixed_slots(self) -> dict[int, int]:
        slots = {node.name: iter(node.slots) for node in self.tree.domains[-1]} if self.fixed else {}
        return {pod: next(slots[node.name]) for pod, node in sorted(self.fixed.items())}

    def can_keep(self, limits: list[Limit]) -> bool:
        """Whether the pods fit under those limits."""
        if not limits:
            return True
        nesting = Nesting.of(self.demand, limits)
        if self.fixed:
            return place_replacements(self.tree, self.demand.graph, nesting, self.fixed_slots) is not None
        return self.room(nesting) >= self.demand.pods

    def room(self, nesting: Nesting) -> int:
        """How many pods fit in whole blocks, with none fixed."""
        return Packing(self.tree, nesting.block_sizes).room(self.tree.root)

    def solve(self, *, is_quick: bool = False) -> Solution:
        """The best placement found; `is_quick` skips the annealing. The hard limits must be known to fit."""
        demand, tree, graph = self.demand, self.tree, self.demand.graph
        depth, limits = next(
            (depth, limits) for depth, limits in self._limits_to_try() if self.can_keep(limits)
        )
        nesting = Nesting.of(demand, limits)
        groups = [blocks(demand.pods, demand.groups(axis)) for axis in graph.axes]
        slots = place_replacements(tree, graph, nesting, self.fixed_slots) if self.fixed else None
        sizes = [len(found[0]) for found in groups]
        slots = slots or InitialPlacement(tree, graph, nesting, sizes).slots(pod_orders(demand))
        assignment = PodAssignment(tree, graph, nesting, slots, self.fixed_slots)
        if not is_quick:
            units = [found for found in (*nesting.blocks, *groups) if len(found[0]) > 1]
            anneal(assignment, [found for at, found in enumerate(units) if found not in units[:at]])
            defragment(assignment)
        nodes = [tree.node_at[slot].name for slot in assignment.slots]
        return Solution(tree.depth - depth, assignment.cost, len(tree.codes), nodes)

    def _limits_to_try(self) -> Iterator[tuple[int, list[Limit]]]:
        """The hard limits, with the heaviest dimension kept within ever wider levels."""
        hard, tree = hard_limits(self.demand), self.tree
        for axis in self.demand.graph.axes[:1]:
            groups = self.demand.groups(axis)
            for depth in range(tree.depth, 0, -1):
                homes = {pod: tree.domain_of(slot, depth) for pod, slot in self.fixed_slots.items()}
                is_split = any(len({homes[pod] for pod in group if pod in homes}) > 1 for group in groups)
                if not is_split and len(groups[0]) <= tree.largest[depth]:
                    yield depth, [*hard, (axis, depth)]
        yield 0, hard


def pluralize(number: int, noun: str) -> str:
    """The number with its noun, such as "1 node" or "2 nodes"."""
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def _pool_solvers(
    demand: Demand, cluster: Cluster, fixed: Mapping[int, str], avoid: Collection[str]
) -> list[PoolSolver] | Shortage:
    """One for each kind of GPU on which the run fits."""
    held = {pod: cluster.by_name.get(name) or Node(name) for pod, name in fixed.items()}
    found, wanted = find_free_slots(demand, cluster, list(held.values()), avoid), demand.pods - len(fixed)
    if wanted > max(found.totals.values(), default=0):
        return _too_few_nodes(demand, found, wanted)
    pools = [slots for _, slots in sorted(found.pools.items()) if total(slots) >= wanted] if wanted else [[]]
    limits, solvers = hard_limits(demand), []
    has_devices = demand.requests.get(demand.recipe.resources.resource_name or "")
    for slots in sorted(pools, key=total):
        choices = [slots] if has_devices else spread(slots, wanted, Counter(fixed.values()))
        tries = [PoolSolver(demand, choice, held) for choice in choices]
        solvers += [solver for solver in tries if solver.can_keep(limits)][:1]
    return solvers or _broken_limits(tries[-1])


def _too_few_nodes(demand: Demand, survey: FreeSlots, wanted: int) -> Shortage:
    kind, room = max(sorted(survey.totals.items()), key=lambda pool: pool[1], default=("", 0))
    resources, reasons, nodes = demand.recipe.resources, Counter[str](), 0
    for found, number in survey.counts.items():
        if found.pods and found.kind == kind:
            nodes += number
        else:
            reasons[found.reason or f"with another kind of GPU than {kind or 'the unlabeled'}"] += number
    count = demand.requests.get(resources.resource_name or "", 0) // ONE
    devices = pluralize(count, "free GPU") if resources.on_gpu else f"{count} free {resources.resource_name}"
    if count and room == nodes:
        have = "none has" if not room else "1 has" if room == 1 else f"{room} have"
        message = f"needs {pluralize(wanted, 'node')} with {devices}, {have} {'it' if count == 1 else 'them'}"
    else:
        each = f" with {devices} each" if count else ""
        message = f"needs room for {pluralize(wanted, 'pod')}{each}, there is room for {room}"
    listed = sorted(reasons.items(), key=lambda reason: (-reason[1], reason[0]))[:MAX_REASONS]
    ruled_out = ", ".join(f"{pluralize(number, 'node')} {reason}" for reason, number in listed)
    return Shortage(f"{message}; ruled out: {ruled_out}" if listed else message)


def _broken_limits(solver: PoolSolver) -> Shortage:
    """Names one limit that cannot be met, or else all, which cannot be met together."""
    demand, limits = solver.demand, hard_limits(solver.demand)
    limits = next(([limit] for limit in limits if not solver.can_keep([limit])), limits)
    named = " with ".join(_limit_text(demand, limit) for limit in limits)
    if solver.fixed:
        wanted = pluralize(demand.pods - len(solver.fixed), "pod")
        return Shortage(f"keepWithin cannot be met: {named} leaves no room for {wanted} beside the others")
    nesting, depth = Nesting.of(demand, limits), min(depth for _, depth in limits)
    size, level = nesting.block_sizes[depth], level_names(demand.levels)[depth]
    if size == demand.pods and len(limits) == 1:
        most = solver.tree.largest[depth]
        arithmetic = f"room for {size} pods in one {level}, and the most that one has is {most}"
    else:
        groups, fitting = pluralize(demand.pods // size, "group"), solver.room(nesting) // size
        arithmetic = f"room for {groups} of {size} pods, each in one {level}, and there is room for {fitting}"
    labels = [level.node_label for level in demand.levels[depth - 1 : depth]]
    bare = sum(label not in node.labels for label in labels for node, _ in solver.slots)
    hint = f"; {bare} of the free nodes lack the label {labels[0]}" if bare else ""
    return Shortage(f"keepWithin cannot be met: {named} needs {arithmetic}{hint}")


def _limit_text(demand: Demand, limit: Limit) -> str:
    axis, depth = limit
    return f"{{{axis}: {level_names(demand.levels)[depth]}}}"
