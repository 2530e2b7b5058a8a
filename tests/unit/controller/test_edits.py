"""Edits that wait, profiles that are corrected, sizes that change, and recipes that expire."""

import asyncio
from dataclasses import replace
from datetime import timedelta

import pytest

from kubetron.controller.observe.placement import SchedulerClient
from kubetron.controller.policy.observation import Action
from kubetron.controller.queue.scheduler import GangScheduler
from kubetron.objects.pod import PodUsage
from kubetron.objects.status import Reason, StatusReason
from kubetron.placement.cluster import Node
from kubetron.recipe.merge import merge
from kubetron.report import Activity, Cause, Outcome
from tests.support.hollow_nodes import ON_HOLLOW_NODES, hollow_node
from tests.support.recipes import launch_of
from tests.unit.controller.claims import ClaimsApi, claim
from tests.unit.controller.recipes import Operator
from tests.unit.controller.runs import Run

NO_ROOM = StatusReason(Reason.WAITING_FOR_NODES, "it needs 2 nodes")
LONG = {"training": {"steps": 100}}


def with_image(image, **defaults):
    return {"defaults": {"image": image, **defaults}}


def hash_of(operator):
    return operator.status("one").launch.hash


def recipe_in_force(operator):
    return operator.launches.frozen(operator.recipes["one"].owner.uid).recipe


@pytest.fixture
def operator():
    operator = Operator(default=with_image("trainer:dve"))
    operator.edit("one", **LONG)
    return operator


def test_an_edit_waits_with_one_event_and_applies_once_it_can(operator):
    operator.train("one", 5)
    before, operator.obstacle = hash_of(operator), NO_ROOM
    operator.store("one", resources={"nodes": 2})
    first = operator.train("one", 6)
    operator.restart()
    second = operator.train("one", 7)
    assert (first.action, second.action, hash_of(operator)) == (Action.NONE, Action.NONE, before)
    assert [event.reason for event in first.events + second.events] == ["EditPending"]
    assert (second.status.phase, second.status.holds("Validated")) == ("Running", True)
    assert (second.status.reason, second.status.condition("EditPending").reason) == (
        "EditPending",
        "WaitingForNodes",
    )
    assert second.status.message.startswith("the edit waits, and the run goes on as it was: it needs 2 nodes")

    operator.obstacle = None
    assert operator.reconcile("one").status.condition("EditPending") is None
    assert recipe_in_force(operator).resources.nodes == 2


def test_undoing_an_edit_that_waits_changes_nothing(operator):
    before = operator.train("one", 5).status.launch.hash
    operator.obstacle = NO_ROOM
    for nodes in (2, 1):
        operator.store("one", resources={"nodes": nodes})
        decision = operator.train("one", 6)
    assert (decision.action, hash_of(operator), len(operator.api.config_maps)) == (Action.NONE, before, 1)
    assert decision.status.condition("EditPending") is None


def test_a_decay_that_waits_is_not_taken_for_accepted(operator):
    operator.train("one", 5)
    operator.obstacle = NO_ROOM
    operator.store("one", schedule={"decaySteps": 100})
    operator.train("one", 6)
    operator.obstacle = None
    assert operator.reconcile("one").status.launch.hash.endswith("-d")


@pytest.mark.parametrize("has_trained", [False, True])
def test_a_run_with_no_nodes_takes_an_edit_at_once(operator, has_trained):
    if has_trained:
        operator.train("one", 5)
        operator.edit("one", suspend=True)
    operator.obstacle = NO_ROOM
    operator.edit("one", suspend=False, resources={"nodes": 2})
    assert recipe_in_force(operator).resources.nodes == 2


def obstacle(placer="kubetron", busy=(), objects=(), running=(), admitted=(), **edit):
    """For a run on one of two nodes. Admission adds `admitted` to a pod's spec."""
    devices = {"devicesPerNode": 8, "resourceName": "nvidia.com/gpu"}
    run = Run(1, placer, podTemplate=merge(ON_HOLLOW_NODES, dict(running)), storage={"claimName": "runs"})
    frozen = launch_of(
        spec := merge(run.resource.spec, {"resources": devices, "training": {"globalBatchSize": 48}})
    )
    cache, gpus = Operator().cache, {"nvidia.com/gpu": 8000}
    cache.nodes = {name: Node.of(hollow_node(name)) for name in ("n0", "n1")}
    users = {"n0": frozen.owner.uid} | dict.fromkeys(busy, "another")
    cache.pod_usage = {node: PodUsage(node, gpus, uid, is_lasting=False) for node, uid in users.items()}
    api = ClaimsApi(claim("runs", "ReadWriteMany"), *objects)
    api.admitted = dict(admitted)
    client = SchedulerClient(api, cache, GangScheduler(cache, None, notify=print))
    return asyncio.run(client.admit_edit(run.resource, frozen, launch_of(merge(spec, edit))))


