"""A queue of the real Kueue, with the topology of `racks`."""

import json
from contextlib import contextmanager

import pytest

from tests.support import api
from tests.support.cluster import ROLE_LABEL, Run, kubectl
from tests.support.racks import RACK, SPINE
from tests.support.recipes import resource

QUEUE_LABEL = "kueue.x-k8s.io/queue-name"


def has_kueue():
    return api.exists("customresourcedefinitions", "workloads.kueue.x-k8s.io")


def _kueue(kind, name, **fields):
    return {"apiVersion": "kueue.x-k8s.io/v1beta2", "kind": kind, "metadata": {"name": name}, **fields}


@contextmanager
def kueue_queue(namespace, gpus, role="hollow", queue_name="team", check=None):
    """Its priority class, which has the namespace's name, preempts. `check` names an admission check."""
    if not has_kueue():
        pytest.skip("the cluster has no Kueue")
    name = namespace.name
    levels = [{"nodeLabel": label} for label in (SPINE, RACK, "kubernetes.io/hostname")]
    amounts = {"nvidia.com/gpu": gpus, "cpu": "10k", "memory": "1Pi"}
    quota = {
        "name": name,
        "resources": [{"name": key, "nominalQuota": each} for key, each in amounts.items()],
    }
    queue = {
        "namespaceSelector": {},
        "preemption": {"withinClusterQueue": "LowerPriority"},
        "resourceGroups": [{"coveredResources": list(amounts), "flavors": [quota]}],
    }
    if check:
        queue["admissionChecksStrategy"] = {"admissionChecks": [{"name": check}]}
    items = [
        _kueue("Topology", name, spec={"levels": levels}),
        _kueue("ResourceFlavor", name, spec={"nodeLabels": {ROLE_LABEL: role}, "topologyName": name}),
        _kueue("ClusterQueue", name, spec=queue),
        _kueue("LocalQueue", queue_name, spec={"clusterQueue": name}),
        _kueue("WorkloadPriorityClass", name, value=1000),
    ]
    objects = {"apiVersion": "v1", "kind": "List", "items": items}
    namespace.apply(objects)
    try:
        yield
    finally:
        namespace.kubectl("delete", "--wait=false", "-f", "-", stdin=objects)


@contextmanager
def pending_check(namespace):
    """Gives the name of an admission check that is active, and that no controller ever passes."""
    name = namespace.name
    namespace.apply(_kueue("AdmissionCheck", name, spec={"controllerName": "test.kubetron.dev/nobody"}))
    active = {"type": "Active", "status": "True", "reason": "Active", "message": ""}
    patch = {"status": {"conditions": [active | {"lastTransitionTime": "2026-01-01T00:00:00Z"}]}}
    kubectl("patch", "admissioncheck", name, "--subresource=status", "--type=merge", "-p", json.dumps(patch))
    try:
        yield name
    finally:
        kubectl("delete", "admissioncheck", name, "--wait=false")


def submit_to_kueue(namespace, spec, name="first", *, preempts=False, annotations=None):
    labels = {QUEUE_LABEL: "team"} | ({"kueue.x-k8s.io/priority-class": namespace.name} if preempts else {})
    namespace.apply(
        resource(spec, name) | {"metadata": {"name": name, "labels": labels, "annotations": annotations}}
    )
    return Run(namespace, name)
