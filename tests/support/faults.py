"""The faults for one pod of an EndlessRun that has one worker in each.

Each is a context: the fault has struck on entering, and what it broke in the cluster is mended on leaving.
"""

from contextlib import contextmanager
from functools import partial

from tests.support.cluster import node_of, pod_index
from tests.support.nodes import drained, signal_worker, switched_off


@contextmanager
def signalled(signal, run, pod):
    signal_worker(pod, pod_index(pod), signal)
    yield


@contextmanager
def injected(fault, run, pod):
    run.inject(f"rank-{pod_index(pod)}", fault)
    yield


def evict(run, pod):
    name, namespace = pod["metadata"]["name"], run.namespace.name
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    path = f"/api/v1/namespaces/{namespace}/pods/{name}/eviction"
    run.namespace.kubectl("create", "--raw", path, "-f", "-", stdin=eviction)


@contextmanager
def evicted(run, pod):
    evict(run, pod)
    yield


@contextmanager
def deleted(run, pod):
    run.namespace.kubectl("delete", "pod", pod["metadata"]["name"], "--wait=false")
    yield


@contextmanager
def terminated(run, pod):
    """To every process of the pod, as from a node that shuts down. The API server is told nothing."""
    run.namespace.kubectl("exec", pod["metadata"]["name"], "--", "sh", "-c", "kill -s TERM -- 1 -1")
    yield


@contextmanager
def evicted_and_killed(run, pod):
    """The worker dies before it can save, so the others learn of it by an error of their own."""
    signal_worker(pod, pod_index(pod), "STOP")
    evict(run, pod)
    signal_worker(pod, pod_index(pod), "KILL")
    yield


FAULTS = {
    "a worker is killed": partial(signalled, "KILL"),
    "a worker freezes": partial(signalled, "STOP"),
    "a worker raises an error": partial(injected, "raise"),
    "a worker hangs and logs": partial(injected, "hang"),
    "a pod is deleted": deleted,
    "a pod is evicted": evicted,
    "a pod gets SIGTERM": terminated,
    "a pod is evicted and dies unsaved": evicted_and_killed,
    "a node is drained": lambda run, pod: drained(node_of(pod)),
    "a node dies": lambda run, pod: switched_off("power", node_of(pod)),
    "a node is cut off": lambda run, pod: switched_off("network", node_of(pod)),
    "a kubelet stops": lambda run, pod: switched_off("kubelet", node_of(pod)),
}


@contextmanager
def survived(run, fault, index):
    """Gives the pod that was struck, once the run is past the fault and before the cluster is mended."""
    run.wait_for_condition("Running")
    pod, generation = run.gang[index], run.generation
    with FAULTS[fault](run, pod):
        run.wait_for_restart(generation)
        yield pod


def survive(run, fault, index):
    with survived(run, fault, index) as pod:
        return pod
