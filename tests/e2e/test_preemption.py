"""Runs that give their nodes to others, and go on later."""

import pytest

from tests.support.cluster import ROLE_LABEL, kubectl
from tests.support.endless_run import EndlessRun
from tests.support.markers import breaks_nodes
from tests.support.nodes import breakable_nodes
from tests.support.racks import wait_for_nodes

pytestmark = breaks_nodes  # they take all of a node's GPUs


@pytest.fixture
def urgent_class(namespace):
    kubectl("create", "priorityclass", namespace.name, "--value=1000")
    yield namespace.name
    kubectl("delete", "priorityclass", namespace.name)


def on_one_node(namespace, name, pods, gpus, **pod):
    """Each pod has one worker, takes that many of the node's eight GPUs, and has too short a grace period."""
    spec = {
        "nodeSelector": {"kubernetes.io/hostname": breakable_nodes()[0], ROLE_LABEL: "breakable"},
        "containers": [{"name": "trainer", "resources": {"limits": {"nvidia.com/gpu": gpus}}}],
        "terminationGracePeriodSeconds": 0,
    }
    return EndlessRun(
        namespace,
        name,
        resources={"nodes": pods},
        recovery={"maxRestarts": 0},
        podTemplate={"spec": spec | pod},
    )


def idling(namespace, name, gpus, **pod):
    run = on_one_node(namespace, name, 1, gpus, **pod)
    run.inject("hold-pod-0")
    return run.start()


def gives_way(run, other, why):
    """Checks that it has saved its last step for the other, and goes on from there once that has gone."""
    wait_for_nodes(other, 1)
    assert run.live_pods == []
    run.wait(lambda: run.status["phase"] == "Queued" and "number 1 in line" in run.status["message"])
    assert why in run.status["message"]
    assert other.name not in str(run.status)
    assert run.status["checkpoint"]["step"] == run.step
    with run.restarting():
        run.namespace.kubectl("delete", "ktr", other.name)
    run.wait_for_condition("Running")
    assert (run.restarts["count"], run.restarts["lostSteps"], run.repeated_steps) == (0, 0, 0)
    assert ("Normal", "Preempted") in run.events
    assert "queue" not in run.status


@pytest.mark.long
def test_a_preempted_run_ends_with_the_losses_of_an_unbroken_one(namespace, urgent_class, assert_unbroken):
    run = on_one_node(namespace, "first", 2, 4).start().advance()
    gives_way(run, idling(namespace, "hurried", 8, priorityClassName=urgent_class), "higher priority")
    assert_unbroken(run)


@pytest.mark.long
def test_a_run_that_borrowed_idle_gpus_ends_with_the_losses_of_an_unbroken_one(namespace, assert_unbroken):
    wait_for_nodes(idling(namespace, "early", 4), 1)
    large = idling(namespace, "eight", 8)
    large.wait_for_condition("Scheduled", "False", "WaitingForNodes")
    run = on_one_node(namespace, "first", 2, 2).start().advance()
    assert run.status["queue"] == {"borrowing": True}
    namespace.kubectl("delete", "ktr", "early")
    gives_way(run, large, "that it borrowed")
    assert_unbroken(run)
