"""The runs that wait, in their order: the nodes that they hold back, their places and their starts. Pure."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from math import ceil, inf

from kubetron.controller.queue.capacity import Capacity
from kubetron.controller.queue.forecast import DeviceForecast, Pool
from kubetron.controller.queue.types import PlaceInLine, QueueEntry
from kubetron.placement.cluster import HOST_PORT
from kubetron.placement.slots import find_free_slots
from kubetron.recipe.quantities import ONE

MAX_WAIT_SECONDS = 10 * 365 * 86_400  # beyond which a start counts as unknown


@dataclass
class _Waiters:
    """The runs so far that wait for the same device on the same nodes."""

    device: str | None
    nodes: Pool
    count: int = 0
    first_start: float = inf
    last_start: float = 0


class WaitingLine:
    """What one cycle knows of the runs ahead of the one that it serves. Runs are added in their order."""

    def __init__(self, capacity: Capacity, entries: Mapping[str, QueueEntry], now: datetime) -> None:
        self.held: Pool = frozenset()
        """The nodes that those runs could use. A later run can only borrow them."""
        self.has_run_that_never_preempts = False
        self._capacity, self._entries, self._now = capacity, entries, now.timestamp()
        self._waiters: dict[tuple[str | None, Pool], _Waiters] = {}
        self._forecasts: dict[str, DeviceForecast] = {}
        self._uncounted: dict[str, list[str]] = {}  # for each forecast, the holders that it has yet to count
        self._holders: list[str] = []
        self._pools: dict[object, tuple[Pool, ...]] = {}

    def add_holders(self, uids: Iterable[str]) -> None:
        """Counts runs that keep their nodes until they end, unless they are preempted."""
        uids = list(uids)
        for holders in (self._holders, *self._uncounted.values()):
            holders += uids
            holders.sort(key=lambda uid: self._entries[uid].priority if uid in self._entries else inf)

    def add(self, entry: QueueEntry, *, is_forecast: bool = True) -> PlaceInLine:
        """Keeps later runs off its nodes, or a stream of small runs would starve a large one."""
        ahead, (nodes, *_) = self._ahead_of(entry), self._pools_of(entry)
        position = 1 + sum(waiters.count for waiters in ahead)
        key = _device(entry), nodes
        if key not in self._waiters:
            self._waiters[key], self.held = _Waiters(*key), self.held | nodes
        if not is_forecast:
            return PlaceInLine(position)
        start, waiters = self._start(entry, ahead, entry.timing.seconds), self._waiters[key]
        waiters.count += 1
        waiters.first_start, waiters.last_start = min(waiters.first_start, start), start
        self.has_run_that_never_preempts |= not entry.may_preempt
        if start - self._now > MAX_WAIT_SECONDS:
            return PlaceInLine(position)
        return PlaceInLine(position, datetime.fromtimestamp(ceil(start / 60) * 60, UTC))

    def add_borrower(self, entry: QueueEntry) -> None:
        """Counts what will be left of it when its own turn comes."""
        ahead, end = self._ahead_of(entry), entry.timing.end(self._now)
        if end > min((waiters.first_start for waiters in ahead), default=0):
            self._start(entry, ahead, end - self._now)

    def has_nodes_for(self, entry: QueueEntry) -> bool:
        """Whether some nodes that it could use are held back for no run ahead."""
        nodes, *_ = self._pools_of(entry)
        return (_device(entry), nodes) not in self._waiters and not nodes <= self.held

    def is_worth_lending_to(self, entry: QueueEntry) -> bool:
        """Whether, before a run ahead starts, it would end, or train for as long as it starts and saves."""
        starts = (waiters.first_start for waiters in self._ahead_of(entry))
        useful = min(entry.timing.seconds, 2 * entry.timing.restart_seconds)
        return min(starts, default=inf) - self._now > useful

    def _ahead_of(self, entry: QueueEntry) -> list[_Waiters]:
        device, (nodes, *_) = _device(entry), self._pools_of(entry)
        return [
            waiters
            for waiters in self._waiters.values()
            if waiters.device == device and not nodes.isdisjoint(waiters.nodes)
        ]

    def _pools_of(self, entry: QueueEntry) -> tuple[Pool, ...]:
        """All the nodes that it could use, and then the same by pool. A pool too small for it is left out."""
        found = find_free_slots(entry.demand, self._capacity.once_runs_end(), [], ())
        pools = [names for kind, names in found.names.items() if found.totals[kind] >= entry.demand.pods]
        # Equal sets become one object, since it is slow to compare thousands of names.
        if (key := tuple(map(id, pools))) not in self._pools:
            self._pools[key] = self._pools.setdefault(
                frozenset(pools), (frozenset[str]().union(*pools), *pools)
            )
        return self._pools[key]

    def _start(self, entry: QueueEntry, ahead: list[_Waiters], seconds: float) -> float:
        device, not_before = _device(entry), max((waiters.last_start for waiters in ahead), default=0)
        if device is None or not_before == inf:
            return inf
        if device not in self._forecasts:
            self._forecasts[device] = DeviceForecast(device, self._capacity.once_runs_end(), self._now)
            self._uncounted[device] = list(self._holders)
        forecast, holders = self._forecasts[device], self._uncounted[device]
        while holders:
            holder = self._entries.get(holders[-1])  # a run of another placer has no entry
            if holder and entry.outranks(holder):
                break
            forecast.hold(
                self._capacity.taken.get(holders.pop(), {}), holder.timing.end(self._now) if holder else inf
            )
        return forecast.start(entry.demand, self._pools_of(entry)[1:], not_before, seconds)


def _device(entry: QueueEntry) -> str | None:
    """The recipe's resourceName, or else an extended resource that its podTemplate requests."""
    requests = entry.demand.requests
    extended = (name for name in sorted(requests) if "/" in name and not name.startswith(HOST_PORT))
    names = (entry.demand.recipe.resources.resource_name or "", *extended)
    return next((name for name in names if requests.get(name, 0) >= ONE), None)
