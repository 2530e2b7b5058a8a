"""Why a run cannot be placed, in numbers."""

from dataclasses import dataclass

from kubetron.parallelism.groups import Limit
from kubetron.placement.demand import Demand
from kubetron.placement.limits import Nesting, hard_limits
from kubetron.placement.room import Survey, total
from kubetron.placement.search import Search
from kubetron.recipe.quantities import ONE
from kubetron.recipe.schema.runtime import level_names

MOST_REASONS = 5


@dataclass(frozen=True)
class Shortage:
    message: str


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


def broken_limits(search: Search) -> Shortage:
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
