"""The same groups, as the annotations of Kueue's topology-aware scheduling."""

from collections.abc import Sequence

from kubetron.placement.cluster import Node
from kubetron.recipe.spec import Recipe
from kubetron.recipe.topology import Level


def annotations(recipe: Recipe, levels: Sequence[Level], nodes: Sequence[Node]) -> dict[str, str]:
    return {"kueue.x-k8s.io/podset-preferred-topology": levels[-1].node_label} if levels else {}
