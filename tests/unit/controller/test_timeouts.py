"""Queueing, the gang timeout, the deadline and goodput, on a virtual clock."""

from dataclasses import replace
from datetime import timedelta

import pytest

from kubetron.controller.policy.observation import Action, Diagnostics
from kubetron.controller.policy.pod_actions import DeletePod, PinPod
from kubetron.controller.queue.types import ScheduleResult
from kubetron.manifests.placers.kueue import explain_wait
from kubetron.objects.pod import PodIssue
from kubetron.objects.status import Reason, StatusReason
from kubetron.report import Outcome
from tests.unit.controller.queues import queue_entry
from tests.unit.controller.runs import START, Run, ended

GRANTED = ScheduleResult(queue_entry("first", 2), ("n0", "n1"))
SHORT = replace(GRANTED, wait_reason=StatusReason(Reason.WAITING_FOR_NODES, "needs 2 nodes, 1 has them"))
NOTHING = {"workload": None, "pods": ()}


def gated(pod):
    return replace(pod, node=None, running_since=None, gated_terms=[])


def test_a_run_starts_only_on_a_schedule_result_and_one_that_waits_is_left_alone():
    run = Run(placer="kubetron")
    assert run.see(**NOTHING).action is Action.NONE
    queued = run.see(schedule_result=SHORT, **NOTHING)
    assert (queued.status.phase, queued.status.message) == ("Queued", "needs 2 nodes, 1 has them")
    assert (queued.action, queued.requeue_after) == (Action.NONE, None)
    assert run.see(3600, **NOTHING).status == queued.status  # as after a restart of the operator
    assert run.see(schedule_result=GRANTED, **NOTHING).action is Action.START


def test_no_pod_is_pinned_until_all_exist():
    run = Run(placer="kubetron")
    pods = tuple(map(gated, run.pods))
    assert run.see(pods=pods[:1], schedule_result=GRANTED).pod_actions == []
    assert run.see(pods=pods, schedule_result=SHORT).pod_actions == []
    run = Run(placer="kubetron")
    assert run.see(pods=pods, schedule_result=GRANTED).pod_actions == [
        PinPod(pods[0], "n0"),
        PinPod(pods[1], "n1"),
    ]


def test_a_pod_that_is_pinned_to_a_node_it_no_longer_has_is_replaced():
    run = Run(placer="kubetron")
    pods = (run.pods[0], replace(run.pods[1], node=None, running_since=None, pinned_to="taken"))
    assert run.see(pods=pods, schedule_result=GRANTED).pod_actions == [DeletePod(pods[1])]


def test_a_gang_with_no_spare_releases_its_nodes_after_gang_seconds_and_keeps_its_place():
    run = Run(placer="kubetron").training()
    broken = {"pods": (run.pods[0], gated(run.pods[1])), "schedule_result": SHORT}
    actions = [run.see(after, **broken).action for after in (0, 899, 1, 0)]
    assert actions == [Action.NONE] * 3 + [Action.STOP]
    again = run.see(1, schedule_result=GRANTED, **NOTHING)
    assert (again.action, again.status.tenure.release.queued_time) == (Action.START, None)


def test_a_run_that_cannot_start_on_its_nodes_goes_to_the_back_for_longer_each_time():
    run, pauses = Run(placer="kubetron"), []
    pods = tuple(replace(pod, running_since=None, issue=PodIssue("ErrImagePull", "no")) for pod in run.pods)
    for attempt in range(3):
        run.workload = replace(run.workload, uid=f"w{attempt}")
        for after in (1000, 900, 0):
            run.see(after, pods=pods, schedule_result=GRANTED)
        waiting = run.see(**NOTHING)
        release = waiting.status.tenure.release
        assert (waiting.status.phase, release.queued_time) == ("Queued", run.now)
        assert "ErrImagePull" in waiting.status.message
        pauses.append((release.retry_time - run.now).seconds)
    assert pauses == [15, 30, 60]
    run.workload = replace(run.workload, uid="good")
    assert run.see(60, leader_report=run.report(), schedule_result=GRANTED).status.tenure.release is None


