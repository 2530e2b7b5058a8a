"""The decision, on a virtual clock."""

from dataclasses import replace

import pytest

from kubetron.controller.policy.launch_check import should_launch
from kubetron.controller.policy.observation import Action
from kubetron.objects.pod import Crash, PodIssue
from kubetron.report import Activity, Cause, Outcome, Restarts, SavedCheckpoint
from tests.support.recipes import launch_of, tiny
from tests.unit.controller.runs import FAULT, START, Run, ended

SPEC, WORKLOAD, PODS, report = Run().resource.spec, Run().workload, Run().pods, Run().report


@pytest.fixture
def run():
    return Run().training()


def test_a_run_goes_through_its_phases_with_an_event_for_each():
    run = Run()
    decisions = [
        run.see(workload=None, pods=()),
        run.see(leader_report=report(activity=Activity.LOADING)),
        run.see(leader_report=report()),
        run.see(pods=ended(PODS, report(100, outcome=Outcome.SUCCEEDED))),
    ]
    assert [decision.status.phase for decision in decisions] == [
        "Pending",
        "Starting",
        "Running",
        "Succeeded",
    ]
    assert [decision.action for decision in decisions] == [Action.START] + [Action.NONE] * 3
    reasons = [event.reason for decision in decisions for event in decision.events]
    assert reasons == ["Valid", "WaitingForPods", "Starting", "Training", "Completed"]


def test_the_reason_and_the_gpus_are_there_for_kubectl_get(run):
    assert (run.resource.status.reason, run.resource.status.plan.gpus) == ("Training", 0)
    run.launch = run.edit(resources={"devicesPerNode": 4, "resourceName": "nvidia.com/gpu"})
    status = run.see().status
    assert (status.reason, status.plan.gpus) == ("Stopping", 8)


@pytest.mark.parametrize("outcome", Outcome)
def test_a_run_that_has_ended_on_its_nodes_stays_scheduled(run, outcome):
    before = run.resource.status.condition("Scheduled")
    run.see(after=5, pods=ended(PODS, report(100, outcome=outcome, restarts=Restarts(last=FAULT))))
    after = run.see(after=600, workload=None, pods=()).status.condition("Scheduled")
    assert (after.status, after.last_transition_time) == ("True", before.last_transition_time)


def test_progress_alone_is_written_every_30_seconds(run):
    before = run.resource.status
    assert run.see(after=29, leader_report=report(2)).status == before
    after = run.see(after=1, leader_report=report(3)).status
    assert after.progress.step == 3
    assert after.conditions == before.conditions


def test_the_time_between_writes_of_progress_is_a_setting(run):
    before = run.resource.status
    assert run.see(after=4, leader_report=report(2), progress_seconds=5).status == before
    assert run.see(after=1, leader_report=report(3), progress_seconds=5).status.progress.step == 3


def test_a_restart_is_written_at_once(run):
    restarts = Restarts(count=1, last=FAULT)
    decision = run.see(
        after=1, leader_report=report(activity=Activity.JOINING, recovering=True, restarts=restarts)
    )
    assert (decision.status.phase, decision.status.restarts) == ("Recovering", restarts)
    assert ("Restarted", "OutOfMemory: rank 1 on n1: no room") in [
        (e.reason, e.message) for e in decision.events
    ]


def test_a_failure_is_kept_and_nothing_starts_when_its_workload_is_gone(run):
    failed = run.see(pods=ended(PODS, report(outcome=Outcome.FAILED, restarts=Restarts(last=FAULT)))).status
    assert (failed.condition("Failed").reason, failed.message) == ("OutOfMemory", "rank 1 on n1: no room")
    later = run.see(after=3600, workload=None, pods=())
    assert (later.status, later.action, later.events, later.requeue_after) == (
        failed,
        Action.NONE,
        [],
        None,
    )


def test_pods_that_outstay_the_end_are_removed_but_only_after_the_status_has_it(run):
    pods = (*ended(PODS[:1], report(100, outcome=Outcome.SUCCEEDED)), PODS[1])
    assert [run.see(after, pods=pods).action for after in (0, 14, 1)] == [
        Action.NONE,
        Action.NONE,
        Action.STOP,
    ]


def test_finished_pods_stay_for_their_logs(run):
    pods = ended(PODS, report(100, outcome=Outcome.SUCCEEDED))
    run.see(pods=pods)
    assert run.see(after=60, workload=replace(WORKLOAD, is_complete=True), pods=pods).action is Action.NONE


