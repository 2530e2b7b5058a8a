"""The gang scheduler: the one loop that hands out nodes.

Each reconcile submits its run's entry, and reads the result of the last cycle. A cycle runs in a thread, on
a snapshot of the cache. A run learns of its nodes only once its reservation is stored.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace

from kubetron.controller.kube.cache import Cache
from kubetron.controller.kube.client import ApiError
from kubetron.controller.queue.capacity import Capacity
from kubetron.controller.queue.new_nodes import keep_new_nodes
from kubetron.controller.queue.quotas import ChargedRun, QuotaLedger
from kubetron.controller.queue.scheduling_cycle import QueueSnapshot, SchedulingCycle
from kubetron.controller.queue.store import ReservationStore
from kubetron.controller.queue.types import BoundNodes, QueueEntry, Reservation, ScheduleResult, is_about
from kubetron.objects.pod import Pod
from kubetron.objects.status import Reason, StatusReason
from kubetron.placement.solver import find_shortage
from kubetron.recipe.pod_contract import GRACE_SECONDS
from kubetron.report import now

MIN_PAUSE_SECONDS = 0.05
RETRY_SECONDS = 2
MINOR_CHANGE_SHARE = 0.01  # of the time, for cycles that only minor changes ask for
MAX_DELAY_SECONDS = 30
INITIAL_SYNC_SECONDS = 30
MESSAGE_UPDATES_PER_SECOND = 5
MESSAGE_BURST = 25
FORECAST_SECONDS = 60  # time alone can make a run overdue, and a start unknown

logger = logging.getLogger(__name__)


class GangScheduler:
    """The queue of runs, with the loop that runs a `SchedulingCycle` whenever it is woken."""

    def __init__(self, cache: Cache, store: ReservationStore, notify: Callable[[str], None]) -> None:
        """`notify` is called with the UID of each recipe that has a new result."""
        self._cache, self._store, self._notify = cache, store, notify
        self._entries: dict[str, QueueEntry] = {}
        self._charged: dict[str, QueueEntry] = {}  # the last entry of each run, until it has no reservation
        self._results: dict[str, ScheduleResult] = {}
        self._reservations: dict[str, Reservation] = {}
        self._recorded: dict[str, Reservation] = {}  # those that the store is known to have
        self._vacated: set[str] = set()  # runs whose reservations the next cycle drops
        self._unsynced: set[str] = set()  # recipes not yet reconciled since the operator started
        self._is_woken = asyncio.Event()
        self._is_cycling = asyncio.Lock()
        self._capacity = Capacity()
        self._stopping: dict[str, float] = {}  # runs that have left the queue, and when their grace ends
        self._published_at: dict[str, float] = {}
        self._next_message_at = 0.0
        self._cycle_seconds = 0.0  # of the last one
        self._timer: asyncio.TimerHandle | None = None

    async def restore(self) -> None:
        """Reads the stored reservations. Call it once the cache is filled, and before any reconcile."""
        for reservation in await self._store.read():
            uid = reservation.owner.uid
            if self._cache.owner_of(uid) == reservation.owner:
                self._reservations[uid] = self._recorded[uid] = reservation
        self._unsynced = set(self._cache.recipes)

    def submit(self, entry: QueueEntry) -> ScheduleResult | None:
        """Adds or updates an entry. Returns its result, or None until a cycle has seen this very entry."""
        uid = entry.owner.uid
        self._unsynced.discard(uid)
        self._vacated.discard(uid)
        self._stopping.pop(uid, None)
        known = self._entries.get(uid)
        self._entries[uid] = self._charged[uid] = entry
        if known != entry or not is_about(entry.timing.ends_at, known.timing.ends_at, now()):
            self.wake()
        result = self._results.get(uid)
        return result if result and result.entry == entry else None

    def withdraw(self, uid: str, *, is_vacated: bool) -> None:
        """Removes a run's entry. The run keeps its reservation until it has vacated its nodes."""
        self._unsynced.discard(uid)
        self._results.pop(uid, None)
        self._published_at.pop(uid, None)
        had_entry = self._entries.pop(uid, None) is not None
        if had_entry and uid in self._reservations:
            self._stopping[uid] = time.monotonic() + GRACE_SECONDS
        if is_vacated and (had_entry or uid in self._reservations):  # a cycle may be reserving now
            self._vacated.add(uid)
        if had_entry or uid in self._vacated:
            self.wake()

    async def reserve_for_edit(self, entry: QueueEntry) -> bool:
        """Reserves nodes for a live run's next launch, if it would get them were its pods to leave now.

        Then no other run can take them while it saves. Otherwise nothing changes, and it keeps what it has.
        """
        uid = entry.owner.uid
        async with self._is_cycling:
            held = self._reservations.get(uid)
            if held and (held.is_preempted or self._fits_in_place(entry, held)):
                return True
            real = self._snapshot()
            trial = replace(
                real,
                pod_usage=[pod for pod in real.pod_usage if pod.recipe_uid != uid],
                entries={**real.entries, uid: entry},
                bound_nodes={**real.bound_nodes, uid: {}},
            )
            cycle = await asyncio.to_thread(lambda: SchedulingCycle(trial).run())
            result = cycle.results[uid]
            # Nodes of its own are not traded for more that it would soon have to give back.
            if result.wait_reason or (result.is_borrowing and not (held and held.is_borrowed)):
                return False
            self._reservations[uid] = cycle.reservations[uid]
            self.withdraw(uid, is_vacated=False)
            return True

    def _fits_in_place(self, entry: QueueEntry, held: Reservation) -> bool:
        """Whether its own nodes would do, beside the other pods on them."""
        own = {name: node for name in held.nodes if (node := self._cache.nodes.get(name))}
        usage = [pod for pod in self._cache.pod_usage.values() if pod.node in own]
        vacated = Capacity([*own.values()], usage).without({entry.owner.uid})
        return held.covers(entry.demand) and not find_shortage(entry.demand, vacated)

    def expects(self, pod: Pod) -> bool:
        """Whether the pod only takes the room reserved for it, and so needs no cycle."""
        result = self._results.get(pod.recipe_uid)
        if result is None or result.wait_reason or pod.has_ended or pod.is_deleting:
            return False
        if pod.is_gated and result.entry.charge:  # a quota's status may have counted it before it was seen
            return False
        is_reserved = pod.launch_hash == result.entry.launch_hash and 0 <= pod.index < len(result.nodes)
        return is_reserved and (pod.node or pod.pinned_to) in (None, result.nodes[pod.index])

    def quota_allows(self, uid: str, others: Collection[str]) -> bool:
        """Whether the run's quotas would let it start beside the runs that have nodes, and those others."""
        entry = self._entries.get(uid)
        if not (entry and entry.charge):
            return True
        return self._quota_ledger(self._reservations).refusal(uid, {*self._reservations, *others}) is None

    def wake(self) -> None:
        """Asks for a cycle."""
        self._is_woken.set()

    def wake_for_minor_change(self) -> None:
        """Asks for a cycle after a delay that grows with its cost, since a large cluster is never still."""
        self._wake_later(min(MAX_DELAY_SECONDS, self._cycle_seconds / MINOR_CHANGE_SHARE))

    async def serve(self) -> None:
        """Runs cycles for ever."""
        # After a restart the queue is rebuilt in no order, and whoever came back first must not jump it.
        with suppress(TimeoutError):
            async with asyncio.timeout(INITIAL_SYNC_SECONDS):
                while self._unsynced:
                    await asyncio.sleep(MIN_PAUSE_SECONDS)
        while True:
            await self._is_woken.wait()
            await self._cache.current.wait()
            self._is_woken.clear()
            started = time.process_time()
            try:
                async with self._is_cycling:
                    await self.run_cycle()
            except Exception:
                logger.exception("A round of the queue failed; trying again in %d s", RETRY_SECONDS)
                self._wake_later()
            self._cycle_seconds = time.process_time() - started
            # The solver's thread shares the interpreter with the watches and the webhook, which need more.
            pause = min(3 * self._cycle_seconds, self._cycle_seconds + 1)
            await asyncio.sleep(max(MIN_PAUSE_SECONDS, pause))

    async def run_cycle(self) -> None:
        """Runs one cycle, stores its reservations, and then publishes its results."""
        if self._is_idle():
            return
        snapshot = self._snapshot()
        capacity, self._capacity = self._capacity, Capacity()  # one that a cycle fails on is not used again
        cycle = await asyncio.to_thread(lambda: SchedulingCycle(snapshot, capacity).run())
        self._capacity = capacity
        # Erased before anything is written, so that the record never has two runs on one device.
        for uid, reservation in self._reservations.items():
            if uid not in cycle.reservations:
                await self._erase(reservation)
        self._reservations = cycle.reservations
        self._vacated &= self._reservations.keys()
        await self._record_preemptors(cycle)
        new_messages = []
        for uid, result in cycle.results.items():
            earlier = self._results.get(uid)
            result = _with_steady_start(await self._record(result), earlier)
            if result.differs_only_in_message(earlier):
                new_messages.append(result)
            else:
                self._publish(result)
        self._publish_messages(new_messages)
        if cycle.victims:  # one that has made no pod yet has nothing to wait for
            self.wake()
        if any(result.place for result in cycle.results.values()):
            self._wake_later(FORECAST_SECONDS)

    async def _record_preemptors(self, cycle: SchedulingCycle) -> None:
        """Stores their reservations first. Nobody stops for a run whose reservation cannot be stored."""
        for uid, victims in cycle.victims.items():
            try:
                await self._record(cycle.results[uid])
            finally:
                if uid not in self._reservations or self._recorded.get(uid) != self._reservations[uid]:
                    for victim in victims:
                        self._reservations[victim] = replace(self._reservations[victim], is_preempted=False)
                        del cycle.results[victim]

    def _publish(self, result: ScheduleResult) -> None:
        uid = result.entry.owner.uid
        if uid in self._entries and self._results.get(uid) != result:
            self._results[uid], self._published_at[uid] = result, time.monotonic()
            self._notify(uid)

    def _publish_messages(self, results: list[ScheduleResult]) -> None:
        """Publishes results in which only the numbers are new, at a limited rate.

        Each start moves every run that waits up the line. The nearer the front, the sooner one hears of it.
        """
        moment = time.monotonic()
        self._next_message_at = max(
            self._next_message_at, moment - MESSAGE_BURST / MESSAGE_UPDATES_PER_SECOND
        )

        def urgency(result: ScheduleResult) -> float:
            age = moment - self._published_at.get(result.entry.owner.uid, 0)
            return age / result.place.position if result.place else age

        for result in sorted(results, key=urgency, reverse=True):
            if self._next_message_at > moment:
                self._wake_later(MESSAGE_BURST / MESSAGE_UPDATES_PER_SECOND)
                return
            self._next_message_at += 1 / MESSAGE_UPDATES_PER_SECOND
            self._publish(result)

    async def _erase(self, reservation: Reservation) -> None:
        uid = reservation.owner.uid
        self._recorded.pop(uid, None)
        self._results.pop(uid, None)
        try:
            await self._store.erase(reservation.owner)
        except ApiError as error:
            if not error.is_refusal:
                raise
            # One namespace's policy must not stop the queue. After a restart the run gives it up again.
            logger.warning("Cannot erase the assignment of %s: %s", reservation.owner.default_folder, error)

    async def _record(self, result: ScheduleResult) -> ScheduleResult:
        """Stores the run's reservation if it is new. If that fails, returns a result without nodes."""
        uid = result.entry.owner.uid
        reservation = self._reservations.get(uid)
        if reservation is None or self._recorded.get(uid) == reservation:
            return result
        self._recorded.pop(uid, None)  # a write that fails may still have happened
        try:
            await self._store.write(reservation)
        except ApiError as error:  # one namespace's quota must not stop the queue
            self._wake_later()
            if reservation.is_preempted:  # or a namespace could keep its nodes by refusing the write
                return result
            return replace(
                result,
                nodes=(),
                wait_reason=StatusReason(Reason.CREATE_FAILED, f"cannot record its nodes: {error}"),
            )
        self._recorded[uid] = reservation
        return result

    def _is_idle(self) -> bool:
        """Every pod in the cluster wakes the loop, but none matters while all runs are on their nodes."""
        for uid, entry in self._entries.items():
            result = self._results.get(uid)
            if result is None or result.entry != entry or result.wait_reason or result.is_borrowing:
                return False
            if self._bound_nodes(entry) != dict(enumerate(result.nodes)) or entry.suspects & {*result.nodes}:
                return False
        return not self._vacated & self._reservations.keys()

    def _snapshot(self) -> QueueSnapshot:
        kept = {uid: held for uid, held in self._reservations.items() if uid not in self._vacated}
        self._stopping = {uid: end for uid, end in self._stopping.items() if end > time.monotonic()}
        by_name = sorted(self._cache.nodes.values(), key=lambda node: node.name)
        nodes, entries = keep_new_nodes(by_name, dict(self._entries), kept)
        return QueueSnapshot(
            nodes=nodes,
            pod_usage=list(self._cache.pod_usage.values()),
            entries=entries,
            reservations=kept,
            bound_nodes={uid: self._bound_nodes(entry) for uid, entry in self._entries.items()},
            quotas=self._quota_ledger(kept),
            stopping=frozenset(self._stopping),
        )

    def _quota_ledger(self, reservations: dict[str, Reservation]) -> QuotaLedger:
        self._charged = {
            uid: entry for uid, entry in self._charged.items() if uid in self._entries or uid in reservations
        }
        runs = {
            uid: ChargedRun(
                entry.owner.namespace,
                entry.charge,
                pods_made=sum(not pod.has_ended for pod in self._cache.pods_of(uid)),
                is_relaunching=uid in reservations and reservations[uid].launch_hash != entry.launch_hash,
            )
            for uid, entry in self._charged.items()
            if entry.charge
        }
        namespaces = {run.namespace for run in runs.values()}
        return QuotaLedger({name: self._cache.quotas.in_namespace(name) for name in namespaces}, runs)

    def _bound_nodes(self, entry: QueueEntry) -> BoundNodes:
        return {
            pod.index: pod.node
            for pod in self._cache.pods_of(entry.owner.uid)
            if pod.node and pod.launch_hash == entry.launch_hash and not (pod.has_ended or pod.is_deleting)
            if 0 <= pod.index < entry.demand.pods
        }

    def _wake_later(self, seconds: float = RETRY_SECONDS) -> None:
        """One timer, the earliest, is enough: the cycle that it starts sets the next."""
        loop, known = asyncio.get_running_loop(), self._timer
        if known and loop.time() < known.when() <= loop.time() + seconds:
            return
        if known:
            known.cancel()
        self._timer = loop.call_later(seconds, self.wake)


def _with_steady_start(result: ScheduleResult, earlier: ScheduleResult | None) -> ScheduleResult:
    """The result with the start that the run was last told, unless that is now well off."""
    if not (result.place and earlier and earlier.place):
        return result
    return replace(result, place=result.place.steadied(earlier.place.expected_start, now()))
