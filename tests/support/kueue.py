"""A queue of the real Kueue, with the topology of `racks`."""

from contextlib import contextmanager

import pytest

from tests.support import api
from tests.support.cluster import ROLE_LABEL, Run
from tests.support.racks import RACK, SPINE
from tests.support.recipes import resource

QUEUE_LABEL = "kueue.x-k8s.io/queue-name"


def has_kueue():
    return api.exists("customresourcedefinitions", "workloads.kueue.x-k8s.io")


def _kueue(kind, name, **fields):
    return {"apiVersion": "kueue.x-k8s.io/v1beta2", "kind": kind, "metadata": {"name": name}, **fields}


@contextmanager
def kueue_queue(namespace, gpus, role="hollow"):
    """Its priority class, which has the namespace's name, preempts."""
    if not has_kueue():
        pytest.skip("the cluster has no Kueue")
    name = namespace.name
    levels = [{"nodeLabel": label} for label in (SPINE, RACK, "kubernetes.io/hostname")]
    quota = {"name": name, "resources": [{"name": "nvidia.com/gpu", "nominalQuota": gpus}]}
    queue = {
        "namespaceSelector": {},
        "preemption": {"withinClusterQueue": "LowerPriority"},
        "resourceGroups": [{"coveredResources": ["nvidia.com/gpu"], "flavors": [quota]}],
    }
    items = [
        _kueue("Topology", name, spec={"levels": levels}),
        _kueue("ResourceFlavor", name, spec={"nodeLabels": {ROLE_LABEL: role}, "topologyName": name}),
        _kueue("ClusterQueue", name, spec=queue),
        _kueue("LocalQueue", "team", spec={"clusterQueue": name}),
        _kueue("WorkloadPriorityClass", name, value=1000),
    ]
    objects = {"apiVersion": "v1", "kind": "List", "items": items}
    namespace.apply(objects)
    try:
        yield
    finally:
        namespace.kubectl("delete", "--wait=false", "-f", "-", stdin=objects)


def submit_to_kueue(namespace, spec, name="first", *, preempts=False):
    labels = {QUEUE_LABEL: "team"} | ({"kueue.x-k8s.io/priority-class": namespace.name} if preempts else {})
    namespace.apply(resource(spec, name) | {"metadata": {"name": name, "labels": labels}})
    return Run(namespace, name)
