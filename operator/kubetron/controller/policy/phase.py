"""A run's phase and reason, and whether to start or stop its workload."""

from dataclasses import replace
from datetime import timedelta

from kubetron.controller.policy.completion import ended_before, ended_now
from kubetron.controller.policy.observation import Action, Observation, RunState
from kubetron.controller.policy.pending import why_not_scheduled, why_not_started
from kubetron.controller.policy.pod_actions import pods_short_of_grace
from kubetron.controller.policy.pod_replacement import silent_pods
from kubetron.controller.policy.stages import ended_by_stages, export_state, prepare_state
from kubetron.controller.policy.timeouts import gang_timeout, seconds_left
from kubetron.manifests.names import service_name
from kubetron.objects.pod import Pod
from kubetron.objects.status import SHORTAGES, Phase, Reason, Release, StatusReason
from kubetron.placement.solver import pluralize
from kubetron.recipe.launch import Launch
from kubetron.report import Activity, Cause, Report

SUSPENDED = StatusReason(Reason.SUSPENDED, "the run holds no pods; set spec.suspend to false to go on")
PREEMPTED = StatusReason(Reason.QUEUED, "the run is preempted; its pods save and stop, and it queues again")
RESULT_UNREAD = "the pods were deleted before their result was read; new ones will read it from the volume"
SUSPENDED_BY_ANOTHER = (
    "something else has suspended the workload; if that is Kueue, set scheduling.placer to kueue"
)

LAUNCHER_START_TIME = timedelta(seconds=60)
STEPPING = (Activity.TRAINING, Activity.EVALUATING, Activity.SAVING)
ACTIVITY_MESSAGES = {
    Activity.STARTING: "the workers are starting",
    Activity.DOWNLOADING: "downloading the first weights",
    Activity.WAITING_TO_DOWNLOAD: "waiting for the hub or the object store, which is busy or unreachable",
    Activity.PREPARING_DATA: "preparing the data",
    Activity.LOADING: "loading a checkpoint",
}


def find_state(seen: Observation) -> RunState:
    """The first state that applies: ended, suspended, refused, blocked, in a stage, or that of its pods."""
    launch, resource = seen.launch_check.in_force, seen.resource
    if ended := ended_before(seen) or ended_by_stages(seen):
        return ended
    exporting = export_state(seen)
    if not exporting and (ended := ended_now(seen)):
        return ended
    if resource.is_suspended:
        stopping = _stopping(seen, "to suspend the run", resource.status.phase)
        return stopping or RunState("Suspended", SUSPENDED, is_settled=True)
    if launch is None or seen.launch_check.parent_wait:
        return _without_launch(seen)
    blocked = exporting or _past_deadline(seen, launch) or _releasing(seen, launch)
    if blocked := blocked or _giving_way(seen) or _unusable_workload(seen):
        return blocked
    folder, refusal = seen.launch_check.folder, seen.launch_check.refusal
    if refusal and folder and folder.owner != resource.owner.name and seen.workload is None:
        return RunState("Pending", refusal, is_settled=True)  # it launched before folders had owners
    if refusal and seen.launch_check.is_barred and seen.workload is None:
        return RunState("Pending", refusal, is_settled=True)
    if seen.storage.blocker:
        return RunState("Pending", seen.storage.blocker)
    if preparing := prepare_state(seen):
        return preparing
    state = _with_workload(seen, launch) if seen.workload else _without_workload(seen, launch)
    release = gang_timeout(seen, launch, state.why) if state.is_incomplete else None
    # It stops at the next reconcile, once the status has the release.
    state = replace(state, action=Action.NONE, release=release) if release else state
    return replace(state, wants_pods=True)


def _without_launch(seen: Observation) -> RunState:
    """The state of a run that is refused, or that waits for an earlier recipe."""
    refusal, wait = seen.launch_check.refusal, seen.launch_check.parent_wait
    why = refusal or wait
    assert why is not None
    stopping = (
        _stopping(seen, "to wait for an earlier recipe") if wait and seen.launch_check.in_force else None
    )
    return stopping or RunState("Pending", why, is_settled=True)


