"""Node objects with no kubelet, for a large cluster around the real API server, controllers and scheduler.

Pods bind to them and stay Pending. A thread does the rest of what the control plane expects of a kubelet.
"""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

from kubernetes import client, config

from tests.support import markers
from tests.support.cluster import ROLE_LABEL

SELECTOR = f"{ROLE_LABEL}=hollow"
ON_HOLLOW_NODES = {
    "spec": {
        "nodeSelector": {ROLE_LABEL: "hollow"},
        "tolerations": [{"key": ROLE_LABEL, "value": "hollow", "effect": "NoSchedule"}],
    }
}
"""A podTemplate for these nodes. A pod without it never lands on one."""

CAPACITY = {"cpu": "128", "memory": "2Ti", "ephemeral-storage": "4Ti", "pods": "110", "nvidia.com/gpu": "8"}
LEASE_NAMESPACE = "kube-node-lease"
RENEWAL_SECONDS = 20  # a node that is silent for 50 s turns NotReady
CONNECTIONS = 4
RAW = {"_preload_content": False}  # the client's models cost more time than the server does


def hollow_node(name, labels=None, capacity=None):
    resources = CAPACITY | (capacity or {})
    labels = {"kubernetes.io/hostname": name, ROLE_LABEL: "hollow", **(labels or {})}
    return {
        "metadata": {"name": name, "labels": labels},
        "spec": {"taints": ON_HOLLOW_NODES["spec"]["tolerations"][:]},
        "status": {
            "capacity": resources,
            "allocatable": resources,
            "conditions": [{"type": "Ready", "status": "True"}],
        },
    }


@contextmanager
def hollow_nodes(nodes):
    """Takes those of `hollow_node`. It gives a function that adds one more.

    On leaving, it removes them with their pods: delete your runs first.
    """
    markers.require(markers.adds_nodes)
    with config.new_client_from_config() as api:
        kubelets = _Kubelets(api, [node["metadata"]["name"] for node in nodes])
        try:
            kubelets.start()  # on a slow machine the first nodes would fall silent before the last had come
            with ThreadPoolExecutor(CONNECTIONS) as pool:
                list(pool.map(kubelets.register, nodes))
            yield kubelets.add
        finally:
            kubelets.remove()


class _Kubelets(threading.Thread):
    def __init__(self, api, names):
        super().__init__(daemon=True)
        self._core, self._leases = client.CoreV1Api(api), client.CoordinationV1Api(api)
        self._names, self._removed = names, threading.Event()
        self._renewed = {}

    def register(self, node):
        self._renew(node["metadata"]["name"])  # the controller may remember a silent node of this name
        self._core.create_node(node, **RAW).read()

    def add(self, node):
        self._names.append(node["metadata"]["name"])
        self.register(node)

    def run(self):
        while not self._removed.wait(1):
            due = time.monotonic() - RENEWAL_SECONDS
            with ThreadPoolExecutor(CONNECTIONS) as pool:
                list(pool.map(self._renew, [name for name, at in self._renewed.copy().items() if at < due]))
            for pod in self._pods():
                if "deletionTimestamp" in pod["metadata"]:
                    self._finish(pod)

    def remove(self):
        self._removed.set()
        if self.is_alive():
            self.join()
        self._core.delete_collection_node(label_selector=SELECTOR, **RAW).read()
        self._leases.delete_collection_namespaced_lease(
            LEASE_NAMESPACE, label_selector=SELECTOR, **RAW
        ).read()
        for pod in self._pods():
            self._finish(pod)

    def _renew(self, name):
        self._renewed[name] = time.monotonic()
        lease = {
            "metadata": {"name": name, "labels": {ROLE_LABEL: "hollow"}},
            "spec": {"renewTime": datetime.now(UTC).isoformat(timespec="microseconds")},
        }
        try:
            self._leases.patch_namespaced_lease(name, LEASE_NAMESPACE, lease, **RAW).read()
        except client.ApiException as error:
            if error.status != 404:
                raise
            self._leases.create_namespaced_lease(LEASE_NAMESPACE, lease, **RAW).read()

    def _pods(self):
        bound = "status.phase=Pending,spec.nodeName!="
        found = self._core.list_pod_for_all_namespaces(field_selector=bound, resource_version="0", **RAW)
        names = set(self._names)
        return [pod for pod in json.loads(found.read())["items"] if pod["spec"]["nodeName"] in names]

    def _finish(self, pod):
        """As a kubelet does: the Job controller replaces a pod only once it has failed."""
        name, namespace, uid = (pod["metadata"][key] for key in ("name", "namespace", "uid"))
        with suppress(client.ApiException):  # it is gone already, or its name is another pod's by now
            failed = {"metadata": {"uid": uid}, "status": {"phase": "Failed"}}
            self._core.patch_namespaced_pod_status(name, namespace, failed, **RAW).read()
            at_once = {"gracePeriodSeconds": 0, "preconditions": {"uid": uid}}
            self._core.delete_namespaced_pod(name, namespace, body=at_once, **RAW).read()
