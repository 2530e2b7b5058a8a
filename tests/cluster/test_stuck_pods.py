"""When a pod cannot start, the status says why, under every controller that the cluster has."""

import pytest

from kubetron.recipe.merge import merge
from tests.support.recipes import tiny


def trainer(**fields):
    return {"spec": {"containers": [{"name": "trainer", **fields}]}}


CASES = {
    "a bad image": (
        {"image": "localhost/no-such-image:1"},
        ("Running", "ImagePullFailed", "localhost/no-such-image:1"),
    ),
    "an image without the trainer": (
        {
            "image": "localhost/kubetron-operator:dev",
            "podTemplate": trainer(command=["python", "-m", "absent"]),
        },
        ("Running", "ContainerFailed", "No module named absent"),
    ),
    "a missing secret": (
        {"huggingface": {"tokenSecretRef": {"name": "hub"}}},
        ("Running", "ContainerFailed", 'secret "hub" not found'),
    ),
    "a volume that does not mount": (
        {"podTemplate": {"spec": {"volumes": [{"name": "shm", "configMap": {"name": "absent"}}]}}},
        ("Running", "MountFailed", 'configmap "absent" not found'),
    ),
    "a claim that nothing can bind": (
        {"storage": {"storageClassName": "imaginary"}},
        ("Scheduled", "ClaimUnbound", "imaginary"),
    ),
    "a missing claim": (
        {"volumes": [{"claimName": "corpus", "mountPath": "/data"}]},
        ("Scheduled", "ClaimUnbound", "there is no PersistentVolumeClaim corpus"),
    ),
    "too few GPUs": (
        {"resources": {"device": "gpu", "devicesPerNode": 16}, "training": {"globalBatchSize": 16}},
        ("Scheduled", "CannotFit", "needs 1 node with 16 free GPUs"),
    ),
    "too few GPUs for the scheduler": (
        {
            "resources": {"device": "gpu", "devicesPerNode": 16},
            "training": {"globalBatchSize": 16},
            "scheduling": {"placer": "scheduler"},
        },
        ("Scheduled", "Unschedulable", "Insufficient nvidia.com/gpu"),
    ),
    "a missing service account": (
        {"podTemplate": {"spec": {"serviceAccountName": "absent"}}},
        ("Scheduled", "CreateFailed", 'serviceaccount "absent" not found'),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_status_says_why(namespace, backend, case):
    sections, (condition, reason, words) = CASES[case]
    run = namespace.submit(merge(tiny(scheduling={"backend": backend}), sections))
    run.wait(lambda: words in run.wait_for_condition(condition, "False", reason)["message"])
    run.wait(lambda: ("Warning", reason) in run.events)


@pytest.mark.parametrize("limit", ["pods=0", "persistentvolumeclaims=0"])
def test_a_quota_is_named_and_the_run_starts_once_it_is_lifted(namespace, backend, limit):
    namespace.kubectl("create", "quota", "tight", f"--hard={limit}")
    namespace.kubectl("wait", "--for=jsonpath={.status.used}", "quota/tight")
    run = namespace.submit(tiny(scheduling={"backend": backend}, image="localhost/no-such-image:1"))
    assert (
        "ResourceQuota tight allows 0" in run.wait_for_condition("Scheduled", "False", "OverQuota")["message"]
    )
    namespace.kubectl("delete", "quota", "tight")
    run.wait_for_condition("Scheduled")


def test_a_pod_that_exits_0_without_training_is_no_success(namespace, backend):
    run = namespace.submit(tiny(scheduling={"backend": backend}, podTemplate=trainer(command=["true"])))
    run.wait_for_condition("Failed", reason="NoResult")


@pytest.mark.parametrize(
    ("container", "reason"),
    [
        ({"command": ["false"]}, "ContainerCrashed"),
        (
            {"command": ["python", "-c", "b'x' * 2**30"], "resources": {"limits": {"memory": "64Mi"}}},
            "OutOfMemory",
        ),
    ],
)
def test_a_container_that_keeps_dying_fails_the_run_and_frees_its_pods(namespace, backend, container, reason):
    spec = tiny(
        scheduling={"backend": backend}, recovery={"maxRestarts": 1}, podTemplate=trainer(**container)
    )
    run = namespace.submit(spec)
    run.wait_for_condition("Failed", reason=reason)
    run.wait(lambda: not run.pods)
    assert run.status["restarts"]["last"]["node"]
