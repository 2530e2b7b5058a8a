"""The Job that tries an edit's images and Secrets."""

import asyncio
from datetime import timedelta

import pytest

from kubetron.controller.kube.client import ApiError
from kubetron.controller.observe.edit_check import kubelet_obstacle
from kubetron.manifests import kinds, names
from kubetron.report import now
from tests.unit.controller.runs import Run

SECRET = {"name": "s", "key": "k"}
FAILED = {"conditions": [{"type": "Failed", "status": "True"}]}


def pod(**spec):
    return {"podTemplate": {"spec": spec}}


class Kubelet:
    """An API server with one Job, whose pod's container is in that state."""

    def __init__(self, state=None, events=(), refuses=False):
        self.job, self.state, self.events, self.refuses = None, state, events, refuses

    async def serves(self, kind):
        return False

    async def get(self, *_):
        return self.job

    async def create(self, body):
        if self.refuses:
            raise ApiError(403, "exceeded quota")
        self.job = body

    async def delete(self, *_):
        self.job = None

    async def list(self, kind, namespace, **_):
        status = {"containerStatuses": [{"state": self.state}]}
        pods = [{"metadata": {"uid": "p", "namespace": namespace}, "status": status}] if self.state else []
        for body in {kinds.POD: pods, kinds.EVENT: self.events}.get(kind, []):
            yield body

    def ask(self, edit, age=0, status=None):
        if self.job:
            self.job["metadata"] |= {"uid": "j", "creationTimestamp": str(now() - timedelta(seconds=age))}
            self.job["status"] = status
        run = Run()
        why = asyncio.run(kubelet_obstacle(self, run.launch, run.edit(**edit), run.pods))
        return why and why.reason


@pytest.mark.parametrize(
    ("edit", "word"),
    [
        ({"image": "new:2"}, "new:2"),
        (pod(initContainers=[{"name": "i", "image": "new:2"}]), "new:2"),
        (pod(imagePullSecrets=[{"name": "registry"}]), "registry"),
        ({"huggingface": {"tokenSecretRef": {"name": "hub"}}}, "hub"),
        ({"objectStore": {"secretName": "keys"}}, "keys"),
        ({"env": [{"name": "A", "valueFrom": {"secretKeyRef": SECRET}}]}, "secretKeyRef"),
        (pod(volumes=[{"name": "v", "secret": {"secretName": "s"}}]), "/mnt/v"),
        (pod(volumes=[{"name": "v", "projected": {"sources": [{"secret": {"name": "s"}}]}}]), "/mnt/v"),
    ],
)
def test_each_new_image_and_secret_is_tried_on_a_node_of_the_run_with_no_claim(edit, word):
    api = Kubelet()
    assert api.ask(edit) == "Checking"
    template = api.job["spec"]["template"]
    assert (word in str(template), template["spec"]["nodeName"]) == (True, "n0")
    assert names.UID_LABEL not in template["metadata"]["labels"]
    assert "persistentVolumeClaim" not in str(template)


def test_no_job_is_made_for_another_edit_and_one_that_is_refused_holds_nothing():
    api = Kubelet()
    assert (api.ask({"optimizer": {"lr": 0.5}, "env": [{"name": "A", "value": "1"}]}), api.job) == (
        None,
        None,
    )
    assert Kubelet(refuses=True).ask({"image": "new:2"}) is None


@pytest.mark.parametrize(
    ("state", "has_event", "age", "status", "reason"),
    [
        ({"waiting": {"reason": "ImagePullBackOff"}}, False, 200, None, "ImagePullFailed"),
        ({"waiting": {"reason": "CreateContainerConfigError"}}, False, 200, None, "ContainerFailed"),
        ({"waiting": {"reason": "ContainerCreating"}}, True, 200, None, "MountFailed"),
        ({"waiting": {"reason": "ContainerCreating"}}, False, 30, None, "Checking"),
        ({"waiting": {"reason": "ContainerCreating"}}, False, 61, None, None),
        ({"terminated": {"reason": "StartError"}}, True, 5, FAILED, None),
        (None, False, 5, {"conditions": [{"type": "Complete", "status": "True"}]}, None),
        (None, False, 61, None, None),
        (None, False, 301, FAILED, "Checking"),  # its deadline has taken the complaint away
    ],
)
def test_only_a_kubelets_complaint_holds_the_edit_for_long(state, has_event, age, status, reason):
    api = Kubelet(state, [{"lastTimestamp": str(now())}] * has_event)
    api.ask({"image": "new:2"})
    assert api.ask({"image": "new:2"}, age, status) == reason
