"""What Kubeflow Trainer 2 demands of a TrainJob and its runtime. tests/cluster has the real controller."""

import pytest

from kubetron.manifests.backends.job import INDEX_LABEL
from kubetron.manifests.backends.pytorchjob import PyTorchJobBackend
from kubetron.manifests.backends.registry import trainer_among
from kubetron.manifests.placers.base import PlacerContext
from kubetron.manifests.render import render
from tests.support.recipes import launch_of, tiny

SIDECAR = {"spec": {"containers": [{"name": "proxy", "image": "proxy"}]}}


def objects(backend="trainjob", excluded=()):
    scheduling = {"backend": backend, "placer": "scheduler"}
    launch = launch_of(tiny(scheduling=scheduling, resources={"nodes": 2}, podTemplate=SIDECAR))
    return render(launch, PlacerContext(excluded_nodes=excluded))


def test_the_runtime_comes_first_and_holds_the_jobset_in_trainers_terms():
    *_, runtime, job = objects()
    assert job["spec"] == {
        "runtimeRef": {"kind": "TrainingRuntime", "name": runtime["metadata"]["name"]},
        "trainer": {"numNodes": 2},
    }
    assert runtime["spec"]["mlPolicy"] == {"numNodes": 2}

    expected = objects("jobset")[-1]["spec"]
    inner = expected["replicatedJobs"][0]["template"]
    inner["metadata"] = {"labels": {"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"}}
    pod = inner["spec"]["template"]
    pod["spec"]["containers"][0]["name"] = "node"
    launch_hashes = (each["metadata"]["labels"]["kubetron.dev/launch"] for each in (pod, job))
    assert str(runtime["spec"]["template"]["spec"]) == str(expected).replace(*launch_hashes)


def test_a_runtime_with_other_contents_has_another_name():
    names = [objects(excluded=nodes)[-2]["metadata"]["name"] for nodes in ((), (), ["n1"])]
    assert names[0] == names[1] != names[2]


def test_auto_never_chooses_it():
    assert launch_of(tiny(), backends=["trainjob", "job"]).backend == "job"


@pytest.mark.parametrize(
    ("label", "containers", "trainer"),
    [
        (INDEX_LABEL, ["node", "pytorch", "trainer"], "trainer"),
        (INDEX_LABEL, ["node", "pytorch"], "node"),
        (PyTorchJobBackend.index_label, ["node", "pytorch"], "pytorch"),
    ],
)
def test_a_sidecar_is_not_taken_for_the_trainer_of_another_backend(label, containers, trainer):
    assert trainer_among([{"name": name} for name in containers], {label: "0"}) == {"name": trainer}
