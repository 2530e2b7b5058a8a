"""What the operator makes of Kueue's answers to dry runs. tests/cluster has the real Kueue."""

import asyncio
from dataclasses import replace

import pytest
import yaml

from kubetron.controller.kube.client import ApiError
from kubetron.controller.observe.kueue import KueueProbe
from kubetron.controller.policy.observation import LaunchCheck, Observation
from kubetron.manifests.backends.registry import BACKENDS_BY_KIND
from kubetron.manifests.placers.base import PlacerContext
from kubetron.manifests.placers.kueue import QUEUE_LABEL, explain_wait
from kubetron.manifests.render import pod_spec, render
from kubetron.objects.recipe import Workload
from kubetron.placement.cluster import pod_requests
from tests.support.recipes import launch_of, tiny
from tests.unit.controller.recipes import Objects, Operator
from tests.unit.controller.runs import START

EVERY_KIND = ("Job", "JobSet", "PyTorchJob")


class WithKueue(Objects):
    """Serves every kind, and suspends a workload as Kueue's webhook does."""

    def __init__(self, managed=EVERY_KIND, takes_all=False):
        super().__init__({"default": {}})
        self.managed, self.takes_all, self.dry_runs, self.is_down = managed, takes_all, 0, False

    async def serves(self, kind):
        return True

    async def create(self, body, dry_run=False):
        if not dry_run or body["kind"] not in BACKENDS_BY_KIND:
            return await super().create(body, dry_run)
        self.dry_runs += 1
        if self.is_down:
            raise ApiError(500, "failed calling webhook")
        if body["kind"] in self.managed and (self.takes_all or QUEUE_LABEL in body["metadata"]["labels"]):
            return body | {"spec": BACKENDS_BY_KIND[body["kind"]].suspend(body["spec"])}
        return body


def operator_with(api):
    operator = Operator()
    operator.api = api
    operator.restart()
    return operator


def default_placer(probe, backend="job", route=None, is_suspended=False, **options):
    spec = tiny(scheduling={"backend": backend})
    resource = replace(Operator().changed("first"), spec=spec)
    workload = route and Workload("w", None, None, START, route=route, is_suspended=is_suspended)
    seen = Observation(resource, LaunchCheck(launch_of(spec)), START, workload)
    return asyncio.run(probe.default_placer(seen, **options))


@pytest.mark.parametrize(
    ("managed", "asked", "made"),
    [
        (EVERY_KIND, "auto", "JobSet"),
        (("Job", "PyTorchJob"), "auto", "PyTorchJob"),
        (("Job",), "auto", "Job"),
        ((), "auto", "JobSet"),
        (("Job",), "jobset", "JobSet"),
    ],
)
def test_auto_passes_over_a_kind_that_kueue_does_not_manage(managed, asked, made):
    operator = operator_with(WithKueue(managed))
    assert operator.edit("first", scheduling={"backend": asked}).status.workload.kind == made


def test_a_run_keeps_its_kind_when_kueue_drops_it():
    operator = operator_with(WithKueue())
    before = operator.edit("first").status
    operator.api.managed = ("Job",)
    operator.restart()
    after = operator.edit("first", training={"steps": 77}).status
    assert after.launch != before.launch
    assert after.workload.kind == "JobSet"


def test_kubetrons_placer_is_refused_by_name_where_kueue_takes_everything():
    operator = operator_with(WithKueue(takes_all=True))
    assert "use auto or kueue" in operator.ask("first", scheduling={"placer": "kubetron"})
    assert operator.ask("first", scheduling={"placer": "auto"}) is None


@pytest.mark.parametrize(
    ("backend", "placer"),
    [("job", "kueue"), ("jobset", "kueue"), ("trainjob", "kueue"), ("pytorchjob", "kubetron")],
)
def test_a_run_is_kueues_if_kueue_would_take_a_job_below_it(backend, placer):
    assert default_placer(KueueProbe(WithKueue(("Job",), takes_all=True)), backend) == placer


@pytest.mark.parametrize(("route", "other"), [("kubetron", "kueue"), ("kueue", "kubetron")])
def test_only_a_suspended_workload_changes_hands_and_only_on_an_answer(route, other):
    api = WithKueue(takes_all=other == "kueue")
    assert default_placer(KueueProbe(api), route=route) == route
    assert api.dry_runs == 0
    assert default_placer(KueueProbe(api), route=route, is_suspended=True) == other
    api.is_down = True
    assert default_placer(KueueProbe(api), route=route, is_suspended=True) == route


def test_waiting_runs_share_an_answer_and_a_start_asks_again():
    probe = KueueProbe(api := WithKueue())
    assert default_placer(probe) == "kubetron"
    api.takes_all = True
    assert (default_placer(probe), api.dry_runs) == ("kubetron", 1)
    assert default_placer(probe, afresh=True) == default_placer(probe) == "kueue"


def test_only_kueue_gets_the_parameters_of_a_provisioning_request():
    parameters = {"provreq.kueue.x-k8s.io/maxRunDurationSeconds": "600"}
    context = PlacerContext(recipe_annotations=parameters | {"note": "mine"})
    launch = launch_of(tiny())
    assert (
        render(launch, replace(context, default_placer="kueue"))[-1]["metadata"]["annotations"] == parameters
    )
    assert "annotations" not in render(launch, context)[-1]["metadata"]


@pytest.mark.parametrize(
    ("queue", "reserved", "state", "message"),
    [
        (
            "team",
            "True",
            "Pending",
            "Kueue: its quota is reserved; admission check nodes is Pending: no stock",
        ),
        ("team", "False", "Pending", "Kueue: no quota"),
        ("team", "False", "Retry", "Kueue: no quota; admission check nodes is Retry: no stock"),
        (
            "",
            "False",
            "Pending",
            f"Kueue admits the run only from a queue; give the recipe the label {QUEUE_LABEL}",
        ),
    ],
)
def test_an_admission_check_is_shown_once_it_is_what_holds_the_run(queue, reserved, state, message):
    status = {
        "conditions": [{"type": "QuotaReserved", "status": reserved, "message": "no quota"}],
        "admissionChecks": [{"name": "nodes", "state": state, "message": "no stock"}, {"state": "Ready"}],
    }
    workload = {"metadata": {"creationTimestamp": ""}, "spec": {"queueName": queue}, "status": status}
    assert explain_wait([workload]) == message


@pytest.mark.parametrize("name", ["cpu", "memory"])
def test_a_cluster_queue_of_gpus_alone_gets_advice_that_leaves_only_gpus_requested(name):
    said = f"couldn't assign flavors to pod set node: resource {name} unavailable in ClusterQueue"
    status = {"conditions": [{"type": "QuotaReserved", "status": "False", "message": said}]}
    message = explain_wait(
        [{"metadata": {"creationTimestamp": ""}, "spec": {"queueName": "q"}, "status": status}]
    )
    assert f"{name} unavailable in ClusterQueue; waiting will not help" in message
    advised = launch_of(tiny(**yaml.safe_load(message.rpartition("or set ")[2])))
    assert pod_requests(pod_spec(advised)).keys() == {"pods"}
