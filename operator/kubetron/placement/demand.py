"""What a run asks of the cluster: its pods, and the traffic between them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from typing import Self

from kubetron.parallelism.groups import AXES, Axis, Blocks, pod_groups
from kubetron.parallelism.traffic import DeviceParameters, Flow, flows, layer_counts
from kubetron.placement.cluster import Amounts, pod_requests
from kubetron.placement.node_filter import NodeFilter
from kubetron.planning.memory.estimate import peak_bytes
from kubetron.planning.parameters import expert_parameters, rank_trained_parameters
from kubetron.recipe.base import Json
from kubetron.recipe.pod_template import REQUIRED, items_at
from kubetron.recipe.schema.runtime import HOSTNAME_LABEL, Level
from kubetron.recipe.schema.spec import Recipe

HOST_RESOURCES = frozenset({"cpu", "memory"})
"""Every pod requests some of these, so they tell nothing of which runs compete for devices."""

type Link = tuple[int, int, int]
"""Two pods, and the bytes that pass between them in a step. Whole numbers, so that equal costs are equal."""


@dataclass(frozen=True)
class TrafficGraph:
    """The bytes that pass between each pair of a run's pods in a step, by parallel dimension."""

    pods: int
    stages: int
    by_axis: dict[Axis, list[Link]]

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        sums: dict[Axis, defaultdict[tuple[int, int], float]] = {axis: defaultdict(float) for axis in AXES}
        for flow in flows(recipe, _trained_weights(recipe)):
            for pair, sent in _between_pods(flow, recipe.resources.devices_per_node):
                sums[flow.axis][pair] += sent
        links = {axis: [(*pair, round(sent)) for pair, sent in sums[axis].items()] for axis in AXES}
        return cls(recipe.resources.nodes, recipe.parallelism.pipeline, links)

    @cached_property
    def totals(self) -> dict[Axis, int]:
        """The bytes that pass between pods, for each dimension whose groups span them."""
        return {axis: sum(sent for *_, sent in links) for axis, links in self.by_axis.items() if links}

    @cached_property
    def axes(self) -> list[Axis]:
        """The dimensions whose groups span pods, the heaviest first."""
        return sorted(self.totals, key=lambda axis: -self.totals[axis])

    @cached_property
    def links(self) -> list[Link]:
        return _merged(link for links in self.by_axis.values() for link in links)

    @cached_property
    def peers(self) -> list[list[tuple[int, int]]]:
        """For each pod, the others that it talks to, with the bytes."""
        peers: list[list[tuple[int, int]]] = [[] for _ in range(self.pods)]
        for one, other, sent in self.links:
            peers[one].append((other, sent))
            peers[other].append((one, sent))
        return peers


@dataclass(frozen=True)
class Demand:
    """A run's pods, as the solver sees them: what each requests, and which nodes it may take."""

    recipe: Recipe
    levels: Sequence[Level]
    requests: Amounts
    """Of each pod."""
    filter: NodeFilter
    is_one_to_a_node: bool
    pod_spec: Json = field(default_factory=dict, compare=False, repr=False)
    _groups: dict[str, Blocks] = field(default_factory=dict, init=False, compare=False, repr=False)

    @classmethod
    def of(cls, recipe: Recipe, pod_spec: Json, levels: Sequence[Level]) -> Self:
        """Raises ValueError for a pod that the API server would refuse too."""
        apart = items_at(pod_spec, "affinity", "podAntiAffinity", REQUIRED)
        is_one_to_a_node = any(term.get("topologyKey") == HOSTNAME_LABEL for term in apart)
        try:
            return cls(
                recipe, levels, pod_requests(pod_spec), NodeFilter(pod_spec), is_one_to_a_node, pod_spec
            )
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
    def graph(self) -> TrafficGraph:
        """The traffic. It is worked out only once there is room, so that a shortage is cheap to find."""
        return TrafficGraph.of(self.recipe)


def _merged(links: Iterable[Link]) -> list[Link]:
    sums: defaultdict[tuple[int, int], int] = defaultdict(int)
    for one, other, sent in links:
        sums[one, other] += sent
    return [(*pair, sent) for pair, sent in sums.items()]


def _between_pods(flow: Flow, devices: int) -> Iterator[tuple[tuple[int, int], float]]:
    if flow.ranks[0] // devices == flow.ranks[-1] // devices:
        return
    pods = [rank // devices for rank in flow.ranks]
    if flow.pattern == "ring":  # NCCL joins the nodes of a ring in the order of their ranks
        for one, other in zip(pods, pods[1:] + pods[:1], strict=True):
            if one != other:
                yield (one, other) if one < other else (other, one), flow.bytes_each
    else:
        both_ways = 2 * flow.bytes_each / (len(pods) - 1)
        for (one, senders), (other, receivers) in combinations(Counter(pods).items(), 2):
            yield (one, other), both_ways * senders * receivers


def _trained_weights(recipe: Recipe) -> list[DeviceParameters]:
    model, sizes = recipe.model, recipe.parallelism
    # Experts take no adapters.
    per_expert = 0 if recipe.peft.is_on else expert_parameters(model) // sizes.expert_tensor
    routed = [layers * per_expert * model.moe.experts // sizes.expert for layers in layer_counts(recipe)[1]]
    return [
        DeviceParameters(rank_trained_parameters(recipe, rank) - count, count)
        for rank, count in enumerate(routed)
    ]
