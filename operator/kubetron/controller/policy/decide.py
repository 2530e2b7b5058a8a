"""From an observation to the new status, its events and the next actions."""

from collections.abc import Iterator
from dataclasses import dataclass

from kubetron.controller.policy.completion import NO_STEP, crashed_pods, ended_before
from kubetron.controller.policy.copying import copy_events, copy_status, with_copy_remark
from kubetron.controller.policy.launch_check import why_edit_waits
from kubetron.controller.policy.node_avoidance import avoided_nodes
from kubetron.controller.policy.observation import Action, Observation, RunState
from kubetron.controller.policy.phase import find_state
from kubetron.controller.policy.pod_actions import PodAction, find_pod_actions
from kubetron.controller.policy.pod_replacement import find_pods_to_replace
from kubetron.controller.policy.queueing import queue_status
from kubetron.controller.policy.timeouts import (
    goodput,
    incomplete_since,
    seconds_left,
    seconds_to_live,
    updated_hold,
)
from kubetron.manifests.backends.registry import BACKENDS
from kubetron.manifests.names import base_name
from kubetron.objects.status import (
    MAX_MESSAGE_LENGTH,
    Condition,
    ConditionType,
    Event,
    ExportReference,
    LaunchReference,
    NodeHold,
    PlannedRun,
    PlanSummary,
    Reason,
    StageStatuses,
    Status,
    StatusReason,
    Truth,
    WorkloadReference,
)
from kubetron.parallelism.grid import Grid
from kubetron.placement.score import Spread
from kubetron.planning.hardware import likeliest_gpu
from kubetron.planning.parameters import total_parameters
from kubetron.planning.plan import peak_memory_gib
from kubetron.planning.speed import speed_of
from kubetron.planning.time import measured_mfu
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Launch, spec_digest
from kubetron.report import Activity, Progress, Report

STEADY_POLL_SECONDS = 10
CHANGING_POLL_SECONDS = 2
SLOW_START_SECONDS = 30
# Their causes may go away with no edit, and no watch would say so.
TRANSIENT_REFUSALS = (
    Reason.PRIORITY_CLASS_NOT_FOUND,
    Reason.NOT_ALLOWED,
    Reason.REJECTED,
    Reason.NAME_IN_USE,
    Reason.LAUNCH_UNREADABLE,
)


WAITS_FOR_FOLDER = "this one waits for it to end"  # how a launcher of any release ends that warning
RANK_ORDER_LOST = "the pods are not on their nodes in rank order, so traffic crosses more links than it need"


@dataclass(frozen=True)
class Decision:
    """What one reconcile should write and do."""

    status: Status
    events: list[Event]
    action: Action
    pod_actions: list[PodAction]
    requeue_after: float | None
    """Seconds until the next reconcile, or None to wait for a watch event."""
    is_expired: bool = False
    """Whether the recipe is to be deleted."""


def decide(seen: Observation) -> Decision:
    """The whole policy for one recipe. It does no I/O and reads no clock."""
    state, before = find_state(seen), seen.resource.status
    refusal, lost = seen.launch_check.refusal, find_pods_to_replace(seen)
    continuation = None if state.why.message.startswith(NO_STEP) else _continuation(seen)
    queue = queue_status(seen, state)
    parts = [queue.preemption, state.why.message, queue.remark] if queue else [state.why.message]
    message = "; ".join(dict.fromkeys(filter(None, [continuation, *parts])))
    reason = state.why.reason.value
    if refusal:
        reason, message = refusal.reason.value, refusal.message
    elif obstacle := seen.launch_check.edit_obstacle:
        reason, message = "EditPending", why_edit_waits(obstacle).message
    fields = {
        "observed_generation": seen.resource.generation,
        "phase": state.phase,
        "reason": reason,
        "message": message[:MAX_MESSAGE_LENGTH],
        "continuation": continuation,
        "conditions": list(_conditions(seen, state)),
        "queue": queue,
        "placement": _placement(seen),
        "tenure": _hold(seen, state),
        "avoided_nodes": avoided_nodes(seen, lost),
        "crashed_pods": crashed_pods(seen),
        "copy_status": copy_status(seen),
        "stages": seen.stages.statuses if seen.stages.statuses.entries else None,
    }
    status = before.model_copy(update=fields | _launch_fields(seen) | _fault_fields(seen, state)).located()
    is_transition = with_copy_remark(status) != before
    status = with_copy_remark(_with_progress(seen, status, is_transition=is_transition)).located()
    events = list(_events(seen, status, state.why))
    pod_actions = find_pod_actions(seen, lost, wants_pods=state.wants_pods)
    to_live = seconds_to_live(seen, status)
    waits = [seconds for seconds in (_requeue_after(seen, state), to_live) if seconds is not None]
    return Decision(status, events, state.action, pod_actions, min(waits, default=None), to_live == 0)


