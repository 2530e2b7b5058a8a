"""One cycle of gang scheduling: who keeps their nodes, who gets some, and why the rest wait.

One round of the queue: who keeps their nodes, who gets some, and why the rest wait. Pure.

New nodes for the pods of a gang that have lost theirs. Pure.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from kubetron.controller.queue.capacity import Capacity, HeldBack
from kubetron.controller.queue.types import QueueEntry, Reservation, ScheduleResult, Seats
from kubetron.objects.pod import PodUsage
from kubetron.objects.status import Reason, StatusReason
from kubetron.placement.cluster import Cluster, Node
from kubetron.placement.slots import survey
from kubetron.placement.solver import Shortage, find_shortage, place

GROWING_POOLS = "if the pool grows on demand, set scheduling.placer to scheduler"


@dataclass(frozen=True)
class Snapshot:
    """Its maps are keyed by the recipe's UID."""

    nodes: Sequence[Node]
    tenants: Sequence[PodUsage]
    tickets: Mapping[str, QueueEntry]
    assignments: Mapping[str, Reservation]
    seats: Mapping[str, Seats]


class SchedulingCycle:
    def __init__(self, snapshot: Snapshot) -> None:
        self.assignments = dict(snapshot.assignments)
        self.verdicts: dict[str, ScheduleResult] = {}
        self._snapshot = snapshot
        runs = {*snapshot.tickets, *self.assignments}
        self._capacity = Capacity(snapshot.nodes, snapshot.tenants, runs, self.assignments)
        self._held_back = HeldBack()
        self._ahead = 0

    def play(self) -> "SchedulingCycle":
        """Broken gangs come first, since the rest of their devices stand idle; then edited runs."""
        tickets = sorted(self._snapshot.tickets.values(), key=lambda ticket: ticket.turn)
        for step in (self._keep, self._trade_in, self._take_turn):
            for ticket in tickets:
                if ticket.owner.uid not in self.verdicts:
                    self._isolated(step, ticket)
        return self

    def _isolated(self, step: Callable[[QueueEntry], None], ticket: QueueEntry) -> None:
        try:
            step(ticket)
        except Exception as error:  # one recipe must not stop the queue for all
            why = StatusReason(
                Reason.CANNOT_FIT, f"placing it failed with {error!r}; set scheduling.placer to scheduler"
            )
            self.verdicts[ticket.owner.uid] = ScheduleResult(ticket, obstacle=why)

    def _keep(self, ticket: QueueEntry) -> None:
        uid, held = ticket.owner.uid, self.assignments.get(ticket.owner.uid)
        promised = held.nodes if held and held.launch_hash == ticket.launch_hash else ()
        if not (promised or ticket.has_workload):
            return
        found = repair(ticket, promised, self._snapshot.seats.get(uid, {}), self._capacity)
        if not isinstance(found, Shortage):
            self._grant(ticket, found)
        elif ticket.has_workload:
            self._wait(ticket, found, promised)
        else:
            self._revoke(uid)

    def _trade_in(self, ticket: QueueEntry) -> None:
        """An edit does not cost a run its place, unless it now asks for more."""
        if held := self.assignments.get(ticket.owner.uid):
            self._revoke(ticket.owner.uid)
            if held.covers(ticket.demand):
                self._admit(ticket, self._capacity.as_it_is())

    def _take_turn(self, ticket: QueueEntry) -> None:
        cluster = self._capacity.as_it_is()
        if shortage := find_shortage(ticket.demand, cluster):
            self._wait(ticket, shortage)
        elif not self._admit(ticket, self._held_back.on_top_of(cluster)):
            message = f"it fits, but {self._ahead} run(s) ahead of it in the queue wait for the same nodes"
            self.verdicts[ticket.owner.uid] = ScheduleResult(
                ticket, obstacle=StatusReason(Reason.WAITING_IN_LINE, message)
            )
            self._hold_back(ticket)

    def _admit(self, ticket: QueueEntry, cluster: Cluster) -> bool:
        for avoid in dict.fromkeys([ticket.shunned, frozenset[str]()]):
            found = place(ticket.demand, cluster, avoid=avoid)
            if not isinstance(found, Shortage):
                self._grant(ticket, tuple(found.nodes))
                return True
        return False

    def _wait(self, ticket: QueueEntry, shortage: Shortage, nodes: tuple[str, ...] = ()) -> None:
        if lasting := find_shortage(ticket.demand, self._capacity.once_runs_end()):
            message = f"even with no other run here it {lasting.message}; {GROWING_POOLS}"
            why = StatusReason(Reason.CANNOT_FIT, message)
        else:
            why = StatusReason(Reason.WAITING_FOR_NODES, shortage.message)
            self._hold_back(ticket)
        self.verdicts[ticket.owner.uid] = ScheduleResult(ticket, nodes, why)

    def _hold_back(self, ticket: QueueEntry) -> None:
        """Or a stream of small runs would keep a large one waiting for ever."""
        self._held_back.add(ticket.demand, self._capacity.once_runs_end())
        self._ahead += 1

    def _grant(self, ticket: QueueEntry, nodes: tuple[str, ...]) -> None:
        uid = ticket.owner.uid
        assignment = Reservation(ticket.owner, ticket.launch_hash, nodes, ticket.demand.requests)
        if assignment != self.assignments.get(uid):
            self.assignments[uid] = assignment
            self._capacity.assign(uid, assignment)
        self.verdicts[uid] = ScheduleResult(ticket, nodes)

    def _revoke(self, uid: str) -> None:
        del self.assignments[uid]
        self._capacity.assign(uid, None)


def repair(
    ticket: QueueEntry, promised: Sequence[str], seats: Seats, capacity: Capacity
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
    ticket: QueueEntry, promised: Sequence[str], seats: Seats, capacity: Capacity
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
