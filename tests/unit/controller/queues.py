"""Nodes and entries for the queue's tests."""

from datetime import timedelta

from kubetron.controller.queue.scheduling_cycle import QueueSnapshot, SchedulingCycle
from kubetron.controller.queue.types import QueueEntry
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


class Queue:
    """Feeds each cycle's reservations into the next."""

    def __init__(self, names):
        self.nodes = {name: node(name) for name in names.split()}
        self.foreign_pods, self.reservations, self.bound_nodes = [], {}, {}

    def run_cycle(self, *entries):
        own = [
            PodUsage(name, self.reservations[uid].requests, uid, is_lasting=False)
            for uid, bound_nodes in self.bound_nodes.items()
            for name in bound_nodes.values()
        ]
        by_uid = {entry.owner.uid: entry for entry in entries}
        nodes = [self.nodes[name] for name in sorted(self.nodes)]
        cycle = SchedulingCycle(
            QueueSnapshot(nodes, self.foreign_pods + own, by_uid, self.reservations, self.bound_nodes)
        ).run()
        self.reservations = cycle.reservations
        return cycle.results

    def bind(self, uid):
        self.bound_nodes[uid] = dict(enumerate(self.reservations[uid].nodes))
        return self.reservations[uid].nodes

    def end(self, uid):
        del self.reservations[uid]
        self.bound_nodes.pop(uid, None)
