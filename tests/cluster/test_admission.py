"""What the operator makes of a recipe. No pod here ever starts."""

import json

import pytest

from tests.support.cluster import kubectl, operator_down, restart_operator, uids
from tests.support.markers import exclusive
from tests.support.recipes import parked


def frozen_recipe(run):
    stored = run.namespace.get("configmaps", f"first-{run.status['launch']['hash']}")
    return json.loads(stored["data"]["launch.json"])["recipe"]


@pytest.fixture
def profile(namespace):
    def apply(defaults):
        metadata = {"name": namespace.name}
        body = {"apiVersion": "kubetron.dev/v1alpha1", "kind": "TrainingProfile", "metadata": metadata}
        namespace.apply(body | {"spec": {"defaults": defaults}})

    yield apply
    kubectl("delete", "trainingprofile", namespace.name, "--ignore-not-found")


def test_a_bad_recipe_gets_every_problem_and_makes_nothing_until_mended(namespace):
    namespace.bypass_webhook()
    run = namespace.submit(parked(parallelism={"tensor": 3}))
    message = run.wait_for_condition("Validated", "False", "InvalidRecipe")["message"]
    assert "spec.resources.nodes: 1 x 1 = 1 devices" in message
    assert "spec.parallelism.tensor: 4 attention heads cannot be shared evenly by 3 ranks" in message
    assert namespace.made_by_kubetron() == set()
    assert run.wait(lambda: run.events) == [("Warning", "InvalidRecipe")]

    run.edit(parallelism={"tensor": 1})
    run.wait_for_condition("Validated")
    run.wait(lambda: run.pods)


def test_the_claim_alone_outlives_the_recipe(namespace):
    run = namespace.submit(parked())
    run.wait(lambda: run.pods)
    claim = ("PersistentVolumeClaim", "first-checkpoints")
    frozen = ("ConfigMap", f"first-{run.status['launch']['hash']}")
    assert namespace.made_by_kubetron() == {claim, frozen, ("Service", "first-leader"), ("Job", "first")}
    assert "finalizers" not in run.body["metadata"]

    namespace.kubectl("delete", "ktr", "first")
    run.wait(lambda: namespace.made_by_kubetron() == {claim} and not namespace.list("pods"))


def test_a_rejected_pod_template_is_explained_and_makes_nothing(namespace):
    namespace.bypass_webhook()
    run = namespace.submit(parked(podTemplate={"spec": {"nodeSelektor": {"a": "b"}}}))
    assert "nodeSelektor" in run.wait_for_condition("Validated", "False", "Rejected")["message"]
    assert namespace.made_by_kubetron() == set()


def test_a_recipe_waits_for_its_profile_and_follows_it_until_its_first_step(namespace, profile):
    run = namespace.submit(parked(profile=namespace.name))
    run.wait_for_condition("Validated", "False", "ProfileNotFound")
    profile({"image": "first:1"})
    run.wait_for_condition("Validated")
    before = run.status["launch"]

    profile({"image": "second:2"})
    run.wait(lambda: run.status["launch"] != before)
    assert frozen_recipe(run)["image"] == "second:2"


def test_a_refused_edit_leaves_the_pods_alone_and_suspend_still_works(namespace):
    namespace.bypass_webhook()
    run = namespace.submit(parked())
    (pod,) = run.wait(lambda: run.pods)
    for edit, reason, words in [
        ({"podTemplate": {"spec": {"priority": "high"}}}, "Rejected", "priority"),
        (
            {"model": {"layers": 8}},
            "InvalidRecipe",
            "spec.model.layers: it cannot change after launch, from 4 to 8",
        ),
    ]:
        run.edit(**edit)
        assert words in run.wait_for_condition("Validated", "False", reason)["message"]
        assert [other["metadata"]["uid"] for other in run.pods] == [pod["metadata"]["uid"]]

    run.edit(suspend=True)
    run.wait_for_condition("Suspended")
    assert run.pods == []


def test_an_edit_replaces_the_workload_and_its_config_map(namespace):
    run = namespace.submit(parked())
    run.wait(lambda: run.pods)
    run.edit(resources={"devicesPerNode": 2})
    run.wait_for_condition("Validated")
    launch = run.status["launch"]["hash"]
    run.wait(lambda: [pod["metadata"]["labels"]["kubetron.dev/launch"] for pod in run.pods] == [launch])
    assert run.status["plan"]["layout"] == "dp2"

    def config_maps():
        return [name for kind, name in namespace.made_by_kubetron() if kind == "ConfigMap"]

    run.wait(lambda: config_maps() == [f"first-{launch}"])  # the old one goes after the new Job has come


def test_a_recipe_born_suspended_makes_nothing(namespace):
    run = namespace.submit(parked(suspend=True))
    run.wait_for_condition("Suspended")
    assert run.status["plan"]["layout"] == "dp1"
    assert namespace.made_by_kubetron() == set()


def test_someone_elses_job_of_the_same_name_is_left_alone(namespace):
    namespace.kubectl("create", "job", "first", "--image=example")
    uid = namespace.get("jobs", "first")["metadata"]["uid"]
    run = namespace.submit(parked())
    assert "Job first" in run.wait_for_condition("Scheduled", "False", "NameInUse")["message"]
    run.edit(suspend=True)
    run.wait_for_condition("Suspended")
    assert namespace.get("jobs", "first")["metadata"]["uid"] == uid


@exclusive
def test_an_operator_restart_writes_nothing(namespace):
    run = namespace.submit(parked(env=[{"name": "LARGE", "value": "x" * 100_000}]))
    run.wait_for_condition("Scheduled", "False", "Unschedulable")
    version = run.body["metadata"]["resourceVersion"]
    restart_operator()
    namespace.submit(parked(suspend=True), "witness").wait_for_condition("Suspended")
    assert run.body["metadata"]["resourceVersion"] == version


@exclusive
def test_a_launch_that_cannot_be_read_is_explained_and_its_pods_are_left_alone(namespace):
    run = namespace.submit(parked())
    pods = uids(run.wait(lambda: run.pods))
    name = f"first-{run.status['launch']['hash']}"
    later = json.loads(namespace.get("configmaps", name)["data"]["launch.json"]) | {"formatVersion": 2}
    with operator_down():
        namespace.kubectl("delete", "configmap", name)
        namespace.kubectl("create", "configmap", name, f"--from-literal=launch.json={json.dumps(later)}")
    message = run.wait_for_condition("Validated", "False", "LaunchUnreadable")["message"]
    assert f"ConfigMap {name}" in message
    assert "formatVersion" in message

    run.edit(schedule={"decaySteps": later["recipe"]["schedule"]["decaySteps"]})
    namespace.kubectl("delete", "configmap", name)
    run.wait_for_condition("Validated")
    assert frozen_recipe(run) == later["recipe"]
    assert uids(run.pods) == pods


def test_a_namespace_with_a_live_run_can_be_deleted(namespace):
    run = namespace.submit(parked())
    run.wait(lambda: run.pods)
    assert "deleted" in kubectl("delete", "namespace", namespace.name, "--timeout=90s").stdout
