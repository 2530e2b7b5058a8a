"""One cycle of gang scheduling: which runs keep their nodes, which get some, and why the rest wait. Pure."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from kubetron.controller.queue.capacity import Capacity, CapacityForWaitingRuns
from kubetron.controller.queue.quotas import QuotaLedger
from kubetron.controller.queue.types import BoundNodes, QueueEntry, Reservation, ScheduleResult
from kubetron.objects.pod import PodUsage
from kubetron.objects.status import Reason, StatusReason
from kubetron.placement.cluster import Cluster, Node
from kubetron.placement.slots import find_free_slots
from kubetron.placement.solver import Shortage, find_shortage, place

GROWING_POOLS = "if the pool grows on demand, set scheduling.placer to scheduler"


@dataclass(frozen=True)
class QueueSnapshot:
    """The input of one scheduling cycle. Its maps are keyed by the recipe's UID."""

    nodes: Sequence[Node]
    pod_usage: Sequence[PodUsage]
    entries: Mapping[str, QueueEntry]
    reservations: Mapping[str, Reservation]
    bound_nodes: Mapping[str, BoundNodes]
    quotas: QuotaLedger = field(default_factory=QuotaLedger)


class SchedulingCycle:
    """One pass over the queue. After `run`, it has the new `reservations` and each run's `results`."""

    def __init__(self, snapshot: QueueSnapshot) -> None:
        self.reservations = dict(snapshot.reservations)
        self.results: dict[str, ScheduleResult] = {}
        self._snapshot = snapshot
        runs = {*snapshot.entries, *self.reservations}
        self._capacity = Capacity(snapshot.nodes, snapshot.pod_usage, runs, self.reservations)
        self._held = CapacityForWaitingRuns()
        self._ahead = 0

    def run(self) -> "SchedulingCycle":
        """Serves broken gangs first, since their other devices stand idle; then edited runs; then others."""
        entries = sorted(self._snapshot.entries.values(), key=lambda entry: entry.sort_key)
        for step in (self._keep_or_repair, self._readmit_edited, self._admit_or_wait):
            for entry in entries:
                if entry.owner.uid not in self.results:
                    self._isolated(step, entry)
        return self

    def _isolated(self, step: Callable[[QueueEntry], None], entry: QueueEntry) -> None:
        try:
            step(entry)
        except Exception as error:  # one recipe must not stop the queue for all
            why = StatusReason(
                Reason.CANNOT_FIT, f"placing it failed with {error!r}; set scheduling.placer to scheduler"
            )
            self.results[entry.owner.uid] = ScheduleResult(entry, wait_reason=why)

    def _keep_or_repair(self, entry: QueueEntry) -> None:
        uid, held = entry.owner.uid, self.reservations.get(entry.owner.uid)
        reserved = held.nodes if held and held.launch_hash == entry.launch_hash else ()
        if not (reserved or entry.has_workload):
            return
        if entry.are_pods_refused and self._is_over_quota(entry):  # another pod has taken the quota first
            return
        bound_nodes = self._snapshot.bound_nodes.get(uid, {})
        found = place_replacement_pods(entry, reserved, bound_nodes, self._capacity)
        if not isinstance(found, Shortage):
            self._reserve(entry, found)
        elif entry.has_workload:
            self._wait(entry, found, reserved)
        else:
            self._revoke(uid)

    def _readmit_edited(self, entry: QueueEntry) -> None:
        """An edit does not cost a run its place, unless it now asks for more."""
        if held := self.reservations.get(entry.owner.uid):
            self._revoke(entry.owner.uid)
            if held.covers(entry.demand) and not self._is_over_quota(entry):
                self._admit(entry, self._capacity.current())

    def _admit_or_wait(self, entry: QueueEntry) -> None:
        if self._is_over_quota(entry):
            return
        cluster = self._capacity.current()
        if shortage := find_shortage(entry.demand, cluster):
            self._wait(entry, shortage)
        elif not self._admit(entry, self._held.on_top_of(cluster)):
            message = f"it fits, but {self._ahead} run(s) ahead of it in the queue wait for the same nodes"
            self.results[entry.owner.uid] = ScheduleResult(
                entry, wait_reason=StatusReason(Reason.WAITING_IN_LINE, message)
            )
            self._hold_capacity(entry)

    def _is_over_quota(self, entry: QueueEntry) -> bool:
        """If it is, that is its result, and it holds no nodes back."""
        uid = entry.owner.uid
        if why := self._snapshot.quotas.refusal(uid, self.reservations):
            self.results[uid] = ScheduleResult(entry, wait_reason=why)
            if uid in self.reservations:
                self._revoke(uid)
        return why is not None

    def _admit(self, entry: QueueEntry, cluster: Cluster) -> bool:
        for avoid in dict.fromkeys([entry.avoided, frozenset[str]()]):
            found = place(entry.demand, cluster, avoid=avoid)
            if not isinstance(found, Shortage):
                self._reserve(entry, tuple(found.nodes))
                return True
        return False

    def _wait(self, entry: QueueEntry, shortage: Shortage, nodes: tuple[str, ...] = ()) -> None:
        if lasting := find_shortage(entry.demand, self._capacity.once_runs_end()):
            message = f"even with no other run here it {lasting.message}; {GROWING_POOLS}"
            why = StatusReason(Reason.CANNOT_FIT, message)
        else:
            why = StatusReason(Reason.WAITING_FOR_NODES, shortage.message)
            self._hold_capacity(entry)
        self.results[entry.owner.uid] = ScheduleResult(entry, nodes, why)

    def _hold_capacity(self, entry: QueueEntry) -> None:
        """Keeps later runs off its nodes, or a stream of small runs would starve a large one."""
        self._held.add(entry.demand, self._capacity.once_runs_end())
        self._ahead += 1

    def _reserve(self, entry: QueueEntry, nodes: tuple[str, ...]) -> None:
        uid = entry.owner.uid
        reservation = Reservation(entry.owner, entry.launch_hash, nodes, entry.demand.requests)
        if reservation != self.reservations.get(uid):
            self.reservations[uid] = reservation
            self._capacity.reserve(uid, reservation)
        self.results[uid] = ScheduleResult(entry, nodes)

    def _revoke(self, uid: str) -> None:
        del self.reservations[uid]
        self._capacity.reserve(uid, None)


