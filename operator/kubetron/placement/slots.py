"""How many of a run's pods each node can take, and why the others can take none."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from itertools import count, product
from operator import itemgetter
from typing import Any, NamedTuple

from kubetron.placement.cluster import ONE_A_NODE, Amounts, Cluster, Node
from kubetron.placement.demand import Demand
from kubetron.placement.topology import natural_sort_key
from kubetron.planning.gpu_labels import SLICE_PRODUCT
from kubetron.planning.hardware import GPUS, MODELS
from kubetron.recipe.quantities import ONE
from kubetron.recipe.schema.spec import Recipe

MAX_SLOTS = 16  # counted even for a smaller run, to tell an empty node from one that is partly used

type Slots = list[tuple[Node, int]]
"""Nodes, each with the number of pods that it has room for."""


class NodeRoom(NamedTuple):
    """How many of a run's pods a node has room for, or why it has none."""

    pods: int
    kind: str = ""
    """Of its GPUs. It is empty where it is unknown or does not matter."""
    reason: str = ""


_node_room = cache(NodeRoom)  # thousands of nodes have the same few


@dataclass(frozen=True)
class FreeSlots:
    """The free slots that a run's pods could take. A *pool* is the nodes with one kind of GPU."""

    nodes: Mapping[str, Node]
    rooms: Mapping[str, NodeRoom]
    """By the name of the node."""
    counts: Counter[NodeRoom]
    """The same, counted, so that a shortage is found with no look at any node."""
    answers: dict[Hashable, Any] = field(default_factory=dict, init=False, compare=False, repr=False)
    """Kept by `solver.find_shortage`, since a long queue asks the same again and again."""

    def changed(self, nodes: Mapping[str, Node], changes: Mapping[str, NodeRoom | None]) -> "FreeSlots":
        """A copy with those rooms. None is for a node that has gone."""
        changes = {name: room for name, room in changes.items() if room != self.rooms.get(name)}
        if not changes and nodes is self.nodes:
            return self
        rooms, counts = dict(self.rooms), self.counts.copy()
        counts.subtract(Counter(rooms.pop(name) for name in changes if name in rooms))
        added = {name: room for name, room in changes.items() if room is not None}
        return FreeSlots(nodes, rooms | added, counts + Counter(added.values()))

    @cached_property
    def totals(self) -> Counter[str]:
        """The slots of each pool."""
        totals: Counter[str] = Counter()
        for room, nodes in self.counts.items():
            totals[room.kind] += room.pods * nodes
        return +totals

    @cached_property
    def names(self) -> dict[str, frozenset[str]]:
        """The nodes of each pool."""
        return {
            kind: _shared(
                frozenset(name for name, room in self.rooms.items() if room.pods and room.kind == kind)
            )
            for kind in self.totals
        }

    @cached_property
    def pools(self) -> dict[str, Slots]:
        return {
            kind: [(self.nodes[name], self.rooms[name].pods) for name in sorted(names)]
            for kind, names in self.names.items()
        }


def eligible(demand: Demand, nodes: Sequence[Node]) -> list[Node]:
    """The nodes that could take a pod if nothing else ran on them."""
    too_small = _too_small(demand, Cluster(nodes, {}))
    return [
        node
        for node in nodes
        if not demand.filter.why_not(node) and node.gpu_mib not in too_small and _room(demand, node, {})[0]
    ]


def find_free_slots(
    demand: Demand, cluster: Cluster, fixed: Sequence[Node], avoid: Collection[str]
) -> FreeSlots:
    """Finds the free slots for a run's pods. The answer is cached and shared: do not change it.

    `fixed` has the node of each pod that is placed already.
    """
    kinds = frozenset(gpu_kind(demand.recipe, node) for node in fixed if node.allocatable)
    found = _survey(demand, cluster, kinds)
    taken = {node.name for node in fixed} if demand.is_one_to_a_node else set()
    if not (taken or avoid):
        return found
    reasons = ((taken, "holding another of its pods"), (avoid, "avoided by this run"))
    barred: dict[str, NodeRoom] = {}
    for (names, reason), pool in product(reasons, found.names.values()):
        barred |= dict.fromkeys(pool.intersection(names), _node_room(0, "", reason))
    return found.changed(found.nodes, barred)


