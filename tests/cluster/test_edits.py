"""Edits that wait, corrected profiles, claims, and recipes that expire. No pod here trains."""

import pytest

from kubetron.recipe.merge import merge
from tests.support import api
from tests.support.cluster import kubectl, uids
from tests.support.markers import breaks_nodes
from tests.support.recipes import parked, resource, tiny
from tests.support.waiting import wait_for

PATCH = ("patch", "ktr", "first", "--type=merge", "--patch-file=/dev/stdin")


def running(*command, **sections):
    """Its pods run that command, and leave at once when they are told to."""
    pod = {"terminationGracePeriodSeconds": 0, "containers": [{"name": "trainer", "command": [*command]}]}
    return merge(tiny(scheduling={"backend": "job"}, podTemplate={"spec": pod}), sections)


def start(namespace, spec, name="first"):
    run = namespace.submit(spec, name)
    run.wait(lambda: run.status.get("phase") == "Starting" and run.pods[0]["status"]["phase"] == "Running")
    return run


def edit(run, check=True, **spec):
    """What kubectl says."""
    return run.namespace.kubectl(*PATCH, stdin={"spec": spec}, check=check).stderr


def test_an_edit_that_cannot_start_leaves_the_pods_alone_until_it_can(namespace):
    run = start(namespace, running("sleep", "600", resources={"resourceName": "nvidia.com/gpu"}))
    pods = uids(run.pods)
    namespace.claim("shared")
    namespace.kubectl("create", "quota", "tight", "--hard=pods=1")
    namespace.kubectl("wait", "--for=jsonpath={.status.used}", "quota/tight")
    for change, reason, words in [
        (
            {"resources": {"nodes": 2}, "storage": {"claimName": "shared"}},
            "OverQuota",
            "ResourceQuota tight allows 1",
        ),
        (
            {"resources": {"nodes": 1}, "podTemplate": {"spec": {"nodeSelector": {"a": "b"}}}},
            "CannotFit",
            "1 node",
        ),
        ({"podTemplate": {"spec": {"serviceAccountName": "absent"}}}, "ObjectMissing", "absent"),
        ({"volumes": [{"claimName": "corpus", "mountPath": "/data"}]}, "ClaimUnbound", "corpus"),
    ]:
        assert words in edit(run, **change)
        assert words in run.wait_for_condition("EditPending", reason=reason)["message"]
    assert ("Warning", "EditPending") in run.events

    edit(
        run,
        storage=None,
        volumes=None,
        podTemplate={"spec": {"nodeSelector": None, "serviceAccountName": None}},
    )
    run.wait(lambda: not run.status["message"].startswith("the edit waits"))
    assert uids(run.pods) == pods

    edit(run, volumes=[{"claimName": "corpus", "mountPath": "/data"}])
    run.wait_for_condition("EditPending")
    namespace.claim("corpus")
    run.wait(lambda: uids(run.pods) not in ([], pods))


@breaks_nodes
def test_a_run_grows_once_another_has_left_and_trains_until_then(namespace):
    nodes = [node["metadata"]["name"] for node in api.list_all("nodes")][-2:]
    where = {"key": "kubernetes.io/hostname", "operator": "In", "values": nodes}
    required = {
        "requiredDuringSchedulingIgnoredDuringExecution": {
            "nodeSelectorTerms": [{"matchExpressions": [where]}]
        }
    }
    pod = {"nodeSelector": {"$patch": "delete"}, "affinity": {"nodeAffinity": required}}
    spec = running(
        *("sleep", "600"),
        resources={"resourceName": "nvidia.com/gpu", "devicesPerNode": 8},
        training={"globalBatchSize": 16},
        storage={"accessMode": "ReadWriteMany"},
        podTemplate={"spec": pod},
    )
    run, _ = start(namespace, spec), start(namespace, spec, "second")
    pods = uids(run.pods)
    assert "the edit waits" in edit(run, resources={"nodes": 2})
    run.wait_for_condition("EditPending", reason="WaitingForNodes")
    assert uids(run.pods) == pods

    namespace.kubectl("delete", "ktr", "second")
    run.wait(lambda: [pod["status"]["phase"] for pod in run.pods] == ["Running"] * 2)