def place_replacement_pods(
    entry: QueueEntry, reserved: Sequence[str], bound_nodes: BoundNodes, capacity: Capacity
) -> tuple[str, ...] | Shortage:
    """The nodes of a whole gang, with new ones for the pods that have lost theirs.

    It moves as few pods as it can. `reserved` is empty if the record of the reservation was lost.
    """
    uid, demand = entry.owner.uid, entry.demand
    usable = dict(_usable_nodes(entry, reserved, bound_nodes, capacity))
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
            cluster = capacity.as_if_on(uid, fixed.values(), demand.requests)
            found = place(demand, cluster, fixed=fixed, avoid=avoid)
            if not isinstance(found, Shortage):
                return tuple(found.nodes)
            shortages.append(found)
    return shortages[-1]


def _usable_nodes(
    entry: QueueEntry, reserved: Sequence[str], bound_nodes: BoundNodes, capacity: Capacity
) -> Iterator[tuple[int, str]]:
    """The index and node of each pod that is on its node, or still could be."""
    wanted = dict(enumerate(reserved)) or bound_nodes
    bound = {index: node for index, node in wanted.items() if bound_nodes.get(index) == node}
    yield from bound.items()
    vacant = {index: node for index, node in wanted.items() if index not in bound}
    if not vacant:
        return
    uid, demand, names = entry.owner.uid, entry.demand, set(vacant.values())
    used = capacity.as_if_on(uid, bound.values(), demand.requests).used
    found = find_free_slots(
        demand, Cluster([node for node in capacity.nodes if node.name in names], used), [], ()
    )
    room = {node.name: count for pool in found.pools.values() for node, count in pool}
    for index, node in vacant.items():
        if room.get(node, 0) > 0:
            room[node] -= 1
            yield index, node
