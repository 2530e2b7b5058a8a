"""The placement that a run would get in a given cluster, for `kubetron plan --cluster`."""

from dataclasses import dataclass

from kubetron.placement.cluster import Cluster, Node
from kubetron.placement.demand import Demand
from kubetron.placement.score import PlacementScore, assess, crossing_bytes
from kubetron.placement.slots import find_free_slots
from kubetron.placement.solver import Shortage, place
from kubetron.recipe.base import Json


@dataclass(frozen=True)
class Preview:
    """A placement, with its score and the traffic that crosses each level."""

    demand: Demand
    cluster: Cluster
    nodes: list[Node]
    """By the pod's index."""
    free: set[str]
    """The nodes that it could choose from."""
    score: PlacementScore
    crossing: dict[str, dict[str, int]]

    def to_json(self) -> Json:
        return {
            "nodes": [node.name for node in self.nodes],
            "dimensions": {axis: spread.to_json() for axis, spread in self.score.dimensions.items()},
            "crossingBytes": self.crossing,
        }


def preview(demand: Demand, cluster: Cluster) -> Preview | Shortage:
    """Places a run in the cluster and scores the result, or says why it would wait."""
    if isinstance(placement := place(demand, cluster), Shortage):
        return placement
    by_name = {node.name: node for node in cluster.nodes}
    nodes = [by_name[name] for name in placement.nodes]
    free = {
        node.name for slots in find_free_slots(demand, cluster, [], []).pools.values() for node, _ in slots
    }
    score = assess(demand.recipe, demand.levels, nodes)
    return Preview(demand, cluster, nodes, free, score, crossing_bytes(demand.graph, demand.levels, nodes))
