"""A run under Volcano or KAI: its wait, its preemption, its pods' labels, and the end of its PodGroup."""

import asyncio
from dataclasses import replace
from datetime import timedelta

import pytest

from kubetron.controller.kube.client import ApiError
from kubetron.controller.kube.companions import CompanionIndex, require_served
from kubetron.controller.observe.diagnostics import gather_diagnostics
from kubetron.controller.policy.observation import Action, Diagnostics
from kubetron.controller.policy.pod_actions import DeletePod, LabelPod
from kubetron.manifests import kinds, names
from kubetron.manifests.placers.registry import PLACERS
from kubetron.manifests.render import render
from kubetron.objects.status import Reason, RefusedError
from tests.support.recipes import OWNER
from tests.unit.controller.runs import START, Run

NO_ROOM = Diagnostics(placer_message="no room")
both = pytest.mark.parametrize("placer", ["volcano", "kai"])


def pending(pod, **fields):
    return replace(pod, node=None, running_since=None, **fields)


class PodGroups:
    """An API server that has one of the two kinds of PodGroup."""

    def __init__(self, kind, bodies=(), events=()):
        self.kind, self.events, self.lists = kind, events, 0
        self.bodies = {body["metadata"]["name"]: body for body in bodies}

    async def serves(self, kind):
        return kind == self.kind

    async def get(self, kind, namespace, name):
        return self.bodies.get(name) if kind == self.kind else None

    async def list(self, kind, namespace, **selectors):
        self.lists += 1
        if kind not in (self.kind, kinds.EVENT):
            raise ApiError(404, "not found")
        for body in self.events if kind == kinds.EVENT else list(self.bodies.values()):
            yield body

    async def delete(self, kind, namespace, name, uid):
        self.bodies[name]["metadata"]["deletionTimestamp"] = "now"
        if not self.bodies[name]["metadata"].get("finalizers"):
            del self.bodies[name]


def pod_group(run, **metadata):
    (body,) = [body for body in render(run.launch) if body["kind"] == "PodGroup"]
    body["spec"]["queue"] = "team"
    return body | {"metadata": body["metadata"] | {"uid": "g"} | metadata}


def see_waiting(placer, status, events=()):
    run = Run(placer=placer)
    api = PodGroups(
        PLACERS[placer].kind, [] if status is None else [pod_group(run) | {"status": status}], events
    )
    pods = [pending(pod) for pod in run.pods]
    diagnostics = asyncio.run(gather_diagnostics(api, None, run.launch, PLACERS[placer], run.workload, pods))
    return run.see(pods=tuple(pods), diagnostics=diagnostics)


def condition(kind, minute, **fields):
    return {"type": kind, "status": "True", "lastTransitionTime": f"2026-01-01T00:0{minute}:00Z", **fields}


NO_NODES = condition(
    "Unschedulable", 2, message="2/2 tasks unschedulable: 2 Pending. Origin reason is p1: no GPU"
)
OVER_QUOTA = [{"reason": "OverLimit", "message": "over the limit"}, {"message": "no GPU"}]


@pytest.mark.parametrize(
    ("placer", "status", "said"),
    [
        ("volcano", {"phase": "Inqueue", "conditions": [NO_NODES, condition("Scheduled", 1)]}, ": no GPU"),
        ("volcano", {"phase": "Pending", "conditions": [NO_NODES]}, ": queue resource quota insufficient"),
        ("volcano", {"conditions": [NO_NODES, condition("Scheduled", 3)]}, "; it has given no reason"),
        (
            "kai",
            {"schedulingConditions": [condition("Any", 1, reasons=OVER_QUOTA)]},
            ": over the limit; no GPU",
        ),
        ("kai", {"schedulingConditions": [condition("Any", 1, message="no GPU")]}, ": no GPU"),
        ("kai", {}, "; it has given no reason"),
    ],
)
def test_a_run_whose_pods_are_pending_is_queued_with_the_schedulers_reason(placer, status, said):
    event = {"message": "queue resource quota insufficient", "lastTimestamp": START.isoformat()}
    after = see_waiting(placer, status, [event]).status
    assert (after.phase, after.condition("Scheduled").reason) == ("Queued", "Queued")
    assert after.message.startswith(f"waiting for {PLACERS[placer].title} in its queue team{said}")


@both
def test_a_run_whose_pod_group_was_deleted_starts_again(placer):
    assert see_waiting(placer, None).action is Action.STOP


