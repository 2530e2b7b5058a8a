"""The test cluster's real nodes, and the ways to break them."""

from contextlib import contextmanager, suppress
from pathlib import Path

from kubernetes.client import ApiException
from urllib3.exceptions import HTTPError

from tests.support import api, markers
from tests.support.cluster import ROLE_LABEL, command, kubectl
from tests.support.recipes import ROOT
from tests.support.waiting import wait_for

CLUSTER = ROOT / "hack" / "cluster.sh"
ON_BREAKABLE_NODES = {"spec": {"nodeSelector": {ROLE_LABEL: "breakable"}}}
"""A podTemplate for the nodes that a test may break, which hold no other test's pods."""


def breakable_nodes():
    return [node["metadata"]["name"] for node in api.list_all("nodes", labels=f"{ROLE_LABEL}=breakable")]


def _require_breakable(node):
    markers.require(markers.breaks_nodes)
    assert node in breakable_nodes(), f"{node} holds other pods; give the run ON_BREAKABLE_NODES"


def switch(part, node, position):
    """`part` is `kubelet`, `network` or `power`, and `position` is `on` or `off`."""
    _require_breakable(node)
    command(CLUSTER, part, node, position)


def is_usable(node):
    body = api.get("nodes", node)
    is_ready = any(
        (each["type"], each["status"]) == ("Ready", "True") for each in body["status"]["conditions"]
    )
    if is_ready and not body["spec"].get("taints"):
        # The API server reaches the kubelet for this, so a stale Ready does not pass.
        with suppress(ApiException, HTTPError):
            return api.request("GET", f"/api/v1/nodes/{node}/proxy/healthz", timeout=3) == b"ok"
    return False


@contextmanager
def switched_off(part, node):
    """On leaving it is switched on again. `wait_for_recovery` waits until it is ready."""
    switch(part, node, "off")
    try:
        yield
    finally:
        switch(part, node, "on")


def wait_for_recovery():
    """Until every breakable node is whole and ready."""
    broken = set(breakable_nodes())

    def are_all_back():
        broken.difference_update([node for node in broken if is_usable(node)])
        return not broken

    wait_for(are_all_back, 180, interval=0.5, describe=lambda: f"{broken} did not come back")


@contextmanager
def drained(node):
    _require_breakable(node)
    try:
        kubectl("drain", node, "--ignore-daemonsets", "--delete-emptydir-data", "--timeout=180s")
        yield
    finally:
        kubectl("uncordon", node)


@contextmanager
def labelled(labels_by_node):
    """Gives real nodes labels, such as their racks, for a while."""
    markers.require(markers.breaks_nodes)
    try:
        for node, labels in labels_by_node.items():
            api.patch("nodes", node, {"metadata": {"labels": labels}})
        yield
    finally:
        for node, labels in labels_by_node.items():
            api.patch("nodes", node, {"metadata": {"labels": dict.fromkeys(labels)}})


def processes_of(pod):
    """Their names, as this machine sees them, whatever has become of the pod's kubelet or network."""
    uid, names = pod["metadata"]["uid"], []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if uid in (process / "cgroup").read_text().replace("_", "-"):  # systemd's names have underscores
                names.append((process / "comm").read_text().strip())
    return [name for name in names if name != "pause"]


def signal_worker(pod, rank, signal):
    """Returns the Unix time at which the signal, such as `KILL` or `STOP`, was sent."""
    metadata = pod["metadata"]
    return float(
        command(CLUSTER, "signal", metadata["namespace"], metadata["name"], str(rank), signal).stdout
    )
