"""Pods come late, are taken away or freeze."""

import json
import time
from contextlib import contextmanager

from tests.support.cluster import node_of, uids
from tests.support.endless_run import NODE_LOSS_SECONDS, EndlessRun
from tests.support.faults import survive, survived
from tests.support.markers import breaks_nodes
from tests.support.nodes import ON_BREAKABLE_NODES


@contextmanager
def pod_0_without_a_name(namespace):
    def select(**labels):
        patch = json.dumps({"spec": {"selector": labels}})
        namespace.kubectl("patch", "service", "first-leader", "--patch", patch)

    select(absent="true")
    yield
    select(absent=None)


@breaks_nodes
def test_a_late_pod_0_evictions_and_a_drain_cost_no_restart_and_no_step(namespace, backend, assert_unbroken):
    """With no restart to spend, any that was charged would fail the run."""
    run = EndlessRun(
        namespace,
        scheduling={"backend": backend},
        recovery={"maxRestarts": 0},
        podTemplate=ON_BREAKABLE_NODES,
    )
    run.inject("hold-pod-0")
    run.start().wait(lambda: [pod["status"]["phase"] for pod in run.pods] == ["Running"] * 2)
    leader, follower = run.gang
    with pod_0_without_a_name(namespace):
        time.sleep(1.5 * NODE_LOSS_SECONDS)
        run.clear("hold-pod-0")
        assert uids(run.advance().gang) == uids([leader, follower])

    survive(run, "a pod is evicted", 1)
    stayed, follower = run.gang
    assert uids([stayed]) == uids([leader])

    with survived(run, "a node is drained", 0):
        moved, stayed = run.gang
        assert node_of(moved) != node_of(leader)
        assert uids([stayed]) == uids([follower])

    survive(run, "a pod gets SIGTERM", 1)
    run.wait_for_condition("Running")
    assert (run.restarts["count"], run.restarts["lostSteps"], run.repeated_steps) == (0, 0, 0)
    assert ("Normal", "Completed") not in run.events

    survive(run, "a pod is evicted and dies unsaved", 1)
    run.wait_for_condition("Running")
    assert uids(run.gang[:1]) == uids([moved])
    assert set(run.restarts["byCause"]) <= {"Interrupted"}
    assert_unbroken(run)


def test_a_frozen_launcher_with_no_peer_is_replaced_and_the_run_resumes(namespace):
    run = EndlessRun(
        namespace,
        resources={"nodes": 1},
        recovery={"stallSeconds": 30, "maxRestarts": 1},
        podTemplate={"spec": {"terminationGracePeriodSeconds": 5}},
    )
    run.inject("launcher")
    frozen_at = run.start().advance(30).step
    with run.restarting():
        run.clear("launcher")
    run.wait(lambda: run.restarts["byCause"] == {"PodLost": 1})
    run.wait_for_condition("Running")
    assert run.repeated_steps < frozen_at