@both
def test_no_timeout_takes_a_waiting_run_out_of_its_queue(placer):
    run = Run(placer=placer).training()
    for _ in range(3):
        decision = run.see(10_000, pods=tuple(map(pending, run.pods)), diagnostics=NO_ROOM)
        assert (decision.status.phase, decision.action, decision.pod_actions) == ("Queued", Action.NONE, [])
        assert not any(event.is_warning for event in decision.events)
    assert (decision.status.tenure.release, decision.status.avoided_nodes) == (None, [])


@both
def test_when_one_pod_is_preempted_the_others_leave_too(placer):
    run = Run(placer=placer).training()
    kept, taken = run.pods
    decision = run.see(pods=(kept, replace(taken, is_deleting=True, is_preempted=True)))
    assert (decision.status.phase, decision.action) == ("Queued", Action.NONE)
    assert decision.pod_actions == [DeletePod(kept)]


@both
@pytest.mark.parametrize(("seconds", "leave"), [(1, True), (0, False)], ids=["since", "before they came"])
def test_the_others_also_leave_after_an_eviction_that_only_an_event_tells_of(placer, seconds, leave):
    run = Run(placer=placer).training()
    event = {"reason": "Evict", "lastTimestamp": (START + timedelta(seconds=seconds)).isoformat()}
    api, pods = (
        PodGroups(PLACERS[placer].kind, [pod_group(run)], [event]),
        [run.pods[0], pending(run.pods[1])],
    )
    found = asyncio.run(gather_diagnostics(api, None, run.launch, PLACERS[placer], run.workload, pods))
    assert run.see(5, pods=tuple(pods), diagnostics=found).pod_actions == [DeletePod(pods[0])] * leave


@both
def test_pods_wait_for_a_replacement_for_gang_seconds_and_then_leave_with_no_penalty(placer):
    run = Run(placer=placer, recovery={"gangSeconds": 100}).training()
    short = {"pods": (run.pods[0], pending(run.pods[1])), "diagnostics": NO_ROOM}
    run.see(**short)
    patient = run.see(99, **short)
    assert (patient.status.phase, patient.pod_actions) == ("Recovering", [])
    decision = run.see(1, **short)
    assert (decision.pod_actions, decision.status.tenure.release) == ([DeletePod(run.pods[0])], None)


@both
def test_bound_pods_that_never_start_give_up_their_nodes(placer):
    run = Run(placer=placer, recovery={"gangSeconds": 100})
    stuck = tuple(replace(pod, running_since=None) for pod in run.pods)
    run.see(pods=stuck)
    assert run.see(100, pods=stuck).status.tenure.release


@both
def test_a_replacement_is_labeled_with_the_subgroup_of_its_index(placer):
    run = Run(4, placer, model={"layers": 2}, parallelism={"pipeline": 2})
    new = pending(run.pods[3], subgroup_axes=("pipeline",))
    assert run.see(pods=(*run.pods[:3], new)).pod_actions == [
        LabelPod(new, {PLACERS[placer].subgroup_label: "1"})
    ]


def test_an_upgrade_leaves_alone_a_live_run_that_has_a_queue_label():
    run = Run(placer="auto")
    run.resource = replace(run.resource, labels={"kai.scheduler/queue": "team"})
    decision = run.see(workload=replace(run.workload, route="kubetron"), leader_report=run.report())
    assert (decision.status.phase, decision.action) == ("Running", Action.NONE)


def test_a_new_operator_finds_and_deletes_a_runs_companions_and_no_others():
    run = Run(placer="kai")
    theirs = pod_group(run, name="theirs", labels={names.UID_LABEL: "another"})
    api = PodGroups(kinds.KAI_POD_GROUP, [pod_group(run), theirs])
    index = CompanionIndex(api)
    assert asyncio.run(index.delete(OWNER))
    assert asyncio.run(index.of(OWNER)) == set()
    assert (list(api.bodies), api.lists) == (["theirs"], len(kinds.COMPANIONS))


def test_a_companion_has_not_gone_while_a_finalizer_holds_it():
    api = PodGroups(kinds.KAI_POD_GROUP, [pod_group(Run(placer="kai"), finalizers=["held"])])
    index = CompanionIndex(api)
    assert not asyncio.run(index.delete(OWNER))
    api.bodies.clear()
    assert asyncio.run(index.delete(OWNER))


def test_the_pod_group_of_one_scheduler_does_not_pass_for_the_others():
    objects = render(Run(placer="volcano").launch)
    with pytest.raises(
        RefusedError, match=r"no PodGroup of scheduling\.volcano\.sh/v1beta1; install Volcano"
    ):
        asyncio.run(require_served(PodGroups(kinds.KAI_POD_GROUP), objects, Reason.REJECTED))
