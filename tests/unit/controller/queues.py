"""Nodes and entries for the queue's tests."""

from dataclasses import replace
from datetime import timedelta

from kubetron.controller.queue.capacity import Capacity
from kubetron.controller.queue.scheduling_cycle import QueueSnapshot, SchedulingCycle
from kubetron.controller.queue.types import QueueEntry, Reservation, RunTiming
from kubetron.manifests.render import pod_spec
from kubetron.objects.pod import PodUsage
from kubetron.placement.cluster import Node
from kubetron.placement.demand import Demand
from kubetron.recipe.launch import Owner
from kubetron.recipe.merge import merge
from tests.support.recipes import launch_of, tiny
from tests.unit.controller.runs import START

GPU = "nvidia.com/gpu"
PROFILE = {"topology": [{"name": "rack", "nodeLabel": "rack"}]}


def node(name, *, is_cordoned=False, **labels):
    """In the rack that its name begins with."""
    status = {
        "allocatable": {GPU: "8", "cpu": "64", "memory": "1Ti", "pods": "110"},
        "conditions": [{"type": "Ready", "status": "True"}],
    }
    metadata = {"name": name, "labels": {"rack": name[0], "kubernetes.io/hostname": name} | labels}
    return Node.of({"metadata": metadata, "spec": {"unschedulable": is_cordoned}, "status": status})


def foreign_pod(node_name, gpus=8, **fields):
    return PodUsage(node_name, {GPU: 1000 * gpus, "pods": 1000}, **fields)


def queue_entry(name, nodes, *, gpus=8, age=0, priority=0, spec=None, **fields):
    resources = {"nodes": nodes, "devicesPerNode": gpus or 1, "resourceName": GPU if gpus else None}
    owner = Owner(name=name, namespace="team", uid=name)
    sized = tiny(resources=resources, training={"globalBatchSize": nodes * 8 * (gpus or 1)})
    launch = launch_of(merge(sized, spec or {}), PROFILE, owner)
    demand = Demand.of(launch.recipe, pod_spec(launch), launch.levels)
    return QueueEntry(owner, launch.hash, demand, "", priority, START - timedelta(minutes=age), **fields)


def ending_in(minutes, **fields):
    """The timing of a run that is on its nodes."""
    return RunTiming(60 * minutes, START + timedelta(minutes=minutes), **fields)


def reasons(results):
    return {uid: result.wait_reason and result.wait_reason.reason for uid, result in results.items()}


class Queue:
    """Feeds each cycle's reservations into the next."""

    def __init__(self, names):
        self.nodes = {name: node(name) for name in names.split()}
        self.foreign_pods, self.reservations, self.bound_nodes = [], {}, {}
        self._capacity = Capacity()

    def run_cycle(self, *entries, **fields):
        """It also checks that an operator that has just restarted would decide the same."""
        own = [
            PodUsage(name, self.reservations[uid].requests, uid, is_lasting=False)
            for uid, bound_nodes in self.bound_nodes.items()
            for name in bound_nodes.values()
        ]
        by_uid = {entry.owner.uid: entry for entry in entries}
        nodes, usage = [self.nodes[name] for name in sorted(self.nodes)], self.foreign_pods + own
        snapshot = QueueSnapshot(
            nodes, usage, by_uid, self.reservations, self.bound_nodes, now=START, **fields
        )
        cycle, afresh = SchedulingCycle(snapshot, self._capacity).run(), SchedulingCycle(snapshot).run()
        assert (cycle.results, cycle.reservations) == (afresh.results, afresh.reservations)
        self.reservations = cycle.reservations
        return cycle.results

    def bind(self, uid):
        self.bound_nodes[uid] = dict(enumerate(self.reservations[uid].nodes))
        return self.reservations[uid].nodes

    def start(self, entry, nodes, **fields):
        """Puts a run on those nodes. Returns its entry."""
        uid = entry.owner.uid
        self.reservations[uid] = Reservation(
            entry.owner, entry.launch_hash, tuple(nodes.split()), entry.demand.requests, **fields
        )
        self.bind(uid)
        return replace(entry, has_workload=True)

    def vacate(self, entry):
        """Has a preempted run's pods go. Returns its entry."""
        self.bound_nodes.pop(entry.owner.uid, None)
        return replace(entry, has_workload=False)

    def end(self, uid):
        del self.reservations[uid]
        self.bound_nodes.pop(uid, None)

    @property
    def preempted(self):
        return {uid for uid, reservation in self.reservations.items() if reservation.is_preempted}
