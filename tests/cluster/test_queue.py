"""Gang admission and repair, with the real scheduler and controllers, on nodes with no kubelet."""

import pytest

from tests.support.cluster import kubectl, operator_down, pod_index, restart_operator, uids
from tests.support.markers import adds_nodes, exclusive
from tests.support.racks import (
    ban_second_pods,
    bound_nodes,
    hollow_cluster,
    occupy,
    wait_for_nodes,
    whole_nodes,
)

pytestmark = adds_nodes


def waits(run, reason):
    """And holds nothing."""
    message = run.wait_for_condition("Scheduled", "False", reason)["message"]
    assert (run.status["phase"], run.pods) == ("Queued", [])
    assert [
        name for _, name in run.namespace.made_by_kubetron() if name.startswith(f"{run.name}-nodes")
    ] == []
    return message


def pod_at(run, index):
    return next(pod for pod in run.live_pods if pod_index(pod) == index)


@pytest.fixture
def urgent():
    kubectl("create", "priorityclass", "urgent", "--value=1000", "--preemption-policy=Never")
    yield {"spec": {"priorityClassName": "urgent"}}
    kubectl("delete", "priorityclass", "urgent")


def test_free_devices_that_are_not_on_whole_nodes_admit_nothing(namespace):
    with hollow_cluster(namespace, "a1 a2 a3"):
        occupy(namespace, "a1", 1)
        occupy(namespace, "a2", 1)
        run = namespace.submit(whole_nodes(2))
        assert "needs 2 nodes with 8 free nvidia.com/gpu, 1 has them" in waits(run, "CannotFit")
        namespace.kubectl("delete", "pod", "on-a1")
        assert sorted(wait_for_nodes(run, 2)) == ["a1", "a3"]


@exclusive
def test_runs_go_by_priority_then_age_and_a_large_one_is_not_starved(namespace, urgent):
    with hollow_cluster(namespace, "a1 a2 a3"):
        running = namespace.submit(whole_nodes(1, activeDeadlineSeconds=86_400), "a-running")
        wait_for_nodes(running, 1)
        waits(namespace.submit(whole_nodes(9), "b-huge"), "CannotFit")
        large = namespace.submit(whole_nodes(3), "c-large")
        assert "needs 3 nodes with 8 free nvidia.com/gpu, 2 have them" in waits(large, "WaitingForNodes")
        assert large.status["queue"]["position"] == 1
        assert (
            f"number 1 in line, and should start by {large.status['queue']['expectedStartTime'][:10]}"
            in large.status["message"]
        )
        small = namespace.submit(whole_nodes(1), "d-small")
        wait_for_nodes(small, 1)
        assert small.status["queue"] == {"borrowing": True}
        hurried = namespace.submit(whole_nodes(1, podTemplate=urgent), "e-urgent")
        wait_for_nodes(hurried, 1)
        assert "queue" not in hurried.status
        hurried.edit(suspend=True)
        hurried.wait_for_condition("Suspended")
        second = namespace.submit(whole_nodes(3), "f-second")
        second.wait(lambda: second.status.get("queue") == {"position": 2})

        version = second.body["metadata"]["resourceVersion"]
        restart_operator()
        waits(namespace.submit(whole_nodes(3), "g-third"), "WaitingForNodes")
        assert second.body["metadata"]["resourceVersion"] == version

        namespace.kubectl("delete", "ktr", "a-running")
        wait_for_nodes(large, 3)
        waits(small, "WaitingForNodes")
        assert "needs the nodes that it borrowed" in small.status["message"]


@exclusive
def test_nodes_stay_promised_through_a_restart_before_any_pod_exists(namespace, urgent):
    with hollow_cluster(namespace, "a1 a2"):
        lift_ban = ban_second_pods(namespace)
        first = namespace.submit(whole_nodes(2))
        first.wait_for_condition("Scheduled", "False", "CreateFailed")
        assert [pod["spec"]["schedulingGates"] for pod in first.pods] == [
            [{"name": "kubetron.dev/placement"}]
        ]
        with operator_down():
            second = namespace.submit(whole_nodes(2, podTemplate=urgent), "second")
            lift_ban()
        waits(second, "WaitingForNodes")
        wait_for_nodes(first, 2)


