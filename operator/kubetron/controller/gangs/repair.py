"""New nodes for the pods of a gang that have lost theirs. Pure."""

from collections.abc import Iterator, Sequence

from kubetron.controller.gangs.capacity import Capacity
from kubetron.controller.gangs.tickets import Seats, Ticket
from kubetron.placement.cluster import Cluster
from kubetron.placement.slots import survey
from kubetron.placement.solver import Shortage, place


def repair(
    ticket: Ticket, promised: Sequence[str], seats: Seats, capacity: Capacity
) -> tuple[str, ...] | Shortage:
    """Moves as few pods as it can. `promised` is empty if the record of the assignment was lost."""
    uid, demand = ticket.owner.uid, ticket.demand
    sound = dict(_sound(ticket, promised, seats, capacity))
    liked = {
        index: node
        for index, node in sound.items()
        if node not in (ticket.suspects if seats.get(index) == node else ticket.shunned)
    }
    # Each is the pods that stay, and the nodes that those which move must avoid.
    attempts = [(liked, ticket.shunned), (sound, ticket.shunned), (sound, frozenset())]
    # Under keepWithin a domain with no spare can take no replacement, though the whole run may fit elsewhere.
    attempts += [({}, ticket.shunned), ({}, frozenset())]
    shortages = []
    for number, (fixed, avoid) in enumerate(attempts):
        if len(fixed) == demand.pods:
            return tuple(fixed[index] for index in range(demand.pods))
        if (fixed, avoid) not in attempts[:number]:
            cluster = capacity.as_if_on(uid, fixed.values(), demand.requests)
            found = place(demand, cluster, fixed=fixed, avoid=avoid)
            if not isinstance(found, Shortage):
                return tuple(found.nodes)
            shortages.append(found)
    return shortages[-1]


def _sound(
    ticket: Ticket, promised: Sequence[str], seats: Seats, capacity: Capacity
) -> Iterator[tuple[int, str]]:
    """The pods that are on their nodes, and those that still could be."""
    wanted = dict(enumerate(promised)) or seats
    seated = {index: node for index, node in wanted.items() if seats.get(index) == node}
    yield from seated.items()
    vacant = {index: node for index, node in wanted.items() if index not in seated}
    if not vacant:
        return
    uid, demand, names = ticket.owner.uid, ticket.demand, set(vacant.values())
    used = capacity.as_if_on(uid, seated.values(), demand.requests).used
    found = survey(demand, Cluster([node for node in capacity.nodes if node.name in names], used), [], ())
    room = {node.name: count for pool in found.pools.values() for node, count in pool}
    for index, node in vacant.items():
        if room.get(node, 0) > 0:
            room[node] -= 1
            yield index, node
