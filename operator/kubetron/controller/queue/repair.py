"""The nodes of a gang some of whose pods are not on the nodes that were reserved for them. Pure."""

from collections.abc import Collection, Iterator, Sequence

from kubetron.controller.queue.capacity import Capacity
from kubetron.controller.queue.types import BoundNodes, QueueEntry
from kubetron.placement.cluster import Cluster
from kubetron.placement.slots import find_free_slots
from kubetron.placement.solver import Shortage, place


def place_replacement_pods(
    entry: QueueEntry,
    reserved: Sequence[str],
    bound_nodes: BoundNodes,
    capacity: Capacity,
    gone: Collection[str],
) -> tuple[str, ...] | Shortage:
    """The nodes of a whole gang, with new ones for the pods that have lost theirs.

    It moves as few pods as it can. `reserved` is empty if the record of the reservation was lost.
    The room of the `gone` runs counts as free.
    """
    uid, demand = entry.owner.uid, entry.demand
    usable = dict(usable_nodes(entry, reserved, bound_nodes, capacity, gone))
    preferred = {
        index: node
        for index, node in usable.items()
        if node not in (entry.suspects if bound_nodes.get(index) == node else entry.avoided)
    }
    # Each is the pods that stay, and the nodes that those which move must avoid.
    attempts = [(preferred, entry.avoided), (usable, entry.avoided), (usable, frozenset())]
    # Under keepWithin a domain with no spare can take no replacement, though the whole run may fit elsewhere.
    attempts += [({}, entry.avoided), ({}, frozenset())]
    shortages = []
    for number, (fixed, avoid) in enumerate(attempts):
        if len(fixed) == demand.pods:
            return tuple(fixed[index] for index in range(demand.pods))
        if (fixed, avoid) not in attempts[:number]:
            cluster = capacity.as_if_on(uid, fixed.values(), demand.requests, gone)
            found = place(demand, cluster, fixed=fixed, avoid=avoid)
            if not isinstance(found, Shortage):
                return tuple(found.nodes)
            shortages.append(found)
    return shortages[-1]


def usable_nodes(
    entry: QueueEntry,
    reserved: Sequence[str],
    bound_nodes: BoundNodes,
    capacity: Capacity,
    gone: Collection[str],
) -> Iterator[tuple[int, str]]:
    """The index and node of each pod that is on its node, or still could be."""
    wanted = dict(enumerate(reserved)) or bound_nodes
    bound = {index: node for index, node in wanted.items() if bound_nodes.get(index) == node}
    yield from bound.items()
    vacant = {index: node for index, node in wanted.items() if index not in bound}
    if not vacant:
        return
    uid, demand, names = entry.owner.uid, entry.demand, set(vacant.values())
    cluster = capacity.as_if_on(uid, bound.values(), demand.requests, gone)
    nodes = [cluster.by_name[name] for name in names if name in cluster.by_name]
    found = find_free_slots(demand, Cluster(nodes, cluster.used), [], ())
    room = {name: each.pods for name, each in found.rooms.items()}
    for index, node in vacant.items():
        if room.get(node, 0) > 0:
            room[node] -= 1
            yield index, node