def _stopping(seen: Observation, purpose: str, phase: Phase = "Pending") -> RunState | None:
    # A TrainJob is gone before its pods are, even those that have ended.
    if seen.workload is None and not seen.live_pods and not any(pod.is_deleting for pod in seen.pods):
        return None
    return RunState(
        phase, StatusReason(Reason.STOPPING, f"the pods are saving and stopping, {purpose}"), Action.STOP
    )


def _giving_way(seen: Observation) -> RunState | None:
    """The state of a run that Kubetron's queue has preempted. It stays in the queue, to keep its place."""
    why, workload = seen.shortage, seen.workload
    if why is None or why.reason is not Reason.PREEMPTED or not (workload or seen.live_pods):
        return None
    if seen.schedule_result is None and workload and not workload.is_deleting:
        return None  # the status may speak of an earlier workload
    action = Action.NONE if pods_short_of_grace(seen) else Action.STOP
    return RunState("Pending", why, action, wants_pods=True)


def _past_deadline(seen: Observation, launch: Launch) -> RunState | None:
    left = seconds_left(seen, launch)
    if left is None or left > 0:
        return None
    limit = launch.recipe.active_deadline_seconds
    message = f"the run has held its devices for {limit} s; raise spec.activeDeadlineSeconds or spec.attempt"
    phase = "Pending" if seen.resource.status.has_ended else seen.resource.status.phase
    stopping = _stopping(seen, "because activeDeadlineSeconds is over", phase)
    return stopping or RunState("Failed", StatusReason(Cause.DEADLINE_EXCEEDED, message))


def _releasing(seen: Observation, launch: Launch) -> RunState | None:
    """The state of a run whose gang timed out: it stops, and then waits out its back-off."""
    release, reference = seen.resource.status.tenure.release, seen.resource.status.launch
    if release is None or reference is None or reference.hash != launch.hash:
        return None
    if seen.workload and seen.workload.uid == release.workload:
        return RunState("Pending", _why_released(release), Action.STOP)
    if seen.now < release.retry_time:
        return RunState("Queued", _why_released(release))
    return None


def _why_released(release: Release) -> StatusReason:
    return StatusReason(
        Reason.PODS_READY_TIMEOUT,
        f"not all pods were ready in time, so the run gave up its nodes and queues again: {release.message}",
    )


def _unusable_workload(seen: Observation) -> RunState | None:
    if seen.workload is None or not seen.has_current_workload:
        return _stopping(seen, "before new ones start")
    if seen.diagnostics.is_namespace_ending:
        # Kubernetes deletes a namespace's Jobs only after its pods, and a Job holds a failed pod until it
        # has made the replacement, which such a namespace forbids.
        return RunState(
            "Pending", StatusReason(Reason.STOPPING, "the namespace is being deleted"), Action.STOP
        )
    if seen.workload.is_complete and not seen.gang:
        # The pods were cleared away unread. New ones will find result.json and repeat it.
        return RunState("Pending", StatusReason(Reason.STOPPING, RESULT_UNREAD), Action.STOP)
    if seen.diagnostics.is_pod_group_lost:
        message = "the run's PodGroup has been deleted, so its pods stop and are made again"
        return RunState("Pending", StatusReason(Reason.STOPPING, message), Action.STOP)
    if seen.workload.is_suspended:
        message = seen.diagnostics.placer_message or SUSPENDED_BY_ANOTHER
        return RunState("Queued", StatusReason(Reason.WAITING_FOR_KUEUE, message))
    return None


def _without_workload(seen: Observation, launch: Launch) -> RunState:
    is_queued = seen.uses_operator_queue
    if (shortage := seen.shortage) and not seen.start_blocker:
        return RunState("Queued", shortage, is_incomplete=shortage.reason not in SHORTAGES)
    why = seen.start_blocker or StatusReason(
        Reason.WAITING_FOR_PODS, f"0 of {launch.recipe.resources.nodes} pods have a node"
    )
    if is_queued and seen.schedule_result is None:
        return RunState("Pending", why)
    return RunState("Pending", why, Action.START, is_incomplete=is_queued)


