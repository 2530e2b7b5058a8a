"""How a preempted run stops, what the status says of the queue, and a run's time left."""

from dataclasses import replace
from datetime import timedelta
from math import inf

from kubetron.controller.policy.observation import Action, LaunchCheck, Observation
from kubetron.controller.policy.pod_actions import DeletePod
from kubetron.controller.policy.queueing import timing_of
from kubetron.controller.queue.scheduling_cycle import PREEMPTED
from kubetron.controller.queue.types import PlaceInLine
from kubetron.report import Progress
from tests.unit.controller.runs import START, Run
from tests.unit.controller.test_timeouts import GRANTED, NOTHING, SHORT

TOLD_TO_LEAVE = replace(GRANTED, nodes=(), wait_reason=PREEMPTED, place=PlaceInLine(1))


def waiting(position, minutes):
    return replace(SHORT, place=PlaceInLine(position, START + timedelta(minutes=minutes)))


def timing(run):
    seen = Observation(run.resource, LaunchCheck(run.launch), run.now, run.workload, run.pods)
    return timing_of(seen, run.launch, 120)


def test_a_preempted_run_stops_says_why_until_it_has_nodes_again_and_is_charged_nothing():
    run = Run(placer="kubetron").training()
    stopped = run.see(schedule_result=TOLD_TO_LEAVE)
    assert (stopped.action, [event.reason for event in stopped.events]) == (Action.STOP, ["Preempted"])
    assert run.see(workload=replace(run.workload, is_deleting=True)).status == stopped.status  # a restart
    assert run.see(schedule_result=waiting(2, 90), **NOTHING).status.message == (
        f"{PREEMPTED.message}; needs 2 nodes, 1 has them;"
        " number 2 in line, and should start by 2026-01-01 01:30 UTC"
    )
    again = run.see(schedule_result=GRANTED, **NOTHING)
    assert (again.action, again.status.queue, again.status.restarts.count) == (Action.START, None, 0)
    assert again.status.tenure.release is None


def test_a_status_that_still_says_preempted_stops_no_new_workload():
    run = Run(placer="kubetron").training()
    run.see(schedule_result=TOLD_TO_LEAVE)
    assert run.see(workload=replace(run.workload, uid="new")).action is Action.NONE


def test_a_preempted_run_with_steps_to_lose_has_the_default_grace_period_at_least():
    short = {"placer": "kubetron", "podTemplate": {"spec": {"terminationGracePeriodSeconds": 1}}}
    assert Run(**short).see(schedule_result=TOLD_TO_LEAVE).action is Action.STOP
    run = Run(**short).training()
    first = run.see(schedule_result=TOLD_TO_LEAVE)
    assert (first.action, first.pod_actions) == (Action.NONE, [DeletePod(pod, 600) for pod in run.pods])
    leaving = tuple(replace(pod, is_deleting=True) for pod in run.pods)
    assert run.see(schedule_result=TOLD_TO_LEAVE, pods=leaving).action is Action.STOP


def test_a_start_that_moves_a_little_writes_no_status():
    run = Run(placer="kubetron")
    first = run.see(schedule_result=waiting(1, 600), **NOTHING).status
    assert run.see(60, schedule_result=waiting(1, 620), **NOTHING).status == first
    assert run.see(60, **NOTHING).status == first
    assert "11:00 UTC" in run.see(schedule_result=waiting(1, 660), **NOTHING).status.message


def test_the_time_left_follows_the_runs_pace_and_ends_with_its_deadline():
    run = Run(placer="kubetron").training()
    assert (timing(run).seconds, timing(run).ends_at) == (inf, None)
    report = run.report().model_copy(update={"progress": Progress(step=40, steps=100, step_seconds=10)})
    run.see(400, leader_report=report)
    assert (timing(run).seconds, timing(run).ends_at) == (720, START + timedelta(seconds=1000))
    run.launch = run.edit(activeDeadlineSeconds=500)
    assert (timing(run).seconds, timing(run).ends_at) == (100, START + timedelta(seconds=500))