def test_a_cordon_and_a_taken_node_each_move_one_pod_to_the_nearest_spare(namespace, backend):
    with hollow_cluster(namespace, "a1 a2 a3 a4 a5 b1 b2"):
        run = namespace.submit(whole_nodes(3, scheduling={"backend": backend}))
        before = wait_for_nodes(run, 3)
        survivors = uids([pod_at(run, 0), pod_at(run, 2)])
        spoilt = []
        for spoil in (lambda node: kubectl("cordon", node), lambda node: occupy(namespace, node, 1)):
            spoilt.append(bound_nodes(run)[1])
            spoil(spoilt[-1])
            namespace.kubectl("delete", "pod", pod_at(run, 1)["metadata"]["name"], "--wait=false")
            run.wait(lambda: bound_nodes(run).get(1) not in (None, *spoilt))
            assert bound_nodes(run)[1].startswith("a")
        assert (bound_nodes(run)[0], bound_nodes(run)[2]) == (before[0], before[2])
        assert uids([pod_at(run, 0), pod_at(run, 2)]) == survivors


def test_a_pod_whose_node_is_taken_after_its_pin_is_replaced_elsewhere(namespace):
    """Its scheduler never comes, which leaves time to take the node."""
    with hollow_cluster(namespace, "a1 a2 a3"):
        run = namespace.submit(whole_nodes(2, podTemplate={"spec": {"schedulerName": "absent"}}))

        def pins():
            pinned = {
                pod_index(pod): pod["metadata"]["annotations"].get("kubetron.dev/node") for pod in run.pods
            }
            return len(pinned) == 2 and all(pinned.values()) and pinned

        before, survivor = run.wait(pins), uids([pod_at(run, 0)])
        occupy(namespace, before[1])
        (spare,) = {"a1", "a2", "a3"} - set(before.values())
        run.wait(lambda: pins() == {0: before[0], 1: spare})
        assert uids([pod_at(run, 0)]) == survivor


def test_a_gang_with_a_deleted_node_and_no_spare_lets_go_and_comes_back(namespace):
    with hollow_cluster(namespace, "a1 a2 a3"):
        kubectl("cordon", "a3")
        run = namespace.submit(whole_nodes(2, recovery={"gangSeconds": 12}))
        wait_for_nodes(run, 2)
        kubectl("delete", "node", "a1")
        run.wait(lambda: run.status["phase"] == "Queued" and not run.pods)
        assert {("Warning", "NodeLost"), ("Warning", "PodsReadyTimeout")} <= set(run.events)
        kubectl("uncordon", "a3")
        assert sorted(wait_for_nodes(run, 2)) == ["a2", "a3"]


def test_an_edit_keeps_its_nodes_from_a_run_that_waits(namespace, urgent):
    with hollow_cluster(namespace, "a1 a2"):
        run = namespace.submit(whole_nodes(2))
        wait_for_nodes(run, 2)
        old, waiting = set(uids(run.pods)), namespace.submit(whole_nodes(2, podTemplate=urgent), "second")
        waits(waiting, "WaitingForNodes")
        run.edit(optimizer={"lr": 0.5})
        run.wait(lambda: len(bound_nodes(run)) == 2 and not old & set(uids(run.pods)))
        waits(waiting, "WaitingForNodes")


def test_pods_go_where_their_volume_can_be_mounted(namespace):
    size, modes = {"storage": "1Gi"}, {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    in_b = {"matchExpressions": [{"key": "test.kubetron.dev/rack", "operator": "In", "values": ["b"]}]}
    local = {"local": {"path": "/none"}, "nodeAffinity": {"required": {"nodeSelectorTerms": [in_b]}}}
    wish = {"volumeName": namespace.name, "resources": {"requests": size}}
    with hollow_cluster(namespace, "a1 a2 b1 b2 b3"):
        run = namespace.submit(whole_nodes(2, storage={"claimName": "zonal"}))
        run.wait_for_condition("Scheduled", "False", "ClaimUnbound")
        for kind, name, spec in [
            ("PersistentVolume", namespace.name, modes | local | {"capacity": size}),
            ("PersistentVolumeClaim", "zonal", modes | wish),
        ]:
            namespace.apply({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec})
        assert [node[0] for node in wait_for_nodes(run, 2)] == ["b", "b"]
        assert run.status["avoidedNodes"] == []
    kubectl("delete", "pv", namespace.name, "--wait=false")
