"""Replays a seeded trace of runs through the queue's scheduling cycle, with lending and in strict order.

Only the clock and the pods are simulated. GPUs count as in use while they train, not in a start or a save.
"""

import argparse
import heapq
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from functools import cache
from itertools import pairwise
from random import Random

from kubetron.controller.queue.capacity import Capacity
from kubetron.controller.queue.scheduling_cycle import QueueSnapshot, SchedulingCycle
from kubetron.controller.queue.types import QueueEntry, Reservation, RunTiming
from kubetron.placement.cluster import Node
from kubetron.placement.demand import Demand
from kubetron.recipe.launch import Owner
from tests.support.placement import GPU, demand_of, node_body
from tests.support.recipes import tiny

NODES, TEAMS, LOAD, LARGE = 512, 4, 1.1, 128
HOUR, DAY = 3600, 86_400
SIZES, LENGTHS = (1, 256), (600, 3 * DAY)
START_SECONDS = SAVE_SECONDS = 60
WARM_UP_SECONDS = 3 * DAY  # the cluster begins empty
PLAN_ERROR = 0.2  # of a run's length, until it has trained
EPOCH = datetime(2030, 1, 1, tzinfo=UTC)


@dataclass
class TracedRun:
    """A run of the trace, and what becomes of it. Times are seconds from the trace's start."""

    entry: QueueEntry
    arrival: float
    left: float
    plan_factor: float
    began: float | None = None
    """Of its present stay on nodes."""
    leaves: float | None = None
    is_saving: bool = False
    stays: list[tuple[float, float]] = field(default_factory=list)
    """When it trained."""
    served: float | None = None
    """When it was first given nodes that it did not have to give back, or else when its last stay began."""
    promised: float | None = None
    """The start that it was first told."""

    @property
    def nodes(self) -> int:
        return self.entry.demand.pods


@cache
def demand(nodes: int) -> Demand:
    resources = {"nodes": nodes, "devicesPerNode": 8, "resourceName": GPU}
    return demand_of(tiny(resources=resources, training={"globalBatchSize": 8 * nodes}), topology=[])


def trace(seed: int, days: float) -> Iterator[TracedRun]:
    """Runs that come at random times, and ask for `LOAD` times the cluster's GPU time."""
    random, work, number = Random(seed), 0.0, 0

    def log_uniform(least: float, most: float) -> float:
        return math.exp(random.uniform(math.log(least), math.log(most)))

    while work < LOAD * NODES * days * DAY:
        nodes, seconds = round(log_uniform(*SIZES)), log_uniform(*LENGTHS)
        work, number, arrival = work + nodes * seconds, number + 1, random.uniform(0, days * DAY)
        owner = Owner(name=f"run-{number}", namespace=f"team-{random.randrange(TEAMS)}", uid=str(number))
        entry = QueueEntry(owner, "", demand(nodes), "", 0, EPOCH + timedelta(seconds=arrival))
        yield TracedRun(entry, arrival, seconds, 1 + random.uniform(-PLAN_ERROR, PLAN_ERROR))


