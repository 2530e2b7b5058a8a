"""Seeded days of a small cluster, with priorities, loans, quotas, pools, lost nodes and suspensions together.

A tick is a minute, which is also how long a save takes. Only the pods and the clock are simulated.
"""

from collections import Counter
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache
from random import Random

import pytest

from kubetron.controller.queue.capacity import Capacity
from kubetron.controller.queue.quotas import ChargedRun, QuotaLedger
from kubetron.controller.queue.scheduling_cycle import QueueSnapshot, SchedulingCycle
from kubetron.controller.queue.types import QueueEntry, RunTiming
from kubetron.objects.pod import PodUsage
from kubetron.objects.quota import Quota, QuotaCharge
from kubetron.placement.solver import find_shortage
from kubetron.recipe.launch import Owner
from tests.unit.controller.queues import GPU, node, queue_entry
from tests.unit.controller.runs import START

NODES = ("a1", "a2", "a3", "a4", "b1", "b2")
QUOTAS = {"red": 24, "blue": 32}  # green has none
SHAPES = [
    (1, 2, None),
    (1, 4, None),
    (1, 8, None),
    (1, 8, "b"),
    (2, 8, "a"),
    (2, 8, None),
    (3, 8, None),
    (5, 8, None),
]
ARRIVALS, TICKS = 40, 600


@cache
def shaped(pods, gpus, rack):
    spec = rack and {"podTemplate": {"spec": {"nodeSelector": {"rack": rack}}}}
    return queue_entry("run", pods, gpus=gpus, spec=spec)


@dataclass
class SimulatedRun:
    entry: QueueEntry
    left: int
    pods: dict | None = None
    """The node of each pod index, while it has a workload."""
    is_saving: bool = False
    resumes: int = 0

    @property
    def gpus(self):
        return self.entry.demand.requests[GPU]


