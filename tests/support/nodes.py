"""The test cluster's real nodes, and the ways to break them."""

import json
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.cluster import ROLE_LABEL, command, kubectl
from tests.support.recipes import ROOT
from tests.support.waiting import wait_for

CLUSTER = ROOT / "hack" / "cluster.sh"
ON_BREAKABLE_NODES = {"spec": {"nodeSelector": {ROLE_LABEL: "breakable"}}}
"""A podTemplate that keeps a run off the operator's node."""


def breakable_nodes():
    found = kubectl("get", "nodes", f"--selector={ROLE_LABEL}=breakable", "-o", "json").stdout
    return [node["metadata"]["name"] for node in json.loads(found)["items"]]


def switch(part, node, position):
    """`part` is `kubelet`, `network` or `power`, and `position` is `on` or `off`."""
    command(CLUSTER, part, node, position)


def is_usable(node):
    body = json.loads(kubectl("get", "node", node, "-o", "json").stdout)
    is_ready = any(
        (each["type"], each["status"]) == ("Ready", "True") for each in body["status"]["conditions"]
    )
    # The API server reaches the kubelet for this, so a stale Ready does not pass.
    health = kubectl(
        "get", "--raw", f"/api/v1/nodes/{node}/proxy/healthz", "--request-timeout=3s", check=False
    )
    return is_ready and not body["spec"].get("taints") and health.returncode == 0


@contextmanager
def switched_off(part, node):
    """On leaving, the node is whole and ready again."""
    switch(part, node, "off")
    try:
        yield
    finally:
        switch(part, node, "on")
        wait_for(lambda: is_usable(node), 120, interval=0.5, describe=lambda: f"{node} did not come back")


@contextmanager
def drained(node):
    try:
        kubectl("drain", node, "--ignore-daemonsets", "--delete-emptydir-data", "--timeout=180s")
        yield
    finally:
        kubectl("uncordon", node)


@contextmanager
def labelled(labels_by_node):
    """Gives real nodes labels, such as their racks, for a while."""
    try:
        for node, labels in labels_by_node.items():
            kubectl(
                "label", "--overwrite", "node", node, *(f"{key}={value}" for key, value in labels.items())
            )
        yield
    finally:
        for node, labels in labels_by_node.items():
            kubectl("label", "node", node, *(f"{key}-" for key in labels))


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
