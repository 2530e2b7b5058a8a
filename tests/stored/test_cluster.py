"""What an operator of format 1 left in the cluster. An upgrade must read all of it, and restart nothing."""

import asyncio
import json
from dataclasses import replace
from datetime import datetime

import pytest

from kubetron.controller.policy.decide import decide
from kubetron.controller.policy.launch_check import is_unedited, resolve_launch
from kubetron.controller.policy.observation import LaunchCheck, Observation
from kubetron.controller.queue.store import ReservationStore
from kubetron.manifests.claim_pod import UNUSED_LABEL, recipe_annotation
from kubetron.manifests.placers.base import PlacerContext
from kubetron.manifests.pod import DEFAULT_METADATA
from kubetron.manifests.render import render
from kubetron.objects.pod import Pod
from kubetron.objects.recipe import RecipeResource, Workload
from kubetron.planning.gpu_labels import product_terms
from kubetron.planning.hardware import GPUS
from kubetron.planning.host import host_requests
from kubetron.recipe.launch import Launch
from kubetron.recipe.pod_template import REQUIRED
from kubetron.report import Report
from tests.stored.replay import V1, read_json

CLUSTER = V1 / "cluster"


@pytest.fixture(params=["llama", "deepseek", "lora", "bert", "retro"])
def stored(request):
    """Each file of one run, by its stem."""
    return {path.stem: read_json(path) for path in (CLUSTER / request.param).iterdir()}


def frozen_text(stored):
    return stored["objects"][0]["data"]["launch.json"]


def pod_templates(value):
    if isinstance(value, dict) and "containers" in value.get("spec", {}):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from pod_templates(each)


def with_todays_defaults(objects, recipe):
    """Adds what a new claim and the pods of a new workload have gained. Those that exist get none of it."""
    for claim in (each for each in objects if each["kind"] == "PersistentVolumeClaim"):
        claim["metadata"]["labels"][UNUSED_LABEL] = "true"
        claim["metadata"]["annotations"] = recipe_annotation(recipe)
    for pod in pod_templates(objects):
        for key, defaults in DEFAULT_METADATA.items():
            pod["metadata"][key] = defaults | pod["metadata"][key]
        resources = pod["spec"]["containers"][0].setdefault("resources", {})
        resources["requests"] = host_requests(recipe) | resources.get("requests", {})
        if gpu := GPUS.get(recipe.resources.device):
            pod["spec"]["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"] = product_terms(
                gpu.products
            )
    return objects


def test_a_launch_gives_the_same_objects(stored):
    """The first is its own ConfigMap, so it also opens whole and is written back byte for byte."""
    launch, labels = Launch.parse(frozen_text(stored)), stored["recipe"]["metadata"]["labels"]
    assert render(launch, PlacerContext(labels)) == with_todays_defaults(stored["objects"], launch.recipe)


def test_the_recipe_gives_the_same_launch_and_hash(stored):
    """As when its ConfigMap is lost. The copy of the preset beneath it is then today's."""
    resource, profile = RecipeResource.of(stored["recipe"]), read_json(CLUSTER / "profile.json")
    launch = resolve_launch(resource, None, profile, ["jobset", "pytorchjob", "job"])
    assert launch.hash == stored["recipe"]["status"]["launch"]["hash"]
    basis = Launch.parse(frozen_text(stored)).basis
    assert launch.model_copy(update={"basis": basis}).serialize() == frozen_text(stored)


@pytest.mark.parametrize("stored", ["llama"], indirect=True)
def test_an_edited_run_keeps_its_own_preset_and_is_not_refused_for_nccl(stored):
    """That preset had one node, on which today's budget leaves no room."""
    del stored["recipe"]["spec"]["resources"]["nodes"]
    resource, frozen = RecipeResource.of(stored["recipe"]), Launch.parse(frozen_text(stored))
    launch = resolve_launch(resource, frozen, None, ["jobset"])
    assert launch.recipe.resources.nodes == 1
    assert "NCCL's 4 communicators" in launch.warnings[0]


def test_a_status_and_a_report_open_whole(stored):
    assert RecipeResource.of(stored["recipe"]).status.to_json() == stored["recipe"]["status"]
    assert Report.model_validate(stored["report"]).to_json() == stored["report"]


def decide_on(stored):
    resource, launch = RecipeResource.of(stored["recipe"]), Launch.parse(frozen_text(stored))
    assert is_unedited(resource, launch)
    workload = stored["objects"][-1]
    workload["metadata"] |= {"uid": "w", "creationTimestamp": resource.created.isoformat()}
    seen = Observation(
        resource,
        LaunchCheck(launch, launch),
        datetime.fromisoformat(stored["recipe"]["status"]["progressTime"]),
        replace(Workload.of(workload), is_suspended=False),  # as once Kueue has admitted it
        tuple(map(Pod.of, stored["pods"])),
        leader_report=Report.model_validate(stored["report"]),
    )
    return decide(seen)


def test_a_run_that_trains_is_left_alone(stored):
    decision = decide_on(stored)
    assert (decision.action.name, decision.pod_actions, decision.events) == ("NONE", [], [])
    # The status gains what `kubectl get` shows, and is reworded.
    resources = Launch.parse(frozen_text(stored)).recipe.resources
    text = json.dumps(stored["recipe"]["status"]).replace("pod(s)", "pod" if resources.nodes == 1 else "pods")
    expected = json.loads(text) | {"reason": "Training"}
    expected["plan"]["gpus"] = resources.devices if resources.resource_name else 0
    assert decision.status.to_json() == expected


def test_a_workload_of_another_launch_would_be_stopped(stored):
    stored["objects"][-1]["metadata"]["labels"]["kubetron.dev/launch"] = "another"
    assert decide_on(stored).action.name == "STOP"


class OneConfigMap:
    """As much of an API server as a reservation needs."""

    def __init__(self, body=None):
        self.body = body

    async def list(self, *_, **__):
        yield self.body

    async def get(self, *_):
        return self.body

    async def create(self, body):
        self.body = body


def test_a_reservation_opens_whole():
    before, after = OneConfigMap(read_json(CLUSTER / "llama/assignment.json")), OneConfigMap()
    (reservation,) = asyncio.run(ReservationStore(before).read())
    asyncio.run(ReservationStore(after).write(reservation))
    assert after.body == before.body