class Simulation:
    def __init__(self, seed):
        self.random, self.tick, self.capacity = Random(seed), 0, Capacity()
        self.nodes = {name: node(name) for name in NODES}
        self.runs, self.reservations, self.repaired_at = {}, {}, {}
        self.owed, self.seen = set(), Counter()

    def run(self):
        for self.tick in range(TICKS):
            self.move_pods()
            is_disturbed = self.tick < ARRIVALS and self.disturb()
            self.settle()
            self.check_room()
            self.check_first_in_line()
            for uid in () if is_disturbed else self.owed_before:
                is_served = uid not in self.runs or self.results[uid].nodes
                assert is_served or uid in self.stopped, f"runs have stopped for {uid} in vain"
            if self.tick >= ARRIVALS and not self.runs:
                return self.seen
        raise AssertionError(f"{sorted(self.runs)} have starved")

    def move_pods(self):
        self.owed_before, self.owed, self.stopped = self.owed, set(), set()
        for uid, run in list(self.runs.items()):
            if run.is_saving:
                run.pods, run.is_saving = None, False
                if run.resumes > self.tick:
                    self.reservations.pop(uid, None)
            elif run.pods and len(run.pods) == run.entry.demand.pods:
                run.left -= 1
            if not run.left:
                del self.runs[uid], self.reservations[uid]
        for name in [name for name, tick in self.repaired_at.items() if tick == self.tick]:
            self.nodes[name] = node(name)

    def disturb(self):
        """Adds a run. Returns whether something has happened that may upset a preemptor's plan."""
        random, uid = self.random, f"r{self.tick}"
        entry = replace(
            shaped(*random.choice(SHAPES)),
            owner=Owner(name=uid, namespace=random.choice([*QUOTAS, "green"]), uid=uid),
            priority=random.choice([0, 0, 0, 1, 2]),
            may_preempt=random.random() < 0.8,
            since=START + timedelta(minutes=self.tick),
        )
        run = SimulatedRun(entry, random.randint(2, 12))
        if run.gpus * entry.demand.pods <= 1000 * QUOTAS.get(entry.owner.namespace, 99):
            self.runs[uid] = run
        live = [run for run in self.runs.values() if run.pods]
        if live and random.random() < 0.1:
            run = random.choice(live)
            run.is_saving, run.resumes = True, self.tick + 3
            return True
        if random.random() < 0.1:
            name = random.choice(sorted(self.nodes))
            del self.nodes[name]
            self.repaired_at[name] = self.tick + 4
            for run in live:
                run.pods = {index: on for index, on in run.pods.items() if on != name}
            return True
        return entry.priority > 0

    def settle(self):
        """Runs cycles until one changes nothing, which must be soon, or the operator would write for ever."""
        for _ in range(6):
            before = dict(self.reservations), [(run.pods, run.is_saving) for run in self.runs.values()]
            self.cycle()
            if before == (self.reservations, [(run.pods, run.is_saving) for run in self.runs.values()]):
                return
        raise AssertionError("the cycles do not settle")

    def cycle(self):
        snapshot = self.snapshot()
        cycle = SchedulingCycle(snapshot, self.capacity).run()
        self.reservations, self.results = cycle.reservations, cycle.results
        for uid, victims in cycle.victims.items():
            self.owed.add(uid)
            self.stopped.update(victims)
            self.owed.difference_update(victims)
            for victim in victims:
                mine, theirs = self.runs[uid].entry, self.runs[victim].entry
                is_loan = self.reservations[victim].is_borrowed and theirs.priority <= mine.priority
                assert is_loan or mine.outranks(theirs), f"{uid} may not stop {victim}"
                self.seen["reclaimed" if self.reservations[victim].is_borrowed else "preempted"] += 1
        for uid, result in cycle.results.items():
            run, why = self.runs[uid], result.wait_reason
            assert not (why and "please report" in why.message), why
            if why is None and not run.is_saving:
                run.pods = dict(enumerate(result.nodes))
            elif why and run.pods is not None and (why.reason == "Preempted" or not run.pods):
                run.is_saving = True
            self.seen[why and why.reason] += 1

    def snapshot(self):
        now, entries, usage, charged = START + timedelta(minutes=self.tick), {}, [], {}
        for uid, run in self.runs.items():
            pods, owner = run.pods or {}, run.entry.owner
            usage += [
                PodUsage(name, run.entry.demand.requests, uid, is_lasting=False) for name in pods.values()
            ]
            charge = QuotaCharge(run.entry.demand.pods, {GPU: run.gpus})
            charged[uid] = ChargedRun(owner.namespace, charge, pods_made=len(pods))
            ends_at = now + timedelta(minutes=run.left) if pods else None
            if run.resumes <= self.tick:
                timing = RunTiming(60 * run.left, ends_at, restart_seconds=60)
                entries[uid] = replace(run.entry, has_workload=run.pods is not None, timing=timing)
        used = self.gpus_in_use(lambda run, _: run.entry.owner.namespace)
        quotas = {
            team: [Quota("gpus", {GPU: 1000 * most}, {GPU: used[team]})] for team, most in QUOTAS.items()
        }
        return QueueSnapshot(
            [self.nodes[name] for name in sorted(self.nodes)],
            usage,
            entries,
            self.reservations,
            {uid: self.runs[uid].pods or {} for uid in entries},
            QuotaLedger(quotas, charged),
            stopping=frozenset(self.reservations.keys() - entries.keys()),
            now=now,
        )

    def gpus_in_use(self, key):
        used = Counter()
        for run in self.runs.values():
            for name in (run.pods or {}).values():
                used[key(run, name)] += run.gpus
        return used

    def check_first_in_line(self):
        """If only borrowers keep it out, they must have been told, so that it starts after one save."""
        entries = sorted((result.entry for result in self.results.values()), key=lambda entry: entry.sort_key)
        live = {uid: run for uid, run in self.runs.items() if run.pods is not None}
        if any(run.is_saving or self.results[uid].wait_reason for uid, run in live.items()):
            return
        for place, entry in enumerate(entries):
            why = self.results[entry.owner.uid].wait_reason
            if why and why.reason in ("WaitingForNodes", "WaitingInLine"):
                behind = [other.owner.uid for other in entries[place:]]
                lent = [uid for uid in behind if self.results[uid].is_borrowing]
                assert find_shortage(entry.demand, self.capacity.without(lent)), f"{entry.owner.uid} is late"
                self.seen["first"] += 1
                return

    def check_room(self):
        assert max(self.gpus_in_use(lambda _, name: name).values(), default=0) <= 8000
        used = self.gpus_in_use(lambda run, _: run.entry.owner.namespace)
        assert all(used[team] <= 1000 * most for team, most in QUOTAS.items())


@pytest.mark.parametrize("seed", [0, 1, 2, 6, 12, 28])
def test_nothing_is_given_twice_nobody_stops_in_vain_and_every_run_ends(seed):
    seen = Simulation(seed).run()
    assert all(seen[what] for what in ("OverQuota", "first", "reclaimed"))
