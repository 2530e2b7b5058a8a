"""One cycle of gang scheduling: which runs keep their nodes, which get some, and why the rest wait. Pure.

Runs are served in the order of the line. A run that waits holds back every node that it could use, and a
later run can only *borrow* those, or the quota that it needs. A run that does not fit takes the nodes of
borrowers behind it, and preempts runs of lower priority. It reserves its nodes in the cycle that stops them,
and hears of the nodes once they have gone. So the room goes to nobody else, and nothing is chosen again
while they save.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import cached_property
from itertools import takewhile

from kubetron.controller.queue.capacity import Capacity
from kubetron.controller.queue.line import WaitingLine
from kubetron.controller.queue.quotas import QuotaKey, QuotaLedger
from kubetron.controller.queue.repair import place_replacement_pods, usable_nodes
from kubetron.controller.queue.types import BoundNodes, PlaceInLine, QueueEntry, Reservation, ScheduleResult
from kubetron.controller.queue.victims import PreemptionCandidate, choose_victims
from kubetron.objects.pod import PodUsage
from kubetron.objects.status import Reason, StatusReason
from kubetron.placement.cluster import Node
from kubetron.placement.slots import find_free_slots
from kubetron.placement.solver import Shortage, find_shortage, place, pluralize
from kubetron.report import now

ASK_FOR_LESS = "ask for less, or ask the cluster's administrator for such nodes"
GOES_ON = "it goes on from its last step when it has nodes again"
PREEMPTED = StatusReason(Reason.PREEMPTED, f"preempted by a run of higher priority; {GOES_ON}")
RECLAIMED = StatusReason(
    Reason.PREEMPTED, f"a run ahead of it needs the nodes that it borrowed, or their quota; {GOES_ON}"
)
IN_LINE = StatusReason(
    Reason.WAITING_IN_LINE, "the free nodes are kept for a run ahead of it that needs them soon"
)
BEING_VACATED = StatusReason(
    Reason.WAITING_FOR_NODES,
    "its nodes are reserved, and it starts when the runs on them have saved and stopped",
)


@dataclass(frozen=True)
class QueueSnapshot:
    """The input of one scheduling cycle. Its maps are keyed by the recipe's UID."""

    nodes: Sequence[Node]
    pod_usage: Sequence[PodUsage]
    entries: Mapping[str, QueueEntry]
    reservations: Mapping[str, Reservation]
    bound_nodes: Mapping[str, BoundNodes]
    quotas: QuotaLedger = field(default_factory=QuotaLedger)
    stopping: frozenset[str] = frozenset()
    """Runs that have just left the queue. Their nodes soon come free, unless they stop for an edit."""
    now: datetime = field(default_factory=now)


