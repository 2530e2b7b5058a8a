"""Runs in each phase, as the controller's own decisions leave them."""

from dataclasses import replace
from datetime import timedelta

from kubetron.controller.policy.decide import decide
from kubetron.controller.policy.observation import LaunchCheck, Observation, StageCheck
from kubetron.controller.queue.types import ScheduleResult
from kubetron.objects.status import Reason, StageStatus, StageStatuses, StatusReason
from kubetron.report import Activity, Cause, Outcome, Progress, Restarts
from tests.unit.controller.runs import FAULT, START, Run, ended

CRASH = FAULT.model_copy(update={"cause": Cause.WORKER_ERROR, "message": "it broke", "rank": 3})
ONE_RESTART = Restarts(count=1, by_cause={"WorkerError": 1}, lost_steps=12, last=CRASH)


def unseen():
    return Run()


def refused():
    run, launch_check = (
        Run(),
        LaunchCheck(refusal=StatusReason(Reason.INVALID_RECIPE, "spec.model: it is odd; mend it")),
    )
    run.resource = replace(run.resource, status=decide(Observation(run.resource, launch_check, START)).status)
    return run


def stage(job, reason="Completed", message="9 tokens"):
    state = "Succeeded" if reason == "Completed" else "Running"
    return StageStatus(state=state, reason=reason, message=message, job=job).timed(START)


def in_stages(run=None, **entries):
    run = run or Run()
    run.see(workload=None, pods=(), stages=StageCheck(StageStatuses(**entries)))
    return run


def preparing(run=None):
    return in_stages(run, prepare=stage("prepare", "Preparing", "preparing the data: 25% of 2.0 GiB"))


def exporting(run=None):
    export = stage("export", "Exporting", "writing the export")
    return in_stages(run, prepare=stage("prepare"), train=stage(None), export=export)


def queued():
    run = Run(placer="kubetron")
    run.see(
        workload=None,
        pods=(),
        schedule_result=ScheduleResult(
            None, wait_reason=StatusReason(Reason.WAITING_FOR_NODES, "1 of 2 are free")
        ),
    )
    return run


def starting():
    run = Run()
    run.see()
    return run


def running(step=40, **fields):
    run, curve = Run(), "1:5.5 20:3 40:2.5"
    progress = Progress(step=step, steps=100, loss=2.5, loss_curve=curve, eta=START + timedelta(minutes=72))
    run.see(leader_report=run.report(**fields).model_copy(update={"progress": progress}))
    return run


def recovering():
    run = running()
    run.see(leader_report=run.report(40, activity=Activity.LOADING, recovering=True, restarts=ONE_RESTART))
    return run


def suspended():
    run = running()
    run.edit(suspend=True)
    run.see(workload=None, pods=())
    return run


def succeeded():
    run = running()
    run.see(pods=ended(run.pods, run.report(100, outcome=Outcome.SUCCEEDED)))
    return run


def succeeded_before_a_refused_edit():
    run = succeeded()
    launch_check = LaunchCheck(
        run.launch, refusal=StatusReason(Reason.INVALID_RECIPE, "spec.model: it is fixed")
    )
    run.resource = replace(run.resource, status=decide(Observation(run.resource, launch_check, START)).status)
    assert run.resource.status.phase == "Succeeded"
    return run


def failed(fault=FAULT):
    run = running()
    run.see(pods=ended(run.pods, run.report(41, outcome=Outcome.FAILED, restarts=Restarts(last=fault))))
    return run
