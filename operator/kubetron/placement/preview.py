"""The placement that a run would get now, with what it amounts to."""

from dataclasses import dataclass

from kubetron.placement.cluster import Cluster, Node
from kubetron.placement.demand import Demand
from kubetron.placement.score import Achieved, assess, crossing_bytes
from kubetron.placement.slots import survey
from kubetron.placement.solver import Shortage, place
from kubetron.recipe.base import Json


@dataclass(frozen=True)
class Preview:
    demand: Demand
    cluster: Cluster
    nodes: list[Node]
    """By the pod's index."""
    free: set[str]
    """The nodes that it could choose from."""
    achieved: Achieved
    crossing: dict[str, dict[str, int]]

    def to_json(self) -> Json:
        return {
            "nodes": [node.name for node in self.nodes],
            "dimensions": {axis: spread.to_json() for axis, spread in self.achieved.dimensions.items()},
            "crossingBytes": self.crossing,
        }


def preview(demand: Demand, cluster: Cluster) -> Preview | Shortage:
    if isinstance(placement := place(demand, cluster), Shortage):
        return placement
    by_name = {node.name: node for node in cluster.nodes}
    nodes = [by_name[name] for name in placement.nodes]
    free = {node.name for seats in survey(demand, cluster, [], []).pools.values() for node, _ in seats}
    achieved = assess(demand.recipe, demand.levels, nodes)
    return Preview(demand, cluster, nodes, free, achieved, crossing_bytes(demand.graph, demand.levels, nodes))