def test_nodes_stay_reserved_for_a_minute_at_most_for_a_run_that_can_make_no_pod():
    run = Run(placer="kubetron")
    refused = {
        "pods": (),
        "schedule_result": GRANTED,
        "diagnostics": Diagnostics(PodIssue("FailedCreate", "exceeded quota")),
    }
    assert [bool(run.see(after, **refused).status.tenure.release) for after in (0, 59, 1)] == [
        False,
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("placer", "bound", "releases"), [("scheduler", 1, True), ("scheduler", 0, False), ("kueue", 1, False)]
)
def test_under_another_placer_only_devices_held_in_vain_are_released(placer, bound, releases):
    run = Run(placer=placer)
    pods = tuple(
        pod if pod.index < bound else replace(pod, node=None, running_since=None) for pod in run.pods
    )
    run.see(pods=pods)
    assert bool(run.see(900, pods=pods).status.tenure.release) == releases


def test_preemption_by_kueue_is_a_free_suspend_with_its_reason():
    run = Run(placer="kueue").training()
    conditions = [
        {"type": "QuotaReserved", "status": "False", "message": "insufficient quota"},
        {"type": "Evicted", "status": "True", "message": "Preempted to accommodate a workload"},
    ]
    queued = {"metadata": {"creationTimestamp": ""}, "spec": {"queueName": "team"}}
    message = explain_wait([queued | {"status": {"conditions": conditions}}])
    held = {
        "workload": replace(run.workload, is_suspended=True),
        "diagnostics": Diagnostics(placer_message=message),
    }
    decision = run.see(86400, pods=(), **held)
    assert (decision.status.phase, decision.action, decision.status.restarts.count) == (
        "Queued",
        Action.NONE,
        0,
    )
    assert decision.status.message == "Kueue: Preempted to accommodate a workload; insufficient quota"


@pytest.mark.parametrize("route", ["kueue", None])
def test_a_workload_with_another_route_or_none_is_replaced(route):
    run = Run().training()
    assert run.see(workload=replace(run.workload, route=route)).action is Action.STOP


def test_the_deadline_counts_only_time_on_nodes_and_fails_the_run_once_it_has_saved():
    run = Run(activeDeadlineSeconds=100).training()
    run.edit(suspend=True)
    run.see(60, **NOTHING)
    run.edit(suspend=False)
    run.see(5000, **NOTHING)
    run.pods = tuple(replace(pod, bound_at=run.now) for pod in run.pods)
    assert [run.see(after, leader_report=run.report()).action for after in (39, 1)] == [
        Action.NONE,
        Action.STOP,
    ]
    assert run.see(5, **NOTHING).status.condition("Failed").reason == "DeadlineExceeded"

    run.launch = run.edit(optimizer={"lr": 0.1})
    assert run.see(**NOTHING).status.phase == "Failed"
    run.launch = run.edit(attempt=1)
    assert run.see(**NOTHING).action is Action.START


def test_goodput_is_kept_time_over_held_time_even_if_the_operator_saw_none_of_it():
    run = Run()
    result = run.report(100, outcome=Outcome.SUCCEEDED, kept_seconds=75)
    pods = tuple(replace(pod, finished_at=START + timedelta(seconds=100)) for pod in ended(run.pods, result))
    status = run.see(9999, pods=pods).status
    assert (status.goodput, status.tenure.seconds) == (0.75, 100)
    assert run.see(60, pods=pods).status == status


def test_a_spare_that_comes_late_has_time_to_start():
    run = Run(placer="kubetron").training()
    pods = (run.pods[0], gated(run.pods[1]))
    results = [(0, SHORT), (880, SHORT), (1, GRANTED), (100, GRANTED), (5000, None)]
    assert not any(
        run.see(after, pods=pods, schedule_result=schedule_result).status.tenure.release
        for after, schedule_result in results
    )


def test_time_after_a_preemption_that_the_operator_missed_is_not_counted():
    run = Run(placer="kueue", activeDeadlineSeconds=1000).training()
    preempted = replace(run.workload, is_suspended=True, suspended_at=START + timedelta(seconds=100))
    status = run.see(50_000, workload=preempted, pods=()).status
    assert (status.phase, status.tenure.seconds) == ("Queued", 100)
