from typing import get_args

import pytest

from kubetron.manifests.backends.registry import BACKENDS
from kubetron.manifests.placers.base import PlacerContext
from kubetron.manifests.placers.kubetron import GATE, pin
from kubetron.manifests.placers.kueue import QUEUE_LABEL
from kubetron.manifests.placers.registry import PLACERS
from kubetron.manifests.render import render
from kubetron.objects.recipe import Workload
from kubetron.placement.cluster import Node
from kubetron.recipe.pod_template import PREFERRED
from kubetron.recipe.schema.runtime import BACKEND_NAMES, GROUPINGS, HOSTNAME_LABEL, BackendName, PlacerName
from tests.support.recipes import launch_of, tiny

PROFILE = {"topology": [{"name": "rack", "nodeLabel": "example.com/rack"}]}
QUEUED = {QUEUE_LABEL: "team", "kueue.x-k8s.io/priority-class": "high", "team": "a"}
REQUIRED_TOPOLOGY = "kueue.x-k8s.io/podset-required-topology"


def made(labels=None, excluded=(), pod=None, **scheduling):
    spec = tiny(resources={"nodes": 2}, scheduling={"backend": "job"} | scheduling, podTemplate=pod)
    launch = launch_of(spec, PROFILE)
    return render(launch, PlacerContext(labels or {}, excluded_nodes=excluded))[-1]


def terms(pod_spec):
    return pod_spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"][
        "nodeSelectorTerms"
    ]


def test_by_default_pods_are_gated_beside_a_users_own_gate():
    job = made(pod={"spec": {"schedulingGates": [{"name": "theirs"}]}})
    assert job["spec"]["template"]["spec"]["schedulingGates"] == [{"name": "theirs"}, {"name": GATE}]
    assert "suspend" not in job["spec"]


def test_the_scheduler_as_placer_gates_nothing_and_keeps_off_excluded_nodes():
    pod = made(placer="scheduler", excluded=["n1", "n2"])["spec"]["template"]["spec"]
    assert "schedulingGates" not in pod
    assert terms(pod) == [not_on("n1", "n2")]


def not_on(*hostnames):
    return {"matchExpressions": [{"key": HOSTNAME_LABEL, "operator": "NotIn", "values": list(hostnames)}]}


def without_node(placer, **labels):
    node = Node("ip-10-0-0-1.internal", {HOSTNAME_LABEL: "ip-10-0-0-1"} | labels)
    launch = launch_of(tiny(scheduling={"backend": "job", "placer": placer}))
    context = PlacerContext(QUEUED, [node], [node.name])
    return render(launch, context)[-1]["spec"]["template"]["spec"]


@pytest.mark.parametrize("placer", ["scheduler", "kueue", "volcano", "kai"])
def test_a_node_is_excluded_by_its_hostname_label_which_need_not_be_its_name(placer):
    assert terms(without_node(placer)) == [not_on("ip-10-0-0-1")]


def test_under_karpenter_the_scheduler_gets_a_preference_so_that_new_nodes_are_still_started():
    pod = without_node("scheduler", **{"karpenter.sh/nodepool": "gpus"})
    assert pod["affinity"]["nodeAffinity"] == {
        PREFERRED: [{"weight": 100, "preference": not_on("ip-10-0-0-1")}]
    }


@pytest.mark.parametrize("backend", BACKEND_NAMES)
def test_kueues_label_makes_a_suspended_workload_in_its_queue(backend):
    body = made(QUEUED, backend=backend)
    assert body["spec"].get("runPolicy", body["spec"])["suspend"] is True
    assert QUEUED.keys() - body["metadata"]["labels"].keys() == {"team"}
    assert GATE not in str(body)


def test_keep_within_reaches_kueue_unless_the_user_wrote_annotations():
    def annotations(pod):
        return made(QUEUED, pod=pod, keepWithin={"all": "rack"})["spec"]["template"]["metadata"][
            "annotations"
        ]

    assert annotations(None)[REQUIRED_TOPOLOGY] == "example.com/rack"
    assert REQUIRED_TOPOLOGY not in annotations(
        {"metadata": {"annotations": {"kueue.x-k8s.io/podset-unconstrained-topology": "true"}}}
    )


def test_a_pin_only_adds_to_each_term():
    theirs = [{"matchExpressions": [{"key": key, "operator": "Exists"}]} for key in "ab"]
    ours = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n1"]}]}
    assert terms(pin("uid", theirs, "n1")["spec"]) == [term | ours for term in theirs]
    assert terms(pin("uid", [], "n1")["spec"]) == [ours]


def test_the_tables_have_every_name_of_the_schema():
    assert PLACERS.keys() == GROUPINGS.keys() == set(get_args(PlacerName.__value__))
    assert tuple(BACKENDS) == BACKEND_NAMES == get_args(BackendName.__value__)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("placer", PLACERS)
def test_a_workload_is_read_back_as_it_was_made(placer, backend):
    body = made(placer=placer, backend=backend)
    body["metadata"] |= {"uid": "w", "creationTimestamp": "2026-01-01T00:00:00Z"}
    read = Workload.of(body)
    assert (read.route, read.is_suspended) == (placer, placer == "kueue")
