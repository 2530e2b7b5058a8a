"""A worker goes wrong, in a pod and on a node that stay up."""

import time

import pytest

from tests.support.cluster import node_of, operator_down, uids
from tests.support.endless_run import STEP_DELAY_SECONDS, EndlessRun
from tests.support.faults import survive
from tests.support.markers import exclusive
from tests.support.nodes import signal_worker

STALL_SECONDS = 12  # far more than a step takes on a busy machine


def counted(run, **by_cause):
    """The latest fault, once the status has exactly these counts."""
    run.wait(lambda: run.restarts["count"] >= sum(by_cause.values()))
    restarts = run.restarts
    assert (restarts["count"], restarts["byCause"]) == (sum(by_cause.values()), by_cause), restarts
    return restarts["last"]


@exclusive
def test_workers_restart_in_place_and_count_once_until_their_node_is_left_out(
    namespace, backend, assert_unbroken
):
    submitted = time.monotonic()
    run = EndlessRun(namespace, scheduling={"backend": backend}, recovery={"stallSeconds": STALL_SECONDS})
    leader, follower = run.start().advance(10).gang

    survive(run, "a worker is killed", 1)
    fault = counted(run, WorkerKilled=1)
    assert (fault["rank"], fault["node"]) == (1, node_of(follower))

    survive(run.advance(10), "a worker hangs and logs", 1)
    fault = counted(run, WorkerKilled=1, Stalled=1)
    assert (fault["rank"], fault["node"]) == (1, node_of(follower))
    assert "hang_and_log" in fault["message"]

    with operator_down():
        with run.restarting():
            signal_worker(leader, 0, "KILL")
        reached = run.advance(10).step
        assert run.restarts["count"] == 2
    assert counted(run, WorkerKilled=2, Stalled=1)["rank"] == 0
    status = run.wait(lambda: run.status["progress"]["step"] >= reached and run.status)
    assert uids(run.gang) == uids([leader, follower])
    assert [pod["status"]["containerStatuses"][0]["restartCount"] for pod in run.gang] == [0, 0]
    # A step that was made may not have been logged when its worker died.
    assert status["restarts"]["lostSteps"] == pytest.approx(run.repeated_steps, abs=3)
    least = 0.8 * reached * STEP_DELAY_SECONDS / (time.monotonic() - submitted)
    assert least < status["goodput"] < 1 - STALL_SECONDS / (time.monotonic() - submitted)

    signal_worker(follower, 1, "KILL")
    run.wait(lambda: node_of(follower) not in map(node_of, run.pods))
    stayed, moved = run.advance().gang
    assert uids([stayed]) == uids([leader])
    assert node_of(moved) != node_of(follower)
    assert [entry["name"] for entry in run.status["avoidedNodes"]] == [node_of(follower)]
    assert_unbroken(run)


def test_a_run_fails_at_its_budget_or_at_once_and_says_where_after_its_pods_are_gone(namespace, backend):
    run = EndlessRun(namespace, scheduling={"backend": backend}, recovery={"maxRestarts": 1})
    run.spec["resources"] = run.spec["resources"] | {"resourceName": "nvidia.com/gpu"}
    run.spec["env"].append({"name": "KUBETRON_WORKERS", "value": "spawn"})  # as on a GPU
    run.inject("always-rank-1", "exit 137")
    failure = run.start().wait_for_condition("Failed", reason="WorkerKilled")
    assert "exited with code 137" in failure["message"]
    assert run.restarts["byCause"] == {"WorkerKilled": 1}
    run.wait(lambda: not run.live_pods)

    run.clear("always-rank-1")
    run.edit(attempt=1)
    node = node_of(run.advance().gang[1])
    run.inject("rank-1", "out of memory")
    run.wait_for_condition("Failed", reason="OutOfMemory")
    run.wait(lambda: not run.live_pods)
    namespace.kubectl("delete", "pods", "--all")
    failure = run.wait_for_condition("Failed", reason="OutOfMemory")
    assert failure["message"].startswith(f"rank 1 on {node}: out of memory")
    assert "training.microBatchSize" in failure["message"]
    assert (run.restarts["count"], run.restarts["last"]["rank"], run.restarts["last"]["node"]) == (1, 1, node)
