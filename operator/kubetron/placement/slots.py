"""How many of a run's pods each node can take, and why the others can take none."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from operator import itemgetter

from kubetron.placement.cluster import HOST_PORT, Amounts, Cluster, Node
from kubetron.placement.demand import Demand
from kubetron.placement.topology import natural_sort_key
from kubetron.planning.hardware import MEMORY_LABEL, PRODUCT_LABEL
from kubetron.recipe.quantities import ONE
from kubetron.recipe.schema.spec import Recipe

MAX_SLOTS = 16  # counted even for a smaller run, to tell an empty node from one that is partly used

type Slots = list[tuple[Node, int]]
"""Nodes, each with the number of pods that it has room for."""


@dataclass(frozen=True)
class FreeSlots:
    """The free slots that a run's pods could take, and how many nodes each reason rules out."""

    pools: dict[str, Slots]
    """By the kind of GPU, which is empty where it is unknown or does not matter."""
    ruled_out: Counter[str]


def eligible(demand: Demand, nodes: Sequence[Node]) -> list[Node]:
    """The nodes that could take a pod if nothing else ran on them."""
    too_small = _too_small(demand, Cluster(nodes, {}))
    return [
        node
        for node in nodes
        if not demand.filter.why_not(node)
        and node.labels.get(MEMORY_LABEL) not in too_small
        and _room(demand, node, {})[0]
    ]


def find_free_slots(
    demand: Demand, cluster: Cluster, fixed: Sequence[Node], avoid: Collection[str]
) -> FreeSlots:
    """Finds the free slots for a run's pods. The answer is cached and shared: do not change it.

    `fixed` has the node of each pod that is placed already.
    """
    if fixed or avoid:
        return _survey(demand, cluster, fixed, avoid)
    resources = demand.recipe.resources
    question = (
        (demand.filter.key, *demand.requests.items()),
        (resources.resource_name, resources.on_gpu, _max_slots(demand), *_too_small(demand, cluster)),
    )
    if question not in cluster.surveys:
        cluster.surveys[question] = _survey(demand, cluster, (), ())
    found: FreeSlots = cluster.surveys[question]
    return found


def gpu_kind(recipe: Recipe, node: Node) -> str:
    """The node's GPU product, or "" where it is unknown or does not matter."""
    return node.labels.get(PRODUCT_LABEL, "") if recipe.resources.on_gpu else ""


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


def _survey(demand: Demand, cluster: Cluster, fixed: Sequence[Node], avoid: Collection[str]) -> FreeSlots:
    found = FreeSlots({}, Counter())
    taken, avoided = {node.name for node in fixed}, set(avoid)
    kinds = {gpu_kind(demand.recipe, node) for node in fixed if node.allocatable}
    too_small = _too_small(demand, cluster)
    for node in cluster.nodes:
        room, reason = 0, demand.filter.why_not(node) or ""
        if not reason:
            room, reason = _room(demand, node, cluster.used.get(node.name, {}))
        if room and node.name in avoided:
            room, reason = 0, "avoided by this run"
        elif room and not kinds and node.labels.get(MEMORY_LABEL) in too_small:
            room, reason = 0, "with too little GPU memory"
        elif room and kinds and gpu_kind(demand.recipe, node) not in kinds:
            room, reason = 0, "with another kind of GPU"
        elif room and demand.is_one_to_a_node and node.name in taken:
            room, reason = 0, "holding another of its pods"
        if room:
            found.pools.setdefault(gpu_kind(demand.recipe, node), []).append((node, room))
        else:
            found.ruled_out[reason] += 1
    return found


def _too_small(demand: Demand, cluster: Cluster) -> list[str]:
    """Values of the memory label, never the largest: the recipe's checks have judged it by that."""
    return [size for size in cluster.gpu_sizes[:-1] if int(size) * 2**20 < demand.gpu_bytes]


def _max_slots(demand: Demand) -> int:
    return 1 if demand.is_one_to_a_node else max(demand.pods, MAX_SLOTS)


def _room(demand: Demand, node: Node, used: Amounts) -> tuple[int, str]:
    """The pods that fit, or none and the reason."""
    room, scarce = _max_slots(demand), ""
    device = demand.recipe.resources.resource_name
    for name, wanted in demand.requests.items():
        has = ONE if name.startswith(HOST_PORT) else node.allocatable.get(name, 0)
        fit = max(0, has - used.get(name, 0)) // wanted
        room = min(room, fit)
        if not fit and (not scarce or name == device):
            scarce = f"short of free {name}" if has >= wanted else f"without enough {name}"
    return room, scarce
