"""What a run asks of the cluster."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from kubetron.parallelism.groups import Blocks, pod_groups
from kubetron.placement.graph import Graph
from kubetron.placement.matching import NodeFilter
from kubetron.placement.resources import Amounts, pod_requests
from kubetron.planning.memory.estimate import peak_bytes
from kubetron.recipe.base import Json
from kubetron.recipe.pod_template import REQUIRED, items_at
from kubetron.recipe.schema.runtime import HOSTNAME_LABEL, Level
from kubetron.recipe.schema.spec import Recipe


@dataclass(frozen=True)
class Demand:
    recipe: Recipe
    levels: Sequence[Level]
    requests: Amounts
    """Of each pod."""
    filter: NodeFilter
    is_one_to_a_node: bool
    _groups: dict[str, Blocks] = field(default_factory=dict, init=False, compare=False, repr=False)

    @classmethod
    def of(cls, recipe: Recipe, pod_spec: Json, levels: Sequence[Level]) -> Self:
        """Raises ValueError for a pod that the API server would refuse too."""
        apart = items_at(pod_spec, "affinity", "podAntiAffinity", REQUIRED)
        is_one_to_a_node = any(term.get("topologyKey") == HOSTNAME_LABEL for term in apart)
        try:
            return cls(recipe, levels, pod_requests(pod_spec), NodeFilter(pod_spec), is_one_to_a_node)
        except (AttributeError, TypeError):
            raise ValueError(
                "its resources, nodeSelector or affinity has a field of the wrong type"
            ) from None

    @property
    def pods(self) -> int:
        return self.recipe.resources.nodes

    def groups(self, axis: str) -> Blocks:
        """The pods of each group that has several. `axis` is any field of keepWithin."""
        if axis not in self._groups:
            self._groups[axis] = pod_groups(self.recipe, axis)
        return self._groups[axis]

    @cached_property
    def gpu_bytes(self) -> float:
        """The least memory that its GPUs may have."""
        is_strict = self.recipe.resources.on_gpu and self.recipe.checks.memory == "refuse"
        return peak_bytes(self.recipe) if is_strict else 0

    @cached_property
    def graph(self) -> Graph:
        """Made only once there is room, so that a shortage is cheap to find."""
        return Graph.of(self.recipe)
