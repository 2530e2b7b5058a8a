"""Nodes die or go silent. With no restart to spend, any that was charged would fail the run."""

from datetime import datetime, timedelta

from kubetron.report import now
from tests.support.cluster import node_of, uids
from tests.support.endless_run import NODE_LOSS_SECONDS, EndlessRun
from tests.support.faults import survived
from tests.support.markers import breaks_nodes
from tests.support.nodes import ON_BREAKABLE_NODES, processes_of, wait_for_recovery

pytestmark = breaks_nodes

NOT_READY_SECONDS = 50  # for which Kubernetes bears with a silent kubelet
SLACK_SECONDS = 25  # for polls, the controllers and a busy machine; too little to wait for NotReady as well


def start_run(namespace, backend):
    sections = {"scheduling": {"backend": backend}, "recovery": {"maxRestarts": 0}}
    return EndlessRun(namespace, podTemplate=ON_BREAKABLE_NODES, **sections).start()


def assert_replaced_alone(run, before, index, deadline):
    after = run.gang
    assert node_of(after[index]) != node_of(before[index])
    assert uids([after[1 - index]]) == uids([before[1 - index]])
    assert datetime.fromisoformat(after[index]["metadata"]["creationTimestamp"]) < deadline


def assert_named(run, node, losses):
    run.wait(lambda: run.restarts["count"] >= losses and run.status["phase"] == "Running")
    status = run.status
    assert (status["restarts"]["count"], status["restarts"]["last"]["node"]) == (losses, node), status
    assert (node, "NodeLost") in [(entry["name"], entry["reason"]) for entry in status["avoidedNodes"]]
    assert ("Warning", "NodeLost") in run.events


def test_a_pod_on_a_dead_or_cut_off_node_is_replaced_in_time_and_the_node_is_named(
    namespace, backend, assert_unbroken
):
    run = start_run(namespace, backend).advance(10)
    faults = [("a node dies", 1), ("a node is cut off", 0), ("a node is cut off", 1), ("a node dies", 0)]
    for losses, (fault, index) in enumerate(faults, start=1):
        before, deadline = run.gang, now() + timedelta(seconds=NODE_LOSS_SECONDS + SLACK_SECONDS)
        assert f"rank-{index}" in processes_of(before[index])
        with survived(run, fault, index) as lost:
            assert_replaced_alone(run, before, index, deadline)
            assert_named(run, node_of(lost), losses)
            assert run.restarts["byCause"] == {"NodeLost": losses}
            run.wait(lambda: not processes_of(lost), seconds=60)
    assert_unbroken(run.advance())


def test_a_pod_0_that_outlives_its_kubelet_gives_way_to_its_replacement(namespace, backend, assert_unbroken):
    run = start_run(namespace, backend).advance()
    before = run.gang
    deadline = now() + timedelta(seconds=NOT_READY_SECONDS + NODE_LOSS_SECONDS + SLACK_SECONDS)

    run.slow_down()
    with survived(run, "a kubelet stops", 0) as stale:
        generation, step = run.generation, run.step
        assert_replaced_alone(run, before, 0, deadline)
        assert_named(run, node_of(stale), 1)
        run.wait(lambda: not processes_of(stale), seconds=60)
        run.speed_up()
        run.advance(15)
    wait_for_recovery()
    assert run.generation == generation
    later = [path.name for path in run.folder.glob("checkpoints/*") if path.name > f"step-{step:08d}"]
    assert {name.rpartition("-")[2] for name in later} == {str(generation)}
    assert_unbroken(run)
