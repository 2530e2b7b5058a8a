"""Gives each pod index a node."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from types import MappingProxyType

from kubetron.placement.cluster import Cluster
from kubetron.placement.demand import Demand
from kubetron.placement.room import eligible, survey, total

__all__ = ["Placement", "Shortage", "eligible", "place"]


@dataclass(frozen=True)
class Placement:
    nodes: list[str]


@dataclass(frozen=True)
class Shortage:
    message: str


def place(
    demand: Demand,
    cluster: Cluster,
    *,
    fixed: Mapping[int, str] = MappingProxyType({}),
    avoid: Collection[str] = (),
) -> Placement | Shortage:
    held = [node for node in cluster.nodes if node.name in fixed.values()]
    pools, wanted = survey(demand, cluster, held, avoid).pools.values(), demand.pods - len(fixed)
    seats = max(pools, key=total, default=[])
    if total(seats) < wanted:
        return Shortage(f"needs {wanted} nodes, {total(seats)} have room")
    free = (node.name for turn in range(wanted) for node, room in seats if room > turn)
    return Placement([fixed.get(pod) or next(free) for pod in range(demand.pods)])