def _with_workload(seen: Observation, launch: Launch) -> RunState:
    nodes, previous = launch.recipe.resources.nodes, seen.resource.status.phase
    has_trained = previous in ("Running", "Recovering")
    if seen.is_preempted:
        return RunState("Queued", PREEMPTED)
    if why := why_not_scheduled(seen.gang, nodes, seen.diagnostics):
        if why.reason is Reason.QUEUED and not seen.settled_pods:
            return RunState("Queued", why)
        return RunState("Recovering" if has_trained else "Pending", seen.shortage or why, is_incomplete=True)
    waiting: Phase = "Recovering" if has_trained else "Starting"
    if why := why_not_started(seen.gang, seen.diagnostics) or _why_silent(seen, launch):
        return RunState(waiting, why, is_scheduled=True, is_incomplete=True)
    report = seen.leader_report
    if report is None or report.identity != launch.identity:
        return _without_report(seen, previous if has_trained else "Starting")
    if report.activity in STEPPING:
        return RunState(
            "Running",
            StatusReason(Reason.TRAINING, f"training on {pluralize(nodes, 'pod')}"),
            is_scheduled=True,
        )
    if report.activity is Activity.EXPORTING:
        return RunState("Running", StatusReason(Reason.EXPORTING, "writing the export"), is_scheduled=True)
    return _before_a_step(seen, launch, report, waiting)


def _why_silent(seen: Observation, launch: Launch) -> StatusReason | None:
    for pod, _ in silent_pods(seen):
        limit = launch.recipe.recovery.node_loss_seconds
        message = f"pod {pod.name} on {pod.node} does not answer, and is replaced if that lasts {limit} s"
        return StatusReason(Reason.POD_SILENT, message)
    return None


def _before_a_step(seen: Observation, launch: Launch, report: Report, waiting: Phase) -> RunState:
    nodes = launch.recipe.resources.nodes
    doing = ACTIVITY_MESSAGES.get(report.activity, f"{report.joined} of {nodes} pods are connected")
    is_incomplete = report.activity is Activity.JOINING and report.joined < nodes
    if (
        is_incomplete
        and report.joined
        and _have_had_time_to_start(seen, seen.gang)
        and not _has_just_failed(seen, report)
    ):
        message = f"{doing}; check that the other pods can resolve {service_name(launch.owner)} and reach it"
        why = StatusReason(Reason.PODS_NOT_CONNECTED, message)
    elif report.recovering:
        waiting, why = "Recovering", StatusReason(Reason.RECOVERING, doing)
    else:
        why = StatusReason(Reason.STARTING, doing)
    return RunState(waiting, why, is_scheduled=True, is_incomplete=is_incomplete)


def _without_report(seen: Observation, phase: Phase) -> RunState:
    """The leader has not answered. That is no incomplete gang: a network policy may hide a healthy run."""
    leader = seen.gang[0]
    if _have_had_time_to_start(seen, [leader]):
        message = f"pod {leader.name} does not answer; check that network policies let the operator reach it"
        return RunState(phase, StatusReason(Reason.LEADER_UNREACHABLE, message), is_scheduled=True)
    waiting: Phase = "Starting" if phase == "Starting" else "Recovering"
    return RunState(waiting, StatusReason(Reason.STARTING, "the pods are starting"), is_scheduled=True)


def _have_had_time_to_start(seen: Observation, pods: list[Pod]) -> bool:
    return all(pod.running_since and seen.now - pod.running_since > LAUNCHER_START_TIME for pod in pods)


def _has_just_failed(seen: Observation, report: Report) -> bool:
    return report.restarts.last is not None and seen.now - report.restarts.last.time <= LAUNCHER_START_TIME
