"""Placement and admission of runs that really train, on real kubelets in uneven racks."""

import pytest

from kubetron.recipe.merge import merge
from tests.support import api
from tests.support.cluster import TRAINING_SECONDS, node_of
from tests.support.kueue import has_kueue, kueue_queue, submit_to_kueue
from tests.support.markers import breaks_nodes
from tests.support.metrics import read_metrics
from tests.support.nodes import ON_BREAKABLE_NODES, breakable_nodes, labelled
from tests.support.racks import PROFILE, RACK, SPINE, bound_nodes, wait_for_nodes
from tests.support.recipes import tiny
from tests.training.miniatures import DEEPSEEK

pytestmark = breaks_nodes


@pytest.fixture
def kueue(chart):
    if not has_kueue():
        pytest.skip("the cluster has no Kueue")


@pytest.fixture
def racks(chart):
    """Of three nodes, two and one, in no order of names."""
    by_node = dict(zip(breakable_nodes(), "abacba", strict=True))
    api.apply("trainingprofiles", PROFILE)
    with labelled({node: {SPINE: "s", RACK: rack} for node, rack in by_node.items()}):
        yield by_node


def on_whole_nodes(nodes, **sections):
    """One worker in each pod, which takes all of its node's devices."""
    devices = {"name": "trainer", "resources": {"limits": {"nvidia.com/gpu": 8}}}
    pod = merge(ON_BREAKABLE_NODES, {"spec": {"containers": [devices]}})
    return merge(tiny(profile="racks", resources={"nodes": nodes}, podTemplate=pod), sections)


def test_a_small_deepseek_trains_with_each_expert_group_in_one_rack(namespace, racks):
    run = namespace.submit(on_whole_nodes(4, parallelism={"expert": 2}, **DEEPSEEK))
    run.wait_for_condition("Succeeded", seconds=TRAINING_SECONDS)
    taken = [racks[node_of(pod)] for pod in run.pods]
    assert (taken[::2], sorted(taken)) == (taken[1::2], ["a", "a", "b", "b"])
    assert run.status["placement"]["expert"] == {"widest": "rack", "splitGroups": 0}
    assert sorted(read_metrics(run.folder)) == [1, 2, 3, 4]


def test_of_two_runs_that_each_need_every_node_one_trains_while_the_other_holds_nothing(namespace, racks):
    in_one_rack = {"spec": {"nodeSelector": {RACK: "b"}}}
    spec = on_whole_nodes(2, podTemplate=in_one_rack, training={"steps": 100_000})
    first, second = namespace.submit(spec), namespace.submit(spec, "second")
    first.wait_for_condition("Running", seconds=TRAINING_SECONDS)
    assert (
        "needs room for 2 pods, there is room for 0"
        in second.wait_for_condition("Scheduled", "False", "WaitingForNodes")["message"]
    )
    assert (
        second.status["phase"],
        second.pods,
        namespace.list("jobs", "persistentvolumeclaims", labels="kubetron.dev/recipe=second"),
    ) == ("Queued", [], [])
    nodes = set(bound_nodes(first).values())
    first.edit(suspend=True)
    assert set(wait_for_nodes(second, 2)) == nodes
    assert first.live_pods == []


@pytest.mark.long
def test_preemption_by_kueue_loses_no_step_and_is_charged_nothing(kueue, backend, namespace, racks):
    spec = on_whole_nodes(2, scheduling={"backend": backend})
    endless = {"training": {"steps": 100_000}, "recovery": {"maxRestarts": 0}, "logging": {"everySteps": 1}}
    with kueue_queue(namespace, gpus=16, role="breakable"):
        run = submit_to_kueue(namespace, merge(spec, endless))
        run.wait_for_condition("Running", seconds=TRAINING_SECONDS)
        run.wait(lambda: read_metrics(run.folder))
        urgent = submit_to_kueue(namespace, spec, "urgent", preempts=True)
        run.wait(lambda: run.status["phase"] == "Queued" and not run.live_pods)
        assert "Kueue: " in run.status["message"]
        stopped_at = max(read_metrics(run.folder))
        run.wait(lambda: run.status.get("checkpoint", {}).get("step") == stopped_at)
        urgent.wait_for_condition("Succeeded", seconds=TRAINING_SECONDS)
        run.wait_for_condition("Running", seconds=TRAINING_SECONDS)
        assert run.status["restarts"]["lostSteps"] == 0
