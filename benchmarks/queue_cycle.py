"""The processor time of the queue's cycles while recipes arrive one by one, and then at rest."""

import argparse
import time
from dataclasses import replace
from datetime import timedelta
from random import Random

from kubetron.controller.queue.capacity import Capacity
from kubetron.controller.queue.scheduling_cycle import QueueSnapshot, SchedulingCycle
from kubetron.controller.queue.types import BoundNodes, QueueEntry, Reservation, RunTiming
from kubetron.manifests.render import pod_spec
from kubetron.objects.pod import PodUsage
from kubetron.placement.demand import Demand
from kubetron.recipe.launch import Owner
from kubetron.report import now
from tests.support.placement import TOPOLOGY, cluster_of
from tests.support.recipes import launch_of

SIZES = (2, 4, 8, 16, 32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", type=int, default=900)
    parser.add_argument("--batch", type=int, default=10, help="recipes that arrive between two cycles")
    options = parser.parse_args()
    random, clock, capacity = Random(0), now(), Capacity()
    nodes = cluster_of([[25] * 20] * 10).nodes
    usage = [PodUsage(node.name, {"cpu": 100, "pods": 1000}) for node in nodes for _ in range(10)]
    launches = [
        launch_of({"preset": "llama3_8b", "resources": {"nodes": size}}, {"topology": TOPOLOGY})
        for size in SIZES
    ]
    entries: dict[str, QueueEntry] = {}
    reservations: dict[str, Reservation] = {}
    bound: dict[str, BoundNodes] = {}

    def cycle(kept: Capacity) -> float:
        nonlocal reservations
        snapshot = QueueSnapshot(nodes, list(usage), entries, reservations, bound, now=clock)
        began = time.process_time()
        reservations = SchedulingCycle(snapshot, kept).run().reservations
        seconds = time.process_time() - began
        for uid in reservations.keys() - bound.keys():
            entries[uid], held = replace(entries[uid], has_workload=True), reservations[uid]
            bound[uid] = dict(enumerate(held.nodes))
            usage.extend(PodUsage(node, held.requests, uid, is_lasting=False) for node in held.nodes)
        return seconds

    arriving = 0.0
    for number in range(1, options.recipes + 1):
        launch, owner = random.choice(launches), Owner(name=f"r{number}", namespace="team", uid=str(number))
        demand = Demand.of(launch.recipe, pod_spec(launch), launch.levels)
        since, timing = clock + timedelta(seconds=number), RunTiming(random.uniform(3600, 86_400))
        entries[owner.uid] = QueueEntry(owner, launch.hash, demand, "", 0, since, timing=timing)
        if number % options.batch == 0:
            arriving += cycle(capacity)
    cycle(capacity)
    print(f"{len(reservations)} placed and {len(entries) - len(reservations)} waiting in {arriving:.1f} s")
    usage.pop(0)
    print(f"A cycle after one other pod has gone: {1000 * cycle(capacity):.0f} ms")
    print(f"The same with nothing kept from the last cycle: {1000 * cycle(Capacity()):.0f} ms")


if __name__ == "__main__":
    main()
