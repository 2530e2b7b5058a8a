"""With the real Kubeflow Trainer 2, where the cluster has it. The tests of every backend have the rest."""

import pytest

from kubetron.manifests.names import LAUNCH_LABEL
from kubetron.manifests.render import render
from kubetron.recipe.launch import Owner
from tests.support.cluster import has_backend
from tests.support.recipes import launch_of, tiny
from tests.support.waiting import wait_for

pytestmark = pytest.mark.long
NOWHERE = {"spec": {"nodeSelector": {"test.kubetron.dev/nowhere": "true"}}}


@pytest.fixture(autouse=True)
def trainer(chart):
    if not has_backend("trainjob"):
        pytest.skip("the cluster has no Kubeflow Trainer")


def unplaced(backend="trainjob", **sections):
    return tiny(scheduling={"backend": backend, "placer": "scheduler"}, podTemplate=NOWHERE, **sections)


def left_in(namespace):
    return namespace.list("trainjobs", "trainingruntimes", "jobsets", "jobs", "pods")


@pytest.mark.parametrize("cascade", ["background", "foreground"])
def test_an_edit_replaces_the_runtime_and_a_deletion_leaves_nothing(namespace, cascade):
    run = namespace.submit(unplaced(resources={"nodes": 2}))
    run.wait(lambda: len(run.pods) == 2)
    first = run.status["launch"]["hash"]
    run.edit(resources={"nodes": 1})
    run.wait(lambda: len(pods := run.pods) == 1 and pods[0]["metadata"]["labels"][LAUNCH_LABEL] != first)
    (runtime,) = namespace.list("trainingruntimes")
    assert runtime["spec"]["mlPolicy"] == {"numNodes": 1}
    assert [event for event in run.events if event[1] == "CreateFailed"] == []

    namespace.kubectl("delete", "ktr", run.name, f"--cascade={cascade}", "--timeout=60s")
    wait_for(lambda: not left_in(namespace))


def test_anothers_jobset_of_the_same_name_is_not_taken_over(namespace):
    owner = Owner(name="first", namespace=namespace.name, uid="")
    namespace.apply(render(launch_of(unplaced("jobset"), owner=owner))[-1])
    run = namespace.submit(unplaced())
    assert "JobSet first belongs" in run.wait_for_condition("Scheduled", "False", "NameInUse")["message"]
    assert namespace.list("trainjobs") == []


def test_a_quota_on_what_trainer_and_jobset_make_is_named(namespace):
    for name, resource in (("first", "jobsets.jobset.x-k8s.io"), ("second", "jobs.batch")):
        namespace.kubectl("create", "quota", name, f"--hard=count/{resource}=0")
    run = namespace.submit(unplaced())
    for name in ("first", "second"):
        run.wait(lambda name=name: f"ResourceQuota {name}" in run.status.get("message", ""))
        namespace.kubectl("delete", "quota", name)
    run.wait(lambda: run.pods)