class SchedulingCycle:
    """One pass over the queue. After `run`, it has the new `reservations` and each run's `results`."""

    def __init__(self, snapshot: QueueSnapshot, capacity: Capacity | None = None) -> None:
        """The `capacity` of an earlier cycle saves work, and changes no result."""
        self.reservations = dict(snapshot.reservations)
        self.results: dict[str, ScheduleResult] = {}
        self.victims: dict[str, list[str]] = {}
        """The runs that this cycle stops, by the run that gets their room."""
        self._snapshot, self._capacity = snapshot, capacity or Capacity()
        self._capacity.update(snapshot.nodes, snapshot.pod_usage, self.reservations)
        self._capacity.forget_surveys(beyond=2 * len(snapshot.entries) + 16)
        self._line = WaitingLine(self._capacity, snapshot.entries, snapshot.now)
        self._entries = sorted(snapshot.entries.values(), key=lambda entry: entry.sort_key)
        self._preempted = {uid for uid, held in self.reservations.items() if held.is_preempted}
        self._borrowers = {uid for uid, held in self.reservations.items() if held.is_borrowed}
        self._first_for_quota: dict[QuotaKey, str] = {}  # the first run that waits, of those that it counts

    def run(self) -> "SchedulingCycle":
        """Serves broken gangs first, since their other devices stand idle; then edited runs; then others."""
        for step in (self._release_if_vacated, self._keep_or_repair, self._readmit_edited):
            self._each(step)
        passing = self._preempted | self._borrowers | self._snapshot.stopping
        self._line.add_holders(uid for uid in self._capacity.taken if uid not in passing)
        self._each(self._serve)
        return self

    def _each(self, step: Callable[[QueueEntry], None]) -> None:
        for entry in self._entries:
            try:
                step(entry)
            except Exception as error:  # one recipe must not stop the queue for all
                why = StatusReason(Reason.CANNOT_FIT, f"placing it failed with {error!r}; please report this")
                self.results[entry.owner.uid] = ScheduleResult(entry, wait_reason=why)

    def _release_if_vacated(self, entry: QueueEntry) -> None:
        uid = entry.owner.uid
        if uid in self._preempted and not (entry.has_workload or self._capacity.has_pods(uid)):
            self._revoke(uid)

    def _keep_or_repair(self, entry: QueueEntry) -> None:
        uid, held = entry.owner.uid, self.reservations.get(entry.owner.uid)
        reserved = held.nodes if held and held.launch_hash == entry.launch_hash else ()
        if uid in self._preempted or not (reserved or entry.has_workload):
            return
        if entry.are_pods_refused and self._is_over_quota(entry):  # another pod has taken the quota first
            return
        bound_nodes, is_borrowed = self._snapshot.bound_nodes.get(uid, {}), uid in self._borrowers

        def repair(gone: Collection[str]) -> tuple[str, ...] | Shortage:
            return place_replacement_pods(entry, reserved, bound_nodes, self._capacity, gone)

        found = repair(self._preempted)
        if isinstance(found, Shortage) and bound_nodes and not is_borrowed:
            # A borrower of higher priority would only save, come back and preempt this run.
            no_higher = (each for each in self._entries if each.priority <= entry.priority)
            candidates = self._borrowers.intersection(each.owner.uid for each in no_higher)
            candidates |= self._outranked_by(entry)
            if self._make_room(entry, candidates, lambda gone: not isinstance(repair(gone), Shortage)):
                found = repair(self._preempted)
        if not isinstance(found, Shortage):
            self._reserve(entry, found, is_borrowed=is_borrowed)
        elif entry.has_workload:
            self._wait_for_a_spare(entry, found, reserved)
        else:
            self._revoke(uid)

    def _wait_for_a_spare(self, entry: QueueEntry, shortage: Shortage, reserved: tuple[str, ...]) -> None:
        uid, recipe = entry.owner.uid, entry.demand.recipe
        why = self._why_never(entry) or StatusReason(Reason.WAITING_FOR_NODES, shortage.message)
        if why.reason is Reason.WAITING_FOR_NODES and uid not in self._borrowers:
            self._line.add(entry, is_forecast=False)
        if devices := len(self._snapshot.bound_nodes.get(uid, {})) * recipe.resources.devices_per_node:
            kept = pluralize(devices, "GPU" if recipe.resources.on_gpu else "device")
            limit = f"recovery.gangSeconds ({recipe.recovery.gang_seconds} s)"
            message = f"a pod has lost its node, and the others hold {kept} for up to {limit}; {why.message}"
            why = replace(why, message=message)
        self.results[uid] = ScheduleResult(entry, reserved, why, is_borrowing=uid in self._borrowers)

    def _readmit_edited(self, entry: QueueEntry) -> None:
        """An edit does not cost a run its place, unless it now asks for more."""
        uid, held = entry.owner.uid, self.reservations.get(entry.owner.uid)
        if held and not held.is_preempted and uid not in self.results:
            self._revoke(uid)
            if held.covers(entry.demand) and not self._is_over_quota(entry):
                self._admit(entry, is_borrowed=held.is_borrowed)

    def _serve(self, entry: QueueEntry) -> None:
        """Gives a run its turn. Every run ahead of it has had its own."""
        uid = entry.owner.uid
        if uid in self._preempted:  # it keeps its place while it saves
            why = RECLAIMED if self.reservations[uid].is_borrowed else PREEMPTED
            self.results[uid] = ScheduleResult(entry, wait_reason=why, place=self._line.add(entry))
            self._wait_for_quotas(entry)
            return
        if uid in self.results and uid not in self._borrowers:
            return
        if uid not in self.results:
            self._admit_or_wait(entry)
        if uid in self._borrowers and not self._is_in_the_way(uid):
            self._record(uid, replace(self.reservations[uid], is_borrowed=False))
            self.results[uid] = replace(self.results[uid], is_borrowing=False)
        if uid in self._borrowers:
            self._line.add_borrower(entry)
        elif uid in self.reservations:
            self._line.add_holders([uid])
        else:
            self._wait_for_quotas(entry)

    def _is_in_the_way(self, uid: str) -> bool:
        """Whether a run ahead of it waits for its nodes or its quota."""
        return not self._line.held.isdisjoint(self.reservations[uid].nodes) or self._takes_awaited_quota(uid)

    def _wait_for_quotas(self, entry: QueueEntry) -> None:
        """Later runs only borrow the quota that it needs, or a stream of small ones would starve it."""
        uid, quotas = entry.owner.uid, self._snapshot.quotas
        keys = [key for key in quotas.quotas_of(uid) if key not in self._first_for_quota]
        if keys and quotas.could_allow(uid) and not self._why_never(entry):
            self._first_for_quota |= dict.fromkeys(keys, uid)

    def _takes_awaited_quota(self, uid: str) -> bool:
        quotas, firsts = self._snapshot.quotas, self._first_for_quota
        ahead = {firsts[key] for key in quotas.quotas_of(uid) if key in firsts}
        return any(quotas.refusal(first, {uid, *self.reservations}, self._preempted) for first in ahead)

    def _admit_or_wait(self, entry: QueueEntry) -> None:
        # Borrowers behind it must not keep it out by way of its quota, any more than by its nodes.
        behind = self._borrowers_behind(entry)
        if self._is_over_quota(entry, behind):
            return
        shortage = find_shortage(entry.demand, self._capacity.current())
        if shortage and (never := self._why_never(entry)):
            self.results[entry.owner.uid] = ScheduleResult(entry, wait_reason=never)
            return
        line, outranked = self._line, self._outranked_by(entry)
        if line.has_nodes_for(entry):
            is_borrowed = self._takes_awaited_quota(entry.owner.uid)
            if self._admit(entry, behind | outranked, line.held, is_borrowed=is_borrowed):
                return
        if line.held and line.is_worth_lending_to(entry):
            # If it preempted others, a run ahead that must preempt nobody could take their nodes from it.
            candidates = outranked & self._borrowers if line.has_run_that_never_preempts else outranked
            if self._admit(entry, candidates, is_borrowed=True):
                return
        why = StatusReason(Reason.WAITING_FOR_NODES, shortage.message) if shortage else IN_LINE
        self.results[entry.owner.uid] = ScheduleResult(entry, wait_reason=why, place=line.add(entry))

    def _admit(
        self,
        entry: QueueEntry,
        candidates: Collection[str] = (),
        held: frozenset[str] = frozenset(),
        *,
        is_borrowed: bool = False,
    ) -> bool:
        """Reserves nodes other than the `held` ones, and stops as few of the candidates as that takes."""

        def fits(gone: Collection[str]) -> bool:
            if find_shortage(entry.demand, self._capacity.without(gone), avoid=held):
                return False
            return not self._snapshot.quotas.refusal(entry.owner.uid, self.reservations, gone)

        if not (fits(self._preempted) or self._make_room(entry, candidates, fits, held)):
            return False
        for cluster in (self._capacity.current(), self._capacity.without(self._preempted)):
            for avoid in dict.fromkeys([held | entry.avoided, held]):
                if not isinstance(found := place(entry.demand, cluster, avoid=avoid), Shortage):
                    self._reserve(entry, tuple(found.nodes), is_borrowed=is_borrowed)
                    return True
        return False

    def _make_room(
        self,
        entry: QueueEntry,
        candidates: Collection[str],
        fits: Callable[[Collection[str]], bool],
        held: frozenset[str] = frozenset(),
    ) -> bool:
        """Stops some of the candidates, if the run then fits. It waits for runs that are stopping anyway."""
        if not candidates:
            return False
        uid, entries = entry.owner.uid, self._snapshot.entries
        going = self._preempted | self._snapshot.stopping
        candidates = {other for other in candidates if other in entries} - going
        if not fits(going | candidates) or fits(going):
            return False
        before, after = (
            find_free_slots(entry.demand, self._capacity.without(gone), [], held)
            for gone in (going, going | candidates)
        )
        weighed = []
        for other in (each for each in self._entries if each.owner.uid in candidates):
            nodes = self._capacity.taken[other.owner.uid].keys() & after.rooms.keys()
            slots = sum(after.rooms[node].pods - before.rooms[node].pods for node in nodes)
            weighed.append(self._weigh(other, entry, slots))
        missing = 0 if entry.has_workload else entry.demand.pods - max(before.totals.values(), default=0)
        victims = choose_victims(weighed, missing, lambda gone: fits(going.union(gone)))
        if not fits(self._preempted.union(victims)):
            return False
        self.victims[uid] = victims
        for victim in victims:
            self._record(victim, replace(self.reservations[victim], is_preempted=True))
        return True

    def _weigh(self, victim: QueueEntry, preemptor: QueueEntry, slots: int) -> PreemptionCandidate:
        """A stop costs the victim's devices, or half of them if it has nothing to save.

        Each also costs the preemptor's, so that one victim is better than two unless it is much larger.
        """
        uid, timing = victim.owner.uid, victim.timing
        own, other = (entry.demand.recipe.resources.devices for entry in (victim, preemptor))
        tier = timing.is_exporting, uid not in self._borrowers, victim.priority
        return PreemptionCandidate(uid, tier, other + (own if timing.is_training else own / 2), slots)

    def _borrowers_behind(self, entry: QueueEntry) -> set[str]:
        place, places = self._places[entry.owner.uid], self._places
        return {uid for uid in self._borrowers if places.get(uid, -1) > place}

    @cached_property
    def _places(self) -> dict[str, int]:
        return {entry.owner.uid: place for place, entry in enumerate(self._entries)}

    def _outranked_by(self, entry: QueueEntry) -> set[str]:
        lower = takewhile(lambda other: other.priority < entry.priority, reversed(self._entries))
        return {
            other.owner.uid
            for other in lower
            if other.owner.uid in self.reservations and entry.outranks(other)
        }

    def _is_over_quota(self, entry: QueueEntry, gone: Collection[str] = ()) -> bool:
        """If it is, that is its result, and it holds no nodes back."""
        uid = entry.owner.uid
        if why := self._snapshot.quotas.refusal(uid, self.reservations, self._preempted.union(gone)):
            self.results[uid] = ScheduleResult(entry, wait_reason=why)
            if uid in self.reservations:
                self._revoke(uid)
        return why is not None

    def _why_never(self, entry: QueueEntry) -> StatusReason | None:
        if shortage := find_shortage(entry.demand, self._capacity.once_runs_end()):
            return StatusReason(
                Reason.CANNOT_FIT, f"even with no other run here it {shortage.message}; {ASK_FOR_LESS}"
            )
        return None

    def _reserve(self, entry: QueueEntry, nodes: tuple[str, ...], *, is_borrowed: bool) -> None:
        uid, requests = entry.owner.uid, entry.demand.requests
        self._record(uid, Reservation(entry.owner, entry.launch_hash, nodes, requests, is_borrowed))
        result = ScheduleResult(entry, nodes, is_borrowing=is_borrowed)
        if self._must_wait_for_victims(entry, nodes):
            place = None if entry.has_workload else PlaceInLine(1, self._snapshot.now + timedelta(minutes=1))
            result = replace(result, nodes=(), wait_reason=BEING_VACATED, place=place)
        self.results[uid] = result

    def _must_wait_for_victims(self, entry: QueueEntry, nodes: tuple[str, ...]) -> bool:
        uid, quotas = entry.owner.uid, self._snapshot.quotas
        bound_nodes = self._snapshot.bound_nodes.get(uid, {})
        if not self._preempted:
            return False
        if len(dict(usable_nodes(entry, nodes, bound_nodes, self._capacity, ()))) < len(nodes):
            return True
        is_refused = not entry.has_workload and quotas.refusal(uid, self.reservations)
        return bool(is_refused) and not quotas.refusal(uid, self.reservations, self._preempted)

    def _record(self, uid: str, reservation: Reservation) -> None:
        if reservation != self.reservations.get(uid):
            self.reservations[uid] = reservation
            self._capacity.reserve(uid, reservation)
            (self._borrowers.add if reservation.is_borrowed else self._borrowers.discard)(uid)
            (self._preempted.add if reservation.is_preempted else self._preempted.discard)(uid)

    def _revoke(self, uid: str) -> None:
        del self.reservations[uid]
        self._capacity.reserve(uid, None)
        self._borrowers.discard(uid)
        self._preempted.discard(uid)