class Replay:
    """One pass over a trace, until its last run has ended."""

    def __init__(self, runs: list[TracedRun], *, lends: bool) -> None:
        self.runs, self.queued_from = runs, list[tuple[float, bool]]()
        self._lends, self._now = lends, 0.0
        self._nodes = [Node.of(node_body(f"n{number}")) for number in range(NODES)]
        self._active: dict[str, TracedRun] = {}
        self._reservations: dict[str, Reservation] = {}
        self._capacity = Capacity()
        self._times = [run.arrival for run in runs]

    def run(self) -> "Replay":
        arrivals = sorted(self.runs, key=lambda run: -run.arrival)
        heapq.heapify(self._times)
        while self._times:
            self._now = heapq.heappop(self._times)
            has_changed = False
            while arrivals and arrivals[-1].arrival <= self._now:
                run, has_changed = arrivals.pop(), True
                self._active[run.entry.owner.uid] = run
            for uid, run in list(self._active.items()):
                if run.leaves is not None and run.leaves <= self._now:
                    self._vacate(uid, run)
                    has_changed = True
            if has_changed:
                self._cycle()
        assert not self._active, "a run has starved"
        return self

    def _vacate(self, uid: str, run: TracedRun) -> None:
        assert run.began is not None
        if not run.is_saving:
            self._stop_training(run, self._now - SAVE_SECONDS)
        if run.left < 1e-3:
            run.served = run.began if run.served is None else run.served
            del self._active[uid], self._reservations[uid]
        run.began, run.leaves, run.is_saving = None, None, False

    def _stop_training(self, run: TracedRun, time: float) -> None:
        assert run.began is not None
        first = run.began + START_SECONDS
        run.stays.append((first, min(max(first, time), first + run.left)))
        run.left -= run.stays[-1][1] - first

    def _cycle(self) -> None:
        entries = {uid: self._entry(run) for uid, run in self._active.items()}
        on_nodes = (uid for uid, run in self._active.items() if run.began is not None)
        bound = {uid: dict(enumerate(self._reservations[uid].nodes)) for uid in on_nodes}
        clock = EPOCH + timedelta(seconds=self._now)
        snapshot = QueueSnapshot(self._nodes, [], entries, self._reservations, bound, now=clock)
        cycle = SchedulingCycle(snapshot, self._capacity).run()
        self._reservations = cycle.reservations
        for uid, result in cycle.results.items():
            run = self._active[uid]
            if result.place and result.place.expected_start and run.promised is None:
                run.promised = (result.place.expected_start - EPOCH).total_seconds()
            if result.nodes and run.began is None:
                run.began = self._now
                self._leave_at(run, self._now + START_SECONDS + run.left + SAVE_SECONDS)
            if result.nodes and not result.is_borrowing and run.served is None:
                run.served = run.began
            if uid in cycle.reservations and cycle.reservations[uid].is_preempted and not run.is_saving:
                if run.began is not None:
                    self._stop_training(run, self._now)
                    run.is_saving = True
                self._leave_at(run, min(run.leaves or self._now, self._now + SAVE_SECONDS))
        self.queued_from.append((self._now, any(run.began is None for run in self._active.values())))

    def _leave_at(self, run: TracedRun, time: float) -> None:
        run.leaves = time
        heapq.heappush(self._times, time)

    def _entry(self, run: TracedRun) -> QueueEntry:
        restart = START_SECONDS + SAVE_SECONDS
        timing = RunTiming(
            seconds=restart + run.left * (1 if run.stays else run.plan_factor),
            ends_at=None if run.leaves is None else EPOCH + timedelta(seconds=run.leaves),
            restart_seconds=restart,
            is_training=run.began is not None and self._now > run.began + START_SECONDS,
        )
        if not self._lends:  # no loan is long enough for a run whose start has no end
            timing = RunTiming(restart_seconds=math.inf)
        return replace(run.entry, has_workload=run.began is not None, timing=timing)


def hours(waits: list[float]) -> str:
    return f"{statistics.median(waits):.0f} h, {max(waits):.0f} h"


def figures(replay: Replay, end: float) -> dict[str, str]:
    """Shares are of the time from the end of the warm-up to the last arrival."""
    changes = [*replay.queued_from, (math.inf, False)]
    queued = [(one[0], other[0]) for one, other in pairwise(changes) if one[1]]
    steps = sorted(
        [
            (time, sign * run.nodes, 0)
            for run in replay.runs
            for stay in run.stays
            for time, sign in zip(stay, (1, -1), strict=True)
        ]
        + [(time, 0, sign) for span in queued for time, sign in zip(span, (1, -1), strict=True)]
    )
    busy = waiting = 0
    used = used_while_queued = time_queued = 0.0
    for (time, nodes, queues), (later, *_) in pairwise(steps):
        busy, waiting = busy + nodes, waiting + queues
        seconds = max(0, min(later, end) - max(time, WARM_UP_SECONDS))
        used += busy * seconds
        used_while_queued += busy * seconds * waiting
        time_queued += seconds * waiting
    waits = [((run.served or 0) - run.arrival) / HOUR for run in replay.runs]
    large = [wait for wait, run in zip(waits, replay.runs, strict=True) if run.nodes >= LARGE]
    cut_short = [stay for run in replay.runs for stay in run.stays[:-1]]
    wasted = sum(first == last for first, last in cut_short)
    told = [(run.served or 0, run.promised, run.arrival) for run in replay.runs if run.promised]
    in_time = sum(
        served - promised <= 0.1 * (promised - arrival) + SAVE_SECONDS for served, promised, arrival in told
    )
    return {
        "GPU time in use": f"{used / NODES / (end - WARM_UP_SECONDS):.1%}",
        "The same, while a run waits": f"{used_while_queued / NODES / time_queued:.1%}",
        f"Wait of runs of {LARGE} nodes or more, median and longest": hours(large),
        "Wait of all runs, median and longest": hours(waits),
        "Loans taken back, and those before a step": f"{len(cut_short)}, {wasted}",
        "Started by the time first told, or a tenth of the wait later": f"{in_time / len(told):.0%}"
        if told
        else "",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--days", type=float, default=120)
    options = parser.parse_args()
    strict, lending = (
        Replay(list(trace(options.seed, options.days)), lends=lends).run() for lends in (False, True)
    )
    print(f"{len(strict.runs)} runs in {options.days:g} days\n")
    print("| | Strict order | With lending |\n|---|---|---|")
    before, after = (figures(replay, options.days * DAY) for replay in (strict, lending))
    for name in before:
        print(f"| {name} | {before[name]} | {after[name]} |")
    delays = [
        (one.served or 0) - (other.served or 0) for one, other in zip(lending.runs, strict.runs, strict=True)
    ]
    print(f"\nThe most that lending has delayed any run: {max(delays):.0f} s")


if __name__ == "__main__":
    main()