def gpu_kind(recipe: Recipe, node: Node) -> str:
    """The node's kind of GPU, or "" where it is unknown or does not matter."""
    return node.gpu_kind if recipe.resources.on_gpu else ""


def total(slots: Iterable[tuple[Node, int]]) -> int:
    """The number of slots."""
    return sum(map(itemgetter(1), slots))


def spread(slots: Slots, pods: int, holding: Mapping[str, int]) -> list[Slots]:
    """Choices of slots for pods that request no device: no node takes another pod while one has fewer.

    A second choice, for keepWithin's sake, leaves open which nodes take the last round.
    """
    slots = sorted(slots, key=lambda slot: natural_sort_key(slot[0].name))

    def up_to(most: int) -> Slots:
        return [(node, max(0, min(room, most - holding.get(node.name, 0)))) for node, room in slots]

    rounds = next(rounds for rounds in count(1) if total(up_to(rounds)) >= pods)
    if rounds == 1:
        return [up_to(1)]
    even, extra = [], pods - total(up_to(rounds - 1))
    for (node, least), (_, most) in zip(up_to(rounds - 1), up_to(rounds), strict=True):
        even.append((node, most if extra else least))
        extra -= even[-1][1] - least
    return [even, up_to(rounds)]


def _survey(demand: Demand, cluster: Cluster, kinds: frozenset[str]) -> FreeSlots:
    """Runs that ask the same of a node share one survey. If there are `kinds`, the GPUs must be of one."""
    resources, too_small = demand.recipe.resources, [] if kinds else _too_small(demand, cluster)
    question = (
        (demand.filter.key, *demand.requests.items()),
        (resources.resource_name, resources.device, _max_slots(demand), kinds, *too_small),
    )

    def room_on(node: Node) -> NodeRoom:
        if reason := demand.filter.why_not(node):
            return _node_room(0, "", reason)
        room, reason = _room(demand, node, cluster.used.get(node.name, {}))
        kind = gpu_kind(demand.recipe, node)
        if room and node.gpu_mib in too_small:
            reason = "with too little GPU memory"
        elif room and ((kinds and kind not in kinds) or _driver_names_another(resources.device, node)):
            reason = "with another kind of GPU"
        return _node_room(0, "", reason) if reason else _node_room(room, kind)

    nodes = cluster.by_name
    found: FreeSlots
    found, stale = cluster.surveys.get(question) or (FreeSlots(nodes, {}, Counter()), nodes)
    if stale:
        found = found.changed(
            nodes, {name: room_on(nodes[name]) if name in nodes else None for name in stale}
        )
        cluster.surveys[question] = found, frozenset()
    return found


def _driver_names_another(device: str, node: Node) -> bool:
    """Whether the node's DRA driver tells of another GPU than the recipe names, which no affinity can see."""
    product = node.labels.get(SLICE_PRODUCT)
    return product is not None and device in GPUS and MODELS.get(product) != device


@lru_cache(16)
def _shared(names: frozenset[str]) -> frozenset[str]:
    """An equal set, which is the same object for the surveys of most runs."""
    return names


def _too_small(demand: Demand, cluster: Cluster) -> list[int]:
    """Sizes of GPU memory, never the largest: the recipe's checks have judged it by that."""
    return [size for size in cluster.gpu_sizes[:-1] if size * 2**20 < demand.gpu_bytes]


def _max_slots(demand: Demand) -> int:
    """A power of two, so that runs of many sizes share few surveys."""
    return 1 if demand.is_one_to_a_node else max(1 << (demand.pods - 1).bit_length(), MAX_SLOTS)


def _room(demand: Demand, node: Node, used: Amounts) -> tuple[int, str]:
    """The pods that fit, or none and the reason."""
    room, scarce = _max_slots(demand), ""
    device = demand.recipe.resources.resource_name
    for name, wanted in demand.requests.items():
        has = ONE if name.startswith(ONE_A_NODE) else node.allocatable.get(name, 0)
        fit = max(0, has - used.get(name, 0)) // wanted
        room = min(room, fit)
        if not fit and (not scarce or name == device):
            scarce = f"with too little free {name}" if has >= wanted else f"without enough {name}"
        if name == device and not has and SLICE_PRODUCT in node.labels:
            scarce = (
                f"whose GPUs are in ResourceSlices, but in no DeviceClass with extendedResourceName {name}"
            )
    return room, scarce