@pytest.fixture
def profile(namespace):
    def apply(**defaults):
        body = {"apiVersion": "kubetron.dev/v1alpha1", "kind": "TrainingProfile"}
        namespace.apply(body | {"metadata": {"name": namespace.name}, "spec": {"defaults": defaults}})

    yield apply
    kubectl("delete", "trainingprofile", namespace.name, "--ignore-not-found")


def test_a_corrected_image_reaches_a_run_that_fails_and_then_expires(namespace, profile):
    stable = {"spec": {"nodeSelector": {"test.kubetron.dev/role": "stable"}}}
    profile(image="localhost/kubetron-trainer:dve", podTemplate=stable)
    run = namespace.submit(running("true", profile=namespace.name))
    run.wait_for_condition("Running", "False", "ImagePullFailed")
    profile(image="localhost/kubetron-trainer:dev", podTemplate=stable)
    run.wait_for_condition("Failed", reason="NoResult")

    launch = run.status["launch"]
    assert "Invalid value" in edit(run, check=False, ttlSecondsAfterFinished=-1)
    edit(run, ttlSecondsAfterFinished=3600)
    run.wait_for_condition("Failed")
    assert run.status["launch"] == launch
    edit(run, ttlSecondsAfterFinished=2)
    claim = {("PersistentVolumeClaim", "first-checkpoints")}
    wait_for(lambda: namespace.made_by_kubetron() == claim and not namespace.list("trainingrecipes", "pods"))


def test_the_claim_that_an_earlier_recipe_left_is_judged_by_its_own_modes(namespace):
    namespace.submit(parked()).wait(lambda: namespace.list("pods"))
    namespace.folder_of("first-checkpoints")
    namespace.kubectl("delete", "ktr", "first")
    spec = parked(resources={"nodes": 2}, storage={"accessMode": "ReadWriteMany"})
    refused = namespace.kubectl("apply", "-f", "-", stdin=resource(spec), check=False)
    assert "which an earlier recipe of this name left, is ReadWriteOnce" in refused.stderr

    namespace.bypass_webhook()
    run = namespace.submit(spec)
    run.wait_for_condition("Scheduled", "False", "ClaimUnsuitable")
    run.wait(lambda: not namespace.list("jobs"))


def test_a_claim_grows_with_no_restart_once_its_class_allows(namespace):
    name, size = namespace.name, {"storage": "20Gi"}
    storage_class = {"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": name}}
    storage_class["provisioner"] = "example.com/disks"
    source = {"csi": {"driver": "example.com", "volumeHandle": name}}
    spec = {"capacity": size, "accessModes": ["ReadWriteOnce"], "storageClassName": name, **source}
    namespace.apply(storage_class)
    namespace.apply(
        {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec}
    )
    try:
        run = namespace.submit(parked(storage={"storageClassName": name, "size": "20Gi"}))
        pods = uids(run.wait(lambda: run.pods))
        namespace.kubectl("wait", "--for=jsonpath={.status.phase}=Bound", "pvc/first-checkpoints")
        assert "cannot shrink to 15Gi" in edit(run, storage={"size": "15Gi"})
        assert "does not allow volume expansion" in edit(run, storage={"size": "30Gi"})
        run.wait(lambda: "cannot grow to 30Gi" in str(run.status["warnings"]))

        namespace.apply(storage_class | {"allowVolumeExpansion": True})
        run.wait(lambda: not run.status["warnings"])
        claim = namespace.get("persistentvolumeclaims", "first-checkpoints")
        assert (claim["spec"]["resources"]["requests"], uids(run.pods)) == ({"storage": "30Gi"}, pods)
    finally:
        kubectl("delete", "--wait=false", f"storageclass/{name}", f"pv/{name}")
