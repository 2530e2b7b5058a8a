"""Volcano's and KAI's PodGroups on a real API server, which has their CRDs and not their controllers."""

import pytest

from kubetron.manifests.placers.registry import PLACERS
from kubetron.manifests.render import render
from kubetron.recipe import yaml_io
from kubetron.recipe.launch import Owner
from tests.support import api
from tests.support.cluster import pod_index, uids
from tests.support.markers import adds_nodes
from tests.support.pod_groups import bind_all, hold_back, path_of, pending_pods, pod_groups, preempt
from tests.support.racks import PROFILE, TWO_NODE_EXPERTS, hollow_cluster, whole_nodes
from tests.support.recipes import launch_of

both = pytest.mark.parametrize("placer", ["volcano", "kai"])


@both
def test_the_pod_groups_of_large_runs_pass_strict_validation(namespace, upstream_crds, placer):
    upstream_crds(placer)
    objects = []
    for number, limits in enumerate([{}, {"all": "rack"}, {"expert": "rack", "data": "spine"}]):
        scheduling = {"placer": placer, "queue": "team", "kaiTopology": "fabric", "keepWithin": limits}
        spec = {
            "preset": "deepseek_v3",
            "profile": "racks",
            "scheduling": scheduling | {"backend": "job"},
            "podTemplate": {"spec": {"priorityClassName": "train"}},
        }
        owner = Owner(name=f"{number}." + "x" * 200, namespace=namespace.name, uid="")
        objects += render(launch_of(spec, PROFILE["spec"], owner))
    flags = ["--dry-run=server", "--validate=strict", "--warnings-as-errors"]
    created = namespace.kubectl("create", *flags, "-f", "-", stdin=yaml_io.dump_all(objects)).stdout
    assert created.count("podgroup.") == 3


@both
@adds_nodes
def test_a_pod_group_lasts_through_a_preemption_and_no_longer_than_its_pods(namespace, upstream_crds, placer):
    upstream_crds(placer)
    scheduling = {"placer": placer, "keepWithin": {"expert": "rack"}}
    label, nodes = PLACERS[placer].subgroup_label, ["a1", "a2", "b1", "b2"]

    def wait_for_labeled_pods():
        pods = run.wait(lambda: len(found := pending_pods(run)) == 4 and found)
        assert [pod["metadata"]["labels"][label] for pod in sorted(pods, key=pod_index)] == list("0022")

    with hollow_cluster(namespace, " ".join(nodes)):
        run = namespace.submit(whole_nodes(4, scheduling=scheduling, **TWO_NODE_EXPERTS))
        wait_for_labeled_pods()
        first = uids(pod_groups(namespace, placer))
        hold_back(namespace, placer, "the quota is used up")
        bind_all(run, nodes)
        run.wait_for_condition("Scheduled")

        for pod in run.live_pods:
            preempt(pod, says_so=False)
        wait_for_labeled_pods()
        run.wait(lambda: run.status["message"].endswith("the quota is used up"))
        assert (run.status["phase"], uids(pod_groups(namespace, placer))) == ("Queued", first)

        namespace.kubectl("label", "ktr", run.name, f"{PLACERS[placer].queue_label}=other")
        run.wait(lambda: [group["spec"]["queue"] for group in pod_groups(namespace, placer)] == ["other"])
        wait_for_labeled_pods()
        run.edit(suspend=True)
        run.wait(lambda: not pod_groups(namespace, placer))
        assert run.live_pods == []


@pytest.mark.long
def test_a_pod_group_that_is_deleted_is_made_again(namespace, upstream_crds):
    upstream_crds("kai")
    run = namespace.submit(whole_nodes(2, profile="default", scheduling={"placer": "kai"}))
    run.wait_for_condition("Scheduled", "False", "Queued")
    api.request("DELETE", path_of(namespace, "kai"))
    run.wait(lambda: pod_groups(namespace, "kai") and len(pending_pods(run)) == 2)