def from_config_map(**more):
    return [{"name": "A", "valueFrom": {"configMapKeyRef": {"name": "settings", "key": "a"} | more}}]


SETTINGS = {"kind": "ConfigMap", "metadata": {"name": "settings"}, "data": {"a": "1"}}


@pytest.mark.parametrize("placer", ["kubetron", "scheduler", "kueue"])
@pytest.mark.parametrize(
    ("edit", "reason", "words"),
    [
        ({"resources": {"nodes": 3}}, "CannotFit", "3 nodes"),
        ({"resources": {"nodes": 2}, "busy": ["n1"]}, "WaitingForNodes", "counting the run's own nodes"),
        ({"podTemplate": {"spec": {"nodeSelector": {"pool": "hundred"}}}}, "CannotFit", "1 node"),
        ({"admitted": {"overhead": {"memory": "9Ti"}}}, "CannotFit", "memory"),
        ({"volumes": [{"claimName": "corpsu", "mountPath": "/data"}]}, "ClaimUnbound", "corpsu"),
        ({"podTemplate": {"spec": {"serviceAccountName": "trianer"}}}, "ObjectMissing", "trianer"),
        ({"env": from_config_map()}, "ObjectMissing", "no ConfigMap settings"),
        ({"env": from_config_map(key="b"), "objects": [SETTINGS]}, "ObjectMissing", "has no key b"),
    ],
)
def test_what_keeps_an_edit_waiting(placer, edit, reason, words):
    found = obstacle(placer, **edit)
    assert (found.reason, words in found.message) == (reason, True)


@pytest.mark.parametrize(
    "edit",
    [
        {"resources": {"nodes": 2}},
        {"optimizer": {"lr": 0.5}, "busy": ["n1"]},
        {"env": from_config_map(optional=True)},
        {"env": from_config_map(), "objects": [SETTINGS]},
        {"optimizer": {"lr": 0.5}, "placer": "scheduler", "running": {"spec": {"nodeSelector": {"a": "b"}}}},
    ],
)
def test_what_does_not(edit):
    assert obstacle(**edit) is None


@pytest.mark.parametrize(
    "corrected",
    [
        with_image("trainer:dev", env=[{"name": "NIC", "value": "eth9"}]),
        with_image("trainer:dve", env=[{"name": "NIC", "value": "eth0"}]),
        with_image("trainer:dve", env=[{"name": "NIC", "value": "eth9"}], storage={"storageClassName": "a"}),
        with_image("trainer:dve", env=[{"name": "NIC", "value": "eth9"}])
        | {"topology": [{"name": "rack", "nodeLabel": "example.com/rack"}]},
    ],
)
def test_a_run_with_no_step_follows_its_profile_once(corrected):
    operator = Operator(default=with_image("trainer:dve", env=[{"name": "NIC", "value": "eth9"}]))
    first = operator.edit("one").status.launch.hash
    operator.set_profile("default", corrected)
    second = operator.reconcile("one").status.launch.hash
    operator.restart()
    assert first != second == operator.reconcile("one").status.launch.hash
    assert operator.launches.frozen("uid-0").basis.profile == corrected


def test_a_change_that_the_recipe_overrides_restarts_nothing_and_is_resolved_once(operator, monkeypatch):
    before = operator.edit("one", image="mine:1").status.launch
    operator.set_profile("default", with_image("trainer:dev"))
    assert operator.reconcile("one").status.launch == before
    monkeypatch.setattr("kubetron.controller.launches.resolve_launch", None)
    assert operator.reconcile("one").status.launch == before


def test_a_run_that_has_trained_keeps_its_profile_through_edits_and_attempts(operator):
    operator.train("one", 5)
    operator.set_profile("default", with_image("trainer:dev"))
    operator.train("one", 6, cause=Cause.OUT_OF_MEMORY, outcome=Outcome.FAILED)
    operator.edit("one", attempt=1)
    assert (recipe_in_force(operator).image, recipe_in_force(operator).attempt) == ("trainer:dve", 1)


def test_a_run_that_failed_before_a_step_follows_only_once_it_is_tried_again(operator):
    operator.train("one", None, cause=Cause.OUT_OF_MEMORY, outcome=Outcome.FAILED)
    operator.set_profile("default", with_image("trainer:dev"))
    assert operator.reconcile("one").status.phase == "Failed"
    operator.edit("one", attempt=1)
    assert recipe_in_force(operator).image == "trainer:dev"


