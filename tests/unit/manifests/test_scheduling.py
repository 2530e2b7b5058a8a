import pytest

from kubetron.manifests.backends.registry import workload
from kubetron.manifests.placers.base import GATE, QUEUE_LABEL, pin
from kubetron.manifests.render import scheduling_for
from kubetron.recipe.schema.runtime import BACKENDS
from tests.support.recipes import launch_of, tiny

PROFILE = {"topology": [{"name": "rack", "nodeLabel": "example.com/rack"}]}
QUEUED = {QUEUE_LABEL: "team", "kueue.x-k8s.io/priority-class": "high", "team": "a"}
REQUIRED_TOPOLOGY = "kueue.x-k8s.io/podset-required-topology"


def made(labels=None, left_out=(), pod=None, **scheduling):
    spec = tiny(resources={"nodes": 2}, scheduling={"backend": "job"} | scheduling, podTemplate=pod)
    launch = launch_of(spec, PROFILE)
    return workload(launch, scheduling_for(launch, labels or {}, left_out=left_out))


def terms(pod_spec):
    return pod_spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"][
        "nodeSelectorTerms"
    ]


def test_by_default_pods_are_gated_beside_a_users_own_gate():
    job = made(pod={"spec": {"schedulingGates": [{"name": "theirs"}]}})
    assert job["spec"]["template"]["spec"]["schedulingGates"] == [{"name": "theirs"}, {"name": GATE}]
    assert "suspend" not in job["spec"]


def test_the_scheduler_as_placer_gates_nothing_and_keeps_off_the_nodes_left_out():
    pod = made(placer="scheduler", left_out=["n1", "n2"])["spec"]["template"]["spec"]
    assert "schedulingGates" not in pod
    assert [(field["operator"], field["values"]) for field in terms(pod)[0]["matchFields"]] == [
        ("NotIn", ["n1"]),
        ("NotIn", ["n2"]),
    ]


@pytest.mark.parametrize("backend", BACKENDS)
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