def test_the_result_of_another_launch_is_not_believed(run):
    stale = report(100, outcome=Outcome.SUCCEEDED, identity=launch_of(tiny(attempt=7)).identity)
    assert run.see(deleted_pod_report=stale, leader_report=report()).status.phase == "Running"


def test_suspended_holds_only_once_no_pod_is_left_and_has_the_last_step(run):
    run.edit(suspend=True)
    stopping = run.see(after=1, workload=None, pods=PODS[:1])
    assert (stopping.action, stopping.status.holds("Suspended")) == (Action.STOP, False)
    leaving = replace(PODS[0], has_ended=True, running_since=None, exit_code=143, is_deleting=True)
    assert not run.see(workload=None, pods=(leaving,)).status.holds("Suspended")

    saved = SavedCheckpoint(step=7, path="/runs/x", time=START)
    status = run.see(after=1, workload=None, pods=(), deleted_pod_report=report(7, checkpoint=saved)).status
    assert (status.holds("Suspended"), status.progress.step, status.checkpoint) == (True, 7, saved)

    run.edit(suspend=False)
    resumed = run.see(workload=None, pods=())
    assert (resumed.action, resumed.status.condition("Suspended").status) == (Action.START, "False")


def test_an_edit_starts_new_pods_only_when_the_old_ones_have_gone(run):
    run.launch = run.edit(optimizer={"lr": 0.1})
    actions = [run.see().action, run.see(workload=None).action, run.see(workload=None, pods=()).action]
    assert actions == [Action.STOP, Action.STOP, Action.START]


def test_a_silent_leader_makes_running_unknown(run):
    assert run.see(after=120).status.condition("Running").status == "Unknown"


def test_launchers_that_never_join_are_a_warning(run):
    status = run.see(after=120, leader_report=report(activity=Activity.JOINING, joined=1)).status
    assert status.condition("Running").reason == "PodsNotConnected"


def test_a_container_that_keeps_dying_fails_the_run_but_one_fault_in_every_pod_counts_once(run):
    def crashed(times):
        dead = {
            "crash": Crash(START, times, False),
            "issue": PodIssue("Error", "boom"),
            "running_since": None,
        }
        return tuple(replace(pod, **dead) for pod in PODS)

    assert run.see(pods=crashed(3)).status.phase == "Recovering"
    status = run.see(pods=crashed(4)).status
    assert (status.condition("Failed").reason, status.restarts.last.node) == ("ContainerCrashed", "n0")


def test_a_failed_workload_fails_the_run(run):
    status = run.see(workload=replace(WORKLOAD, failure="deadline")).status
    assert status.condition("Failed").reason == "WorkloadFailed"


@pytest.mark.parametrize(
    ("outcome", "edit", "reopens"),
    [
        (Outcome.SUCCEEDED, {"training": {"steps": 101}}, True),
        (Outcome.SUCCEEDED, {"image": "newer:2"}, False),
        (Outcome.SUCCEEDED, {"attempt": 1}, False),
        (Outcome.FAILED, {"attempt": 1}, True),
        (Outcome.FAILED, {"optimizer": {"lr": 1e-5}}, True),
        (Outcome.FAILED, {"suspend": False}, False),
        (Outcome.FAILED, {"attempt": 1, "suspend": True}, False),
    ],
)
def test_which_edits_reopen_a_run_that_has_ended(run, outcome, edit, reopens):
    run.see(pods=ended(PODS, report(100, outcome=outcome, restarts=Restarts(last=FAULT))))
    wanted = run.edit(**edit)
    assert should_launch(run.resource, wanted, run.launch) == reopens


@pytest.mark.parametrize("healthy", [None, SavedCheckpoint(step=4, path="/runs/x", time=START)])
def test_a_run_that_has_diverged_shows_its_healthy_checkpoint_or_none(run, healthy):
    latest = report(9, checkpoint=SavedCheckpoint(step=8, path="/runs/y", time=START))
    assert run.see(after=60, leader_report=latest).status.checkpoint.step == 8
    restarts = Restarts(last=FAULT.model_copy(update={"cause": Cause.DIVERGED}))
    result = report(9, outcome=Outcome.FAILED, restarts=restarts, checkpoint=healthy)
    status = run.see(pods=ended(PODS, result)).status
    assert (status.condition("Failed").reason, status.checkpoint) == ("Diverged", healthy)


def test_a_changed_profile_never_reopens_a_failed_run(run):
    run.see(pods=ended(PODS, report(outcome=Outcome.FAILED, restarts=Restarts(last=FAULT))))
    assert not should_launch(run.resource, launch_of(SPEC, {"defaults": {"image": "newer:2"}}), run.launch)