def _continuation(seen: Observation) -> str | None:
    """What a launcher last said of the checkpoint that the run began from. A later one may say nothing."""
    status, launch = seen.resource.status, seen.launch_check.in_force
    ours = (report for report in reversed(seen.reports) if launch and report.identity == launch.identity)
    text = next((report.continuation for report in ours if report.continuation), status.continuation)
    return text and text[: MAX_MESSAGE_LENGTH // 2].rstrip(".")


def _conditions(seen: Observation, state: RunState) -> Iterator[Condition]:
    before = seen.resource.status
    for kind, truth, why in _condition_values(seen, state):
        old = before.condition(kind)
        if kind == state.phase and before.has_ended and not ended_before(seen):  # it has ended again
            old = None
        yield Condition(
            type=kind,
            status=truth,
            reason=why.reason.value,
            message=why.message[:MAX_MESSAGE_LENGTH],
            last_transition_time=old.last_transition_time if old and old.status == truth else seen.now,
            observed_generation=seen.resource.generation,
        )


def _condition_values(
    seen: Observation, state: RunState
) -> Iterator[tuple[ConditionType, Truth, StatusReason]]:
    if refusal := seen.launch_check.refusal:
        yield "Validated", "False", refusal
    elif (wait := seen.launch_check.parent_wait) and seen.launch_check.wanted is None:
        yield "Validated", "Unknown", wait
    else:
        yield "Validated", "True", StatusReason(Reason.VALID, "the recipe passes every check")
    if state.is_scheduled:
        remarks = ["every pod has a node", *(event.message for event in _placement_warnings(seen))]
        yield "Scheduled", "True", StatusReason(Reason.PODS_SCHEDULED, "; ".join(remarks))
    elif _has_left_its_nodes_for_good(seen, state):
        yield "Scheduled", "True", StatusReason(Reason.PODS_SCHEDULED, "every pod had a node")
    else:
        yield "Scheduled", "False", state.why
    if state.why.reason is Reason.LEADER_UNREACHABLE:
        yield "Running", "Unknown", state.why
    else:
        is_running = state.why.reason in (Reason.TRAINING, Reason.EXPORTING)
        yield "Running", "True" if is_running else "False", state.why
    yield from _stage_conditions(seen.stages.statuses, state)
    if obstacle := seen.launch_check.edit_obstacle:
        yield "EditPending", "True", why_edit_waits(obstacle)
    reopened = StatusReason(Reason.REOPENED, "an edit reopened the run")
    when_false: dict[ConditionType, StatusReason] = {
        "Suspended": StatusReason(Reason.RESUMED, "the run is not suspended"),
        "Succeeded": reopened,
        "Failed": reopened,
    }
    for kind, why in when_false.items():
        if state.phase == kind:
            yield kind, "True", state.why
        elif seen.resource.status.condition(kind):
            yield kind, "False", why


def _stage_conditions(
    stages: StageStatuses, state: RunState
) -> Iterator[tuple[ConditionType, Truth, StatusReason]]:
    if stages.prepare:
        yield "Prepared", "True" if stages.prepare.is_done else "False", stages.prepare.why
    if stages.train:
        yield "Trained", "True", stages.train.why
    elif stages.export:
        yield "Trained", "True" if state.phase == "Succeeded" else "False", state.why
    if stages.export:
        is_there = stages.export.state == "Succeeded" or state.phase == "Succeeded"
        yield "Exported", "True" if is_there else "False", stages.export.why


def _has_left_its_nodes_for_good(seen: Observation, state: RunState) -> bool:
    """Such a run stays `Scheduled`, as a pod does that has ended."""
    hold = updated_hold(seen)
    has_had_nodes = state.phase == "Failed" and bool(hold.since or hold.seconds)
    return has_had_nodes or state.phase in ("Exporting", "Succeeded")


def _launch_fields(seen: Observation) -> Json:
    fields: Json = {"folder": seen.launch_check.folder or seen.resource.status.folder}
    wanted = None if seen.launch_check.in_force else seen.launch_check.wanted
    fields["planned"] = PlannedRun.of(wanted.recipe) if wanted else None
    if described := seen.launch_check.in_force or seen.launch_check.wanted:
        earlier = seen.resource.status
        is_same_launch = earlier.launch is not None and earlier.launch.hash == described.hash
        fields["plan"] = _plan_summary(seen, described)
        reported = (
            text
            for report in (*seen.reports, seen.stages.report)
            if report and report.identity.hash == described.hash
            for text in report.warnings
        )
        # What is said of the claim is found afresh each time, since it changes with no new launch.
        kept = [text for text in earlier.warnings if is_same_launch and not text.startswith("spec.storage.")]
        warnings = dict.fromkeys([*described.warnings, *seen.storage.warnings, *kept, *reported])
        fields["warnings"] = [text for text in warnings if not _is_wait_that_is_over(seen, text)]
    if launch := seen.launch_check.in_force:
        if seen.resource.status.launch and seen.resource.status.launch.hash != launch.hash:
            fields |= {"export": None, "trained_launch": seen.resource.status.trained_hash}
        fields["launch"] = LaunchReference(hash=launch.hash, spec_digest=_spec_digest(seen, launch))
        source = seen.resource.status.moving_from or seen.launch_check.left_claim
        fields["moving_from"] = None if seen.storage.has_moved else source
        kind = BACKENDS[launch.backend].kind
        fields["workload"] = WorkloadReference(kind=kind.name, name=base_name(launch.owner))
    return fields


def _spec_digest(seen: Observation, launch: Launch) -> str:
    """An edit that leaves the launch as it is, such as of the claim's size, need not be resolved again."""
    earlier = seen.resource.status.launch
    if earlier is None or earlier.hash != launch.hash:
        return launch.spec_digest
    return spec_digest(seen.resource.spec) if seen.launch_check.wanted is launch else earlier.spec_digest


def _is_wait_that_is_over(seen: Observation, warning: str) -> bool:
    """Whether the warning says that the run waits for its folder, and it does not."""
    leader = seen.leader_report
    is_waiting = leader and leader.activity is Activity.JOINING and not (leader.recovering or leader.outcome)
    return warning.endswith(WAITS_FOR_FOLDER) and not is_waiting


def _placement(seen: Observation) -> dict[str, Spread]:
    """The status's placement, which stays through the replacement of a pod, and after the end."""
    status = seen.resource.status
    if seen.placement_score:
        return dict(seen.placement_score.dimensions)
    return {} if seen.is_vacated and not (status.is_past_training or seen.result) else status.placement


def _hold(seen: Observation, state: RunState) -> NodeHold:
    hold = updated_hold(seen)
    is_counting = state.is_incomplete and not state.release
    return hold.model_copy(
        update={
            "incomplete_since": incomplete_since(seen) if is_counting else None,
            "release": None if state.why.reason is Reason.TRAINING else state.release or hold.release,
        }
    )


def _requeue_after(seen: Observation, state: RunState) -> float | None:
    refusal, launch, reason = seen.launch_check.refusal, seen.launch_check.in_force, state.why.reason
    upload = seen.stages.statuses.upload
    if state.stage or (state.is_settled and upload and not upload.is_over):
        return min(STEADY_POLL_SECONDS, seen.progress_seconds)  # no watch tells of progress or a Job's events
    if state.is_settled or (seen.schedule_result and state.phase == "Queued" and not state.is_incomplete):
        return STEADY_POLL_SECONDS if refusal and refusal.reason in TRANSIENT_REFUSALS else None
    if reason is Reason.TRAINING and launch:
        left = seconds_left(seen, launch)
        return min(
            STEADY_POLL_SECONDS, launch.recipe.recovery.node_loss_seconds / 3, left or STEADY_POLL_SECONDS
        )
    is_stuck = state.why.is_warning and state.phase == "Pending" and state.action is not Action.STOP
    is_steady = (
        is_stuck or reason in (Reason.WAITING_FOR_KUEUE, Reason.QUEUED) or _is_slow_to_start(seen)
    ) and not state.release
    return STEADY_POLL_SECONDS if is_steady else CHANGING_POLL_SECONDS


def _is_slow_to_start(seen: Observation) -> bool:
    """There is no launcher to ask, as during a long pull, and the watch will tell when one starts."""
    waited = [0 if pod.running_since else (seen.now - pod.created).total_seconds() for pod in seen.gang]
    return min(waited, default=0) > SLOW_START_SECONDS


def _plan_summary(seen: Observation, launch: Launch) -> PlanSummary:
    """The status's plan, which is worked out once for each launch."""
    earlier, recipe = seen.resource.status.plan, launch.recipe
    resources = recipe.resources
    gpus = resources.devices if resources.on_gpu or resources.resource_name else 0
    if earlier and earlier.hash == launch.hash:
        return earlier if earlier.gpus == gpus else earlier.model_copy(update={"gpus": gpus})
    gpu = likeliest_gpu(recipe, seen.node_labels)
    speed = speed_of(recipe, gpu)
    return PlanSummary(
        parameters=total_parameters(recipe),
        layout=str(Grid.of(recipe)),
        gpus=gpus,
        peak_memory_gib=peak_memory_gib(recipe),
        step_seconds=speed.step_seconds,
        tokens_per_second=speed.tokens_per_second,
        mfu=speed.mfu,
        gpu=gpu.model if recipe.resources.on_gpu else None,
        hash=launch.hash,
    )


def _fault_fields(seen: Observation, state: RunState) -> Json:
    known = [seen.resource.status.restarts, *(report.restarts for report in seen.reports)]
    if state.fault:
        fullest = max(reversed(known), key=lambda restarts: restarts.count)
        return {"restarts": fullest.model_copy(update={"last": state.fault})}
    faulted = [
        (restarts.last.time, restarts.count, restarts) for restarts in reversed(known) if restarts.last
    ]
    return {"restarts": max(faulted, key=lambda entry: entry[:2])[2]} if faulted else {}


def _with_progress(seen: Observation, status: Status, *, is_transition: bool) -> Status:
    """The status with new progress: at once if it is written anyway, and otherwise at intervals."""
    progress, checkpoint, trained_launch = status.progress, status.checkpoint, status.trained_launch
    for report in seen.reports:
        # A leader that is running knows best, even when it has had to go back. The termination message
        # of one that has gone may be older than the status.
        is_authority = report is seen.leader_report or report is seen.result
        if report.progress and (is_authority or not progress or report.progress.step > progress.step):
            progress = _rounded(report.progress.model_copy(update={"mfu": _mfu(seen, report)}))
        if report.checkpoint and (is_authority or not checkpoint or report.checkpoint.step > checkpoint.step):
            is_newer = checkpoint is None or report.checkpoint.step > checkpoint.step
            if is_newer and status.launch and report.identity.hash == status.launch.hash:
                trained_launch = None
            checkpoint = report.checkpoint
    if seen.result and (fault := seen.result.restarts.last) and fault.cause.gives_up_checkpoints:
        checkpoint = seen.result.checkpoint  # the healthy one, if there is one
    if export := next(
        (each.export for each in (seen.stages.report, seen.result) if each and each.export), None
    ):
        status = status.model_copy(update={"export": ExportReference(path=export)})
    if is_transition:
        status = _with_goodput(seen, status)
    checkpoint = status.model_copy(update={"checkpoint": checkpoint}).located().checkpoint
    if (progress, checkpoint) == (status.progress, status.checkpoint):
        return status
    written = status.progress_time
    is_due = written is None or (seen.now - written).total_seconds() >= seen.progress_seconds
    if not (is_due or is_transition or status.phase != "Running"):
        return status
    news = {"progress": progress, "checkpoint": checkpoint, "trained_launch": trained_launch}
    return _with_goodput(seen, status).model_copy(update=news | {"progress_time": seen.now})


def _mfu(seen: Observation, report: Report) -> float | None:
    """The MFU on the GPU that the trainer really has."""
    launch, progress = seen.launch_check.in_force, report.progress
    if not (launch and launch.hash == report.identity.hash and progress and progress.tokens_per_second):
        return None
    return measured_mfu(launch.recipe, progress.gpu or "", progress.tokens_per_second)


def _with_goodput(seen: Observation, status: Status) -> Status:
    """Goodput changes by the second, so it only ever goes along with another write."""
    share = goodput(seen, status.tenure)
    return status if share is None else status.model_copy(update={"goodput": share})


def _rounded(progress: Progress) -> Progress:
    """kubectl prints every digit that it is given. metrics.jsonl has them all."""
    return progress.model_copy(
        update={name: round(value, 4) for name, value in progress if isinstance(value, float)}
    )


def _events(seen: Observation, after: Status, why: StatusReason) -> Iterator[Event]:
    """The events for what differs between the old status and the new."""
    before, refusal = seen.resource.status, seen.launch_check.refusal
    old, new = before.condition("Validated"), after.condition("Validated")
    is_new = new and (old is None or (old.reason, old.message) != (new.reason, new.message))
    if new and is_new and new.status != "Unknown":
        yield Event(new.reason, new.message, is_warning=refusal is not None)
    old, new = before.condition("EditPending"), after.condition("EditPending")
    if new and (
        old is None or (old.reason, old.observed_generation) != (new.reason, new.observed_generation)
    ):
        yield Event("EditPending", new.message)
    if after.continuation and after.continuation != before.continuation:
        yield Event("Continued", after.continuation)
    yield from copy_events(before, after)
    yield from (Event("CheckRecipe", text) for text in after.warnings if text not in before.warnings)
    yield from (
        Event(entry.reason, entry.message)
        for entry in after.avoided_nodes
        if entry not in before.avoided_nodes
    )
    fault = after.restarts.last
    if fault and after.restarts.count > before.restarts.count:
        yield Event("Restarted", f"{fault.cause}: {fault}")
    old, new = before.condition("Scheduled"), after.condition("Scheduled")
    if new and (old is None or old.message != new.message):
        yield from (event for event in _placement_warnings(seen) if event.message in new.message)
    was = before.condition("Running")
    if why != refusal and (was is None or was.reason != why.reason):
        yield Event(why.reason.value, why.message, why.is_warning)


def _placement_warnings(seen: Observation) -> Iterator[Event]:
    if seen.placement_score:
        yield from (Event("SlowPlacement", text) for text in seen.placement_score.warnings)
        if seen.placement_score.is_rank_order_lost:
            yield Event("RankOrderLost", RANK_ORDER_LOST)
