import pytest

from kubetron.placement.cluster import Node, pod_requests
from kubetron.recipe.quantities import thousandths
from tests.support.placement import node_body


def asking(cpu, **more):
    return {"resources": {"requests": {"cpu": cpu}}, **more}


def sidecar(cpu):
    return asking(cpu, restartPolicy="Always")


@pytest.mark.parametrize(
    ("quantity", "amount"),
    [
        ("8", 8000),
        ("250m", 250),
        (".5", 500),
        ("1.5Gi", 1536 * 2**20 * 1000),
        ("1k", 10**6),
        ("1E", 10**21),
        ("1e3", 10**6),
        ("100n", 1),
    ],
)
def test_quantities_are_read_as_kubernetes_does(quantity, amount):
    assert thousandths(quantity) == amount


@pytest.mark.parametrize("quantity", ["", "8 GB", "1gi", "-1", "1e999999"])
def test_what_is_no_quantity_is_refused(quantity):
    with pytest.raises(ValueError, match="is not a quantity"):
        thousandths(quantity)


@pytest.mark.parametrize(
    ("spec", "cpus"),
    [
        ({"containers": [asking(1), asking("2")]}, 3),
        ({"containers": [{"resources": {"limits": {"cpu": 4}}}]}, 4),
        ({"containers": [{"resources": {"limits": {"cpu": 4}, "requests": {"cpu": 1}}}]}, 1),
        ({"containers": [{"resources": {"limits": {"cpu": 4}, "requests": {"cpu": 0}}}]}, 0),
        ({"initContainers": [asking(5), asking(4)], "containers": [asking(1)]}, 5),
        ({"initContainers": [sidecar(2)], "containers": [asking(1)]}, 3),
        ({"initContainers": [sidecar(2), asking(5)], "containers": [asking(1)]}, 7),
        ({"initContainers": [asking(5), sidecar(2)], "containers": [asking(1)]}, 5),
        ({"containers": [asking(1)], "overhead": {"cpu": 1}}, 2),
        ({"containers": [asking(1)], "resources": {"requests": {"cpu": 6}}}, 6),
        ({"containers": [asking(1)], "resources": {"limits": {"cpu": 6}}}, 1),
        ({"containers": [{}], "resources": {"limits": {"cpu": 6}}}, 6),
    ],
)
def test_a_pod_requests_what_the_scheduler_sets_aside(spec, cpus):
    assert pod_requests(spec) == {"pods": 1000} | ({"cpu": cpus * 1000} if cpus else {})


def test_only_ports_of_the_host_are_a_resource():
    spec = {
        "containers": [
            {"ports": [{"containerPort": 80}, {"containerPort": 53, "hostPort": 53, "protocol": "UDP"}]}
        ]
    }
    assert set(pod_requests(spec)) == {"pods", "host port 53/UDP"}
    assert set(pod_requests(spec | {"hostNetwork": True})) == {"pods", "host port 53/UDP", "host port 80/TCP"}


def test_a_heartbeat_leaves_a_node_equal():
    before, after = (
        node_body("n", taints=[{"key": "a", "effect": "NoExecute", "timeAdded": at}]) for at in "12"
    )
    after["status"]["conditions"][0]["lastHeartbeatTime"] = "2026-01-01T00:00:00Z"
    after["metadata"]["resourceVersion"] = "7"
    assert Node.of(before) == Node.of(after)