@pytest.mark.parametrize(
    ("report", "image"),
    [
        ({"activity": Activity.PREPARING_DATA}, "trainer:dve"),
        ({"activity": Activity.TRAINING, "step": 1}, "trainer:dve"),
        ({"activity": Activity.DOWNLOADING, "recovering": True}, "trainer:dev"),
        ({"activity": Activity.STARTING}, "trainer:dev"),
    ],
)
def test_workers_that_are_well_under_way_are_not_stopped_for_a_profile(operator, report, image):
    launch = operator.launches.frozen("uid-0")
    operator.set_profile("default", with_image("trainer:dev"))
    leader = Run().report(**{"step": 0, "identity": launch.identity} | report)
    operator.reconcile("one", leader_report=leader)
    assert recipe_in_force(operator).image == image


def test_an_edit_of_the_size_or_the_ttl_restarts_nothing(operator, monkeypatch):
    before = operator.train("one", 5).status.launch.hash
    operator.store("one", storage={"size": "1Ki"})
    assert operator.train("one", 6).status.warnings[0].startswith("spec.storage.size: 1Ki holds 0")
    operator.store("one", storage={"size": "50Gi"})
    assert operator.train("one", 7).status.warnings == []

    operator.restart()
    monkeypatch.setattr("kubetron.controller.launches.resolve_launch", None)  # as an upgrade might change it
    operator.store("one", ttlSecondsAfterFinished=5)
    decision = operator.train("one", 8)
    assert (decision.action, decision.is_expired, hash_of(operator)) == (Action.NONE, False, before)
    assert recipe_in_force(operator).storage.size == "50Gi"


def test_the_default_size_grows_with_the_checkpoints_kept_and_never_shrinks():
    operator = Operator()
    operator.edit("one", model={"hiddenSize": 1024, "ffnHiddenSize": 4096}, **LONG)
    operator.train("one", 5)
    sizes = []
    for kept in (2, 20, 2):
        operator.edit("one", checkpoint={"keepLast": kept})
        sizes.append(int(recipe_in_force(operator).storage.size.removesuffix("Gi")))
    assert sizes[0] < sizes[1] == sizes[2]


@pytest.mark.parametrize(
    ("storage", "fix"),
    [
        ({"path": "team/other"}, "undo the edit"),
        ({"storageClassName": "fast"}, "storage.claimName"),
        ({"accessMode": "ReadWriteMany"}, "storage.claimName"),
    ],
)
def test_storage_is_fixed_from_the_first_step(operator, storage, fix):
    assert operator.ask("one", storage=storage) is None
    operator.train("one", 5)
    assert fix in operator.ask("one", storage=storage)


def test_the_folder_is_copied_from_the_claim_that_has_it_through_further_edits(operator):
    operator.train("one", 5, saved=5)
    for name in ("shraed", "shared"):
        status = operator.edit("one", storage={"claimName": name}).status
        assert (status.moving_from, status.folder.claim_name) == ("one-checkpoints", name)


def test_a_folder_that_turned_the_run_away_is_not_copied(operator):
    operator.train("one", None, cause=Cause.FOLDER_MISMATCH, outcome=Outcome.FAILED)
    assert operator.edit("one", storage={"claimName": "other"}).status.moving_from is None


@pytest.mark.parametrize(
    "ending", [{"outcome": Outcome.SUCCEEDED}, {"outcome": Outcome.FAILED, "cause": Cause.OUT_OF_MEMORY}]
)
def test_a_recipe_expires_by_when_it_ended_whoever_is_looking(operator, ending):
    before = operator.train("one", 100, saved=100, **ending).status
    operator.now += timedelta(seconds=100)
    assert operator.reconcile("one").requeue_after is None
    decision = operator.edit("one", ttlSecondsAfterFinished=130)
    assert (decision.is_expired, decision.requeue_after) == (False, 30)
    assert (decision.status.phase, decision.status.launch) == (before.phase, before.launch)
    operator.restart()
    operator.now += timedelta(seconds=30)
    assert operator.reconcile("one").is_expired


@pytest.mark.parametrize("suspend", [False, True])
def test_an_edit_that_reopens_the_run_saves_it(operator, suspend):
    operator.edit("one", ttlSecondsAfterFinished=60)
    operator.train("one", 100, saved=100, outcome=Outcome.SUCCEEDED)
    operator.now += timedelta(hours=1)
    assert not operator.edit("one", training={"steps": 200}, suspend=suspend).is_expired
    operator.put(replace(resource := operator.recipes["one"], spec=resource.spec | {"suspend": False}))
    assert operator.train("one", 200, saved=200, outcome=Outcome.SUCCEEDED).status.phase == "Succeeded"
    assert operator.reconcile("one").requeue_after == 60
