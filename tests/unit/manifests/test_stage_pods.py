"""What a stage's pod keeps of the trainer's, and what the command shows of the stages."""

import pytest

from kubetron.manifests import names
from kubetron.manifests.placers.base import PlacerContext
from kubetron.manifests.pod import node_affinity
from kubetron.manifests.render import render, render_with_stages
from kubetron.manifests.stages import StageJob, first_job
from kubetron.recipe.pod_template import required_terms
from kubetron.recipe.resolve import stage_settings
from kubetron.stages import WORKERS_VARIABLE, StageName
from tests.support.recipes import example_spec, launch_of, tiny

DATA = {"format": "text", "sources": [{"path": "s3://corpus/a.txt"}], "tokenizer": {"type": "bytes"}}
IN_A_ZONE = {"key": "topology.kubernetes.io/zone", "operator": "In", "values": ["b"]}
OF_A_TYPE = {"key": "node.kubernetes.io/instance-type", "operator": "In", "values": ["p5.48xlarge"]}
PATHS = {
    "libraries": "/home/kubernetes/bin/nvidia/lib64",
    "devices": "/dev/aperture_devices",
    "lustre": "/mnt/l",
}
TEMPLATE = {
    "metadata": {
        "labels": {"azure.workload.identity/use": "true", "kueue.x-k8s.io/queue-name": "gpus"},
        "annotations": {"gke-gcsfuse/volumes": "true", "k8s.v1.cni.cncf.io/networks": "rail-0"},
    },
    "spec": {
        "serviceAccountName": "reader",
        "automountServiceAccountToken": True,
        "hostNetwork": True,
        "runtimeClassName": "nvidia",
        "nodeSelector": {"team": "a", "pool": "h100-east", "cloud.google.com/gke-accelerator": "x"},
        "tolerations": [{"key": "reserved", "operator": "Exists"}],
        **node_affinity([{"matchExpressions": [IN_A_ZONE, OF_A_TYPE]}]),
        "initContainers": [
            {"name": "tcpxo-daemon", "image": "daemon", "restartPolicy": "Always"},
            {"name": "fetch", "image": "curl", "resources": {"limits": {"rdma/ib": 1, "cpu": 1}}},
        ],
        "containers": [
            {
                "name": "trainer",
                "resources": {"limits": {"rdma/ib": 8, "memory": "1800Gi"}},
                "securityContext": {"capabilities": {"add": ["IPC_LOCK"]}},
                "volumeMounts": [{"name": name, "mountPath": f"/mnt/{name}"} for name in PATHS],
            },
            {"name": "exporter", "image": "dcgm"},
        ],
        "volumes": [{"name": name, "hostPath": {"path": path}} for name, path in PATHS.items()],
    },
}


def on_gpus(**sections):
    model, resources = example_spec()["model"], {"device": "H100"}
    return launch_of(
        tiny(model=model, resources=resources, data=DATA, export={"format": "huggingface"}, **sections)
    )


@pytest.mark.parametrize("stage", StageName)
def test_a_stage_has_the_trainers_identity_and_data_and_nothing_that_is_for_gpus(stage):
    secrets = {"objectStore": {"secretName": "s3"}, "huggingface": {"tokenSecretRef": {"name": "hub"}}}
    launch = on_gpus(podTemplate=TEMPLATE, env=[{"name": "MINE", "value": "1"}], **secrets)
    template = first_job(launch, stage, stage_settings({}, {}))["spec"]["template"]
    pod, metadata = template["spec"], template["metadata"]
    (container,), (init,) = pod["containers"], pod["initContainers"]
    assert (pod["serviceAccountName"], pod["automountServiceAccountToken"]) == ("reader", False)
    assert container["envFrom"] == [{"secretRef": {"name": "s3"}}]
    assert {"MINE", "HF_TOKEN", "NVIDIA_VISIBLE_DEVICES"} <= {each["name"] for each in container["env"]}
    assert (pod["nodeSelector"], required_terms(pod)) == ({"team": "a"}, [{"matchExpressions": [IN_A_ZONE]}])
    assert all(each["key"].startswith("node.kubernetes.io/") for each in pod["tolerations"])
    assert not {"hostNetwork", "runtimeClassName"} & pod.keys()
    assert [each["name"] for each in pod["volumes"] if "hostPath" in each] == ["lustre"]
    assert {each["name"] for each in container["volumeMounts"]} == {each["name"] for each in pod["volumes"]}
    assert (list(container["resources"]), list(container["resources"]["requests"])) == (
        ["requests"],
        ["cpu", "memory"],
    )
    assert container["securityContext"]["capabilities"] == {"drop": ["ALL"]}
    assert (init["name"], init["resources"]) == ("fetch", {"limits": {"cpu": 1}})
    kept = {*metadata["labels"], *metadata["annotations"]}
    assert {"azure.workload.identity/use", "gke-gcsfuse/volumes", names.STAGE_OF_LABEL} <= kept
    assert not {"kueue.x-k8s.io/queue-name", "k8s.v1.cni.cncf.io/networks", names.UID_LABEL} & kept


def test_a_recipe_and_its_profile_set_the_nodes_and_size():
    profile = {
        "defaults": {"stages": {"nodeSelector": {"pool": "cpu"}, "prepare": {"cpu": 4, "memory": "9Gi"}}}
    }
    settings = stage_settings({"stages": {"prepare": {"cpu": 16}, "tolerations": [{"key": "spot"}]}}, profile)
    pod = first_job(on_gpus(podTemplate=TEMPLATE), StageName.PREPARE, settings)["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert (pod["nodeSelector"], required_terms(pod), pod["tolerations"][0]) == (
        {"pool": "cpu"},
        [],
        {"key": "spot"},
    )
    assert container["resources"] == {"requests": {"cpu": "16", "memory": "9Gi"}}
    assert {"name": WORKERS_VARIABLE, "value": "16"} in container["env"]


@pytest.mark.parametrize(
    ("bounds", "resources"),
    [
        ({}, {"requests": {"cpu": "3", "memory": "4Gi"}, "limits": {"cpu": "3", "memory": "6Gi"}}),
        (
            {"max": {"cpu": "2", "memory": "5Gi"}, "maxLimitRequestRatio": {"memory": "1"}},
            {"requests": {"cpu": "2", "memory": "5Gi"}, "limits": {"cpu": "2", "memory": "5Gi"}},
        ),
    ],
)
def test_a_stage_is_fitted_to_a_limit_range(bounds, resources):
    settings = stage_settings({"stages": {"prepare": {"memory": "4Gi"}}}, {})
    ranges = [{"limits": [{"type": "Container", **bounds}]}]
    job = StageJob(on_gpus(), StageName.PREPARE, settings, "a", limit_ranges=ranges)
    assert job.template()["spec"]["containers"][0]["resources"] == resources


def test_the_stages_are_rendered_around_the_workload():
    launch = on_gpus()
    objects = render_with_stages(launch, PlacerContext())
    work = [body for body in objects if body["kind"] in ("Job", "JobSet")]
    assert [body["metadata"]["labels"].get(names.STAGE_LABEL) for body in work] == ["prepare", None, "export"]
    assert len({(body["kind"], body["metadata"]["name"]) for body in objects}) == len(objects)
    off = stage_settings({"stages": {stage: {"separate": False} for stage in ("prepare", "export")}}, {})
    assert render_with_stages(launch, PlacerContext(stages=off)) == render(launch)
