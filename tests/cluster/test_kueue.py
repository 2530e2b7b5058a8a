"""With the real Kueue, where the cluster has it."""

import pytest

from tests.support.kueue import QUEUE_LABEL, has_kueue, kueue_queue, submit_to_kueue
from tests.support.markers import adds_nodes
from tests.support.racks import TWO_NODE_EXPERTS, hollow_cluster, wait_for_nodes, whole_nodes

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
