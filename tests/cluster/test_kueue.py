"""With the real Kueue, where the cluster has it."""

import json

import pytest

from kubetron.recipe.pod_contract import NODE_ANNOTATION
from tests.support.cluster import uids
from tests.support.kueue import QUEUE_LABEL, has_kueue, kueue_queue, pending_check, submit_to_kueue
from tests.support.markers import adds_nodes
from tests.support.racks import TWO_NODE_EXPERTS, hollow_cluster, wait_for_nodes, whole_nodes
from tests.support.recipes import resource

pytestmark = adds_nodes


def test_without_kueue_a_labelled_run_holds_nothing_until_the_label_goes(namespace):
    if has_kueue():
        pytest.skip("the cluster has Kueue")
    with hollow_cluster(namespace, "a1 a2"):
        run = submit_to_kueue(namespace, whole_nodes(2))
        assert (
            "Kueue is not installed"
            in run.wait_for_condition("Scheduled", "False", "WaitingForKueue")["message"]
        )
        assert run.pods == []
        namespace.kubectl("label", "ktr", run.name, f"{QUEUE_LABEL}-")
        wait_for_nodes(run, 2)


@pytest.mark.long
def test_kueue_keeps_groups_whole_and_its_reason_for_waiting_is_shown(namespace, backend):
    spec = whole_nodes(6, scheduling={"backend": backend}, **TWO_NODE_EXPERTS)
    with kueue_queue(namespace, gpus=48), hollow_cluster(namespace, "a1 a2 a3 b1 c1 c2 c3 d1 d2"):
        run = submit_to_kueue(namespace, spec)
        racks = [node[0] for node in wait_for_nodes(run, 6)]
        assert racks[::2] == racks[1::2]
        run.wait_for_condition("Scheduled")
        assert run.status["placement"]["expert"] == {"widest": "rack", "splitGroups": 0}

        second = submit_to_kueue(namespace, spec, "second")
        second.wait(lambda: "insufficient unused quota" in second.status.get("message", ""))
        assert (second.status["phase"], second.pods) == ("Queued", [])
        run.edit(suspend=True)
        wait_for_nodes(second, 6)


def is_pinned(pod):
    return NODE_ANNOTATION in pod["metadata"]["annotations"]


@pytest.mark.long
def test_a_default_queue_takes_new_runs_from_kubetron_and_leaves_live_ones(namespace, backend):
    spec = whole_nodes(2, scheduling={"backend": backend})
    with hollow_cluster(namespace, "a1 a2 b1 b2"):
        older = namespace.submit(spec, "older")
        wait_for_nodes(older, 2)
        before = uids(older.pods)
        with kueue_queue(namespace, gpus=32, queue_name="default"):
            run = namespace.submit(spec)
            wait_for_nodes(run, 2)
            run.wait_for_condition("Scheduled")
            assert [item["spec"]["queueName"] for item in namespace.list("workloads")] == ["default"]
            assert not any(map(is_pinned, run.pods))
            assert uids(older.pods) == before
            assert all(map(is_pinned, older.pods))

            both = resource(whole_nodes(1, scheduling={"backend": backend, "placer": "kubetron"}), "both")
            refused = namespace.kubectl("apply", "-f", "-", stdin=both, check=False)
            assert "Kueue admits every workload in this namespace" in refused.stderr


@pytest.mark.long
def test_an_admission_check_gets_the_recipes_parameters_and_its_message_is_shown(namespace, backend):
    parameters = {"provreq.kueue.x-k8s.io/maxRunDurationSeconds": "600"}
    with (
        hollow_cluster(namespace, "a1"),
        kueue_queue(namespace, gpus=8, check=namespace.name),
        pending_check(namespace) as check,
    ):
        run = submit_to_kueue(
            namespace, whole_nodes(1, scheduling={"backend": backend}), annotations=parameters
        )
        run.wait(lambda: f"admission check {check} is Pending" in run.status.get("message", ""))
        (workload,) = namespace.list("workloads")
        assert parameters.items() <= workload["metadata"]["annotations"].items()

        patch = [{"op": "replace", "path": "/status/admissionChecks/0/message", "value": "no capacity yet"}]
        words = ["--subresource=status", "--type=json", "--patch", json.dumps(patch)]
        namespace.kubectl("patch", "workload", workload["metadata"]["name"], *words)
        run.wait(lambda: run.status["message"].endswith("is Pending: no capacity yet"))
        assert (run.status["phase"], run.pods) == ("Queued", [])
