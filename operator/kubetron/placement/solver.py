"""Gives each pod index a node, or says why it cannot."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from types import MappingProxyType

from kubetron.placement.cluster import Cluster, Node
from kubetron.placement.demand import Demand
from kubetron.placement.limits import hard_limits
from kubetron.placement.room import eligible, spread, survey, total
from kubetron.placement.search import Search
from kubetron.placement.shortage import Shortage, broken_limits, too_few_nodes

__all__ = ["Placement", "Shortage", "eligible", "find_shortage", "place"]

NONE_FIXED: Mapping[int, str] = MappingProxyType({})


@dataclass(frozen=True)
class Placement:
    nodes: list[str]
    """By the pod's index."""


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


def _searches(
    demand: Demand, cluster: Cluster, fixed: Mapping[int, str], avoid: Collection[str]
) -> list[Search] | Shortage:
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
        tries = [Search(demand, choice, held) for choice in choices]
        searches += [search for search in tries if search.can_keep(limits)][:1]
    return searches or broken_limits(tries[-1])
