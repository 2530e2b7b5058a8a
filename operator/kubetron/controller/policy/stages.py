"""Which stages a launch needs, and what has come of each, from the status and from its Job's pods.

The status is the only memory. A stage's entry is made in the write that records its launch, so a launch
that an earlier release recorded has none, and its training pods do all the work.
"""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from kubetron.controller.policy.completion import LINGER, success_message
from kubetron.controller.policy.launch_check import folder_of
from kubetron.controller.policy.observation import Action, Observation, RunState, StageCheck
from kubetron.manifests.stages import job_name, size_of
from kubetron.objects.pod import StagePod
from kubetron.objects.status import (
    MAX_MESSAGE_LENGTH,
    Phase,
    Reason,
    StageState,
    StageStatus,
    StageStatuses,
    Status,
    StatusReason,
)
from kubetron.recipe.continuation import changes_since, recorded_spec
from kubetron.recipe.launch import Launch, digest
from kubetron.recipe.schema.stages import StageSettings
from kubetron.report import Activity, Cause, Fault, Outcome
from kubetron.stages import StageName, StageOutcome, StageReport, needs_export, needs_prepare, prepare_digest

LEAST_RETRIES = 2
CROWDED_OUT = timedelta(seconds=30)  # for which pod 0 may lack a node while its helpers have theirs
NO_RESULT = "its pod has given no result"
WITHOUT_LAST_STEP = (Cause.DAMAGED_CHECKPOINT, Cause.FOLDER_MISMATCH)  # why an export has nothing to read
BY_TRAINING_PODS = {
    StageName.PREPARE: "the training pods prepare the data",
    StageName.EXPORT: "the training pods write the export",
    StageName.UPLOAD: "the run's next start copies the rest",
}
AT_WORK = {
    StageName.PREPARE: StatusReason(Reason.PREPARING, "preparing the data"),
    StageName.EXPORT: StatusReason(Reason.EXPORTING, "writing the export"),
    StageName.UPLOAD: StatusReason(Reason.EXPORTING, "a pod with no GPU is copying the rest"),
}
DOWNLOADS = {
    Activity.DOWNLOADING: "downloading the first weights",
    Activity.WAITING_TO_DOWNLOAD: "waiting for the hub or the object store, which is busy or unreachable",
}
AFTER_TRAINING = StatusReason(Reason.WAITING_FOR_TRAINING, "the export is written once training has ended")
AFTER_THE_PODS = StatusReason(Reason.EXPORTING, "training is complete; the export follows once its pods end")
PREPARE_PHASES: dict[str, Phase] = {
    Reason.PREPARING: "Preparing",
    Reason.WAITING_FOR_KUEUE: "Queued",
    Reason.OVER_QUOTA: "Queued",
}


@dataclass(frozen=True)
class StageWork:
    """A stage that should have a Job now."""

    stage: StageName
    launch: Launch
    status: StageStatus
    is_for_edit: bool = False

    @property
    def entry(self) -> str:
        """Its field in `status.stages`."""
        return "edit" if self.is_for_edit else self.stage.value


def planned_stages(seen: Observation, settings: StageSettings) -> StageCheck:
    """The stages as the launch, its result and the spec leave them, before any Job is looked at."""
    check, status = seen.launch_check, seen.resource.status
    stages, launch = status.stages or StageStatuses(), check.in_force
    if launch is None:
        return StageCheck(stages, settings)
    if status.launch is None or status.launch.hash != launch.hash:
        stages = _for_new_launch(status, check.replaced, launch, settings)
    elif (result := seen.result) and result.outcome is Outcome.SUCCEEDED and _awaits_training(stages):
        stages = stages.having(train=_entry("Succeeded", Reason.COMPLETED, success_message(seen, result)))
        if result.export:
            stages = stages.having(export=_entry("Succeeded", Reason.COMPLETED, f"wrote {result.export}"))
    edit = None
    if check.edit_obstacle and check.wanted and _can_prepare_beside(launch, check.wanted):
        edit = _as_edited(seen, StageName.PREPARE, check.wanted, _to_prepare(check.wanted, stages.edit))
    return StageCheck(
        stages.having(
            prepare=_as_edited(seen, StageName.PREPARE, launch, stages.prepare),
            export=_as_edited(seen, StageName.EXPORT, launch, stages.export),
            upload=_to_upload(seen, launch, settings),
            edit=edit,
        ),
        settings,
    )


def why_edit_is_unprepared(status: Status, frozen: Launch, wanted: Launch) -> StatusReason | None:
    """Holds a live run's edit back until its data is ready."""
    if not _can_prepare_beside(frozen, wanted):
        return None
    entry = _to_prepare(wanted, status.stages.edit if status.stages else None)
    if entry.state == "Failed":
        return StatusReason(
            entry.why.reason,
            f"its data cannot be prepared: {entry.message.rstrip('.')}. Mend that, and raise spec.attempt",
        )
    return None if entry.is_done else entry.why


def prepare_state(seen: Observation) -> RunState | None:
    """The state of a run whose data is not ready. It is in no queue for devices."""
    entry = seen.stages.statuses.prepare
    if entry is None or entry.is_done:
        return None
    return RunState(PREPARE_PHASES.get(entry.reason, "Pending"), entry.why, stage=StageName.PREPARE)


def export_state(seen: Observation) -> RunState | None:
    """The state of a run that has trained and lacks its export. Its workload stays, for the logs."""
    train, export = seen.stages.statuses.train, seen.stages.statuses.export
    if not (train and export):
        return None
    if seen.live_pods or (seen.workload and seen.resource.status.moving_from):
        is_overdue = not seen.live_pods or seen.now - (train.completion_time or seen.now) >= LINGER
        return RunState("Exporting", AFTER_THE_PODS, Action.STOP if is_overdue else Action.NONE)
    # A quota of Jobs or pods counts those that have ended.
    is_in_the_way = export.reason == Reason.OVER_QUOTA and "count/" in export.message
    action = Action.STOP if is_in_the_way else Action.NONE
    return RunState("Exporting", seen.storage.blocker or export.why, action, stage=StageName.EXPORT)


def ended_by_stages(seen: Observation) -> RunState | None:
    """The state of a run whose stage has failed, or that has trained and needs no export or has it."""
    stages = seen.stages.statuses
    if failed := stages.failed:
        cause = Cause(failed.reason)
        fault = Fault(cause=cause, message=failed.message, time=failed.completion_time or seen.now)
        return RunState("Failed", failed.why, fault=fault)
    if stages.train is None or (stages.export and not stages.export.is_done):
        return None
    report = seen.stages.report
    exported = f", and the export {report.export}" if report and report.export else ""
    return RunState("Succeeded", StatusReason(Reason.COMPLETED, stages.train.message + exported))


def due_work(seen: Observation, state: RunState) -> StageWork | None:
    """The stage to run. None starts for a launch until the status has recorded that."""
    check, stages, recorded = seen.launch_check, seen.stages.statuses, seen.resource.status.launch
    if not (check.in_force and recorded and recorded.hash == check.in_force.hash) or seen.storage.blocker:
        return None
    if state.stage:
        return StageWork(state.stage, check.in_force, getattr(stages, state.stage.value))
    if stages.upload and not stages.upload.is_over and state.phase in ("Suspended", "Failed"):
        return StageWork(StageName.UPLOAD, check.in_force, stages.upload)
    if state.wants_pods and check.wanted and stages.edit and not stages.edit.is_over:
        return StageWork(StageName.PREPARE, check.wanted, stages.edit, is_for_edit=True)
    return None


def name_of_job(seen: Observation, stage: StageName, launch: Launch, entry: StageStatus) -> str:
    """A failure holds for as long as this stays the same, so any edit tries again."""
    subject = entry.digest if stage is StageName.UPLOAD else entry.pods
    return job_name(launch, stage, seen.resource.spec.get("stages"), subject)


def skipped(work: StageWork, cause: str) -> StageStatus:
    message = f"{BY_TRAINING_PODS[work.stage]}, since {cause}"
    return with_state(work.status, "Skipped", StatusReason(Reason.SKIPPED, message))


def with_state(entry: StageStatus, state: StageState, why: StatusReason) -> StageStatus:
    changes = {"state": state, "reason": why.reason.value, "message": why.message[: MAX_MESSAGE_LENGTH // 2]}
    return entry.model_copy(update=changes)


def by_final_report(work: StageWork, report: StageReport | None, seen: Observation) -> StageStatus:
    """What a pod 0 that has exited 0 makes of its stage."""
    entry, settings = work.status, seen.stages.settings
    if report is None or report.outcome is None:
        if work.stage is StageName.EXPORT and seen.result:  # whose pods have left the export to this one
            return _failed(work, Cause.WORKER_ERROR, NO_RESULT)
        return skipped(work, f"image {work.launch.recipe.image} has no stages")
    if report.outcome is StageOutcome.NEEDS_PODS and entry.pods is None:
        pods = max(1, min(report.pods, settings.prepare.max_pods))
        return with_state(entry, "Waiting", AT_WORK[work.stage]).model_copy(update={"pods": pods})
    if report.outcome is StageOutcome.SUCCEEDED:
        default = f"wrote {report.export}" if report.export else f"the {work.stage} stage is complete"
        done = with_state(entry, "Succeeded", StatusReason(Reason.COMPLETED, report.summary or default))
        size = report.total_bytes or entry.total_bytes
        return done.model_copy(update={"done_bytes": size, "total_bytes": size})
    fault = report.fault or Fault(cause=Cause.WORKER_ERROR, message=NO_RESULT)
    return _failed(work, fault.cause, fault.message)


def by_crashes(work: StageWork, leaders: list[StagePod]) -> StageStatus | None:
    """The failure of a stage whose pod 0 has outgrown its limit, or crashed too often. Evictions are free."""
    crashed = [each for each in leaders if each.pod.crash]
    if not crashed:
        return None
    pod, report = crashed[-1].pod, crashed[-1].report
    is_out_of_memory = pod.crash is not None and pod.crash.is_out_of_memory
    retries = max(LEAST_RETRIES, work.launch.recipe.recovery.max_restarts)
    # No pod replaces one that a webhook's sidecar keeps running.
    if len(crashed) <= retries and not (is_out_of_memory and pod.memory_limit) and not pod.has_only_sidecars:
        return None
    if is_out_of_memory:
        when = (
            f"at its memory limit of {pod.memory_limit}"
            if pod.memory_limit
            else "when its node's memory ran out"
        )
        return _failed(
            work,
            Cause.OUT_OF_MEMORY,
            f"pod {pod.name} was killed {when}; raise stages.{work.stage.section}.memory",
        )
    if report and report.fault:
        return _failed(work, report.fault.cause, f"{report.fault.message} (tried {len(crashed)} times)")
    message = (
        f"the {work.stage} stage has crashed {len(crashed)} times, and ended with {_last_words(crashed[-1])}"
    )
    return _failed(work, Cause.CONTAINER_CRASHED, message)


def by_deadline(work: StageWork, seconds: float) -> StageStatus | None:
    """The failure of a stage whose pod 0 has run for longer than the training pods would be given."""
    deadlines = work.launch.recipe.recovery.deadlines
    is_export = work.stage is StageName.EXPORT
    name, limit = ("export", deadlines.export) if is_export else ("data", deadlines.data + deadlines.download)
    if seconds <= limit:
        return None
    message = f"the {work.stage} stage has not ended in {limit} s; raise recovery.deadlines.{name}"
    return _failed(work, Cause.STALLED, message)


def with_fewer_pods(
    work: StageWork, leader: StagePod, pods: list[StagePod], now: datetime
) -> StageStatus | None:
    """Helpers wait for pod 0, so they must not keep its replacement from a node."""
    placed = sum(1 for each in pods if each.pod.node and each.is_live)
    if leader.pod.node or not placed or now - leader.pod.created < CROWDED_OUT:
        return None
    return work.status.model_copy(update={"pods": placed})


def by_progress(work: StageWork, report: StageReport | None, seen: Observation) -> StageStatus:
    """The entry of a stage whose pod 0 runs. Its figures change only at the intervals of all progress."""
    entry, why = work.status, AT_WORK[work.stage]
    is_fresh = (
        entry.progress_time and (seen.now - entry.progress_time).total_seconds() < seen.progress_seconds
    )
    if entry.state == "Running" and (is_fresh or report is None):
        return entry
    done, total = (report.done_bytes, report.total_bytes) if report else (0, 0)
    doing = DOWNLOADS.get(report.activity, why.message) if report else why.message
    if report and report.copy_status:
        copy = report.copy_status
        doing = f"copying to {copy.url}{f', which fails: {copy.error}' if copy.error else ''}"
    doing += f" in up to {entry.pods} pods" if (entry.pods or 1) > 1 else ""
    doing += f": {min(100, 100 * done // total)}% of {_size(total)}" if total > 0 else ""
    running = with_state(entry, "Running", replace(why, message=doing))
    running = running.model_copy(update={"done_bytes": done or None, "total_bytes": total or None})
    return running.model_copy(update={"progress_time": seen.now}) if running != entry and total else running


def with_advice(work: StageWork, why: StatusReason, last: StagePod | None = None) -> StageStatus:
    """The entry of a stage that has no pod at work. `last` is its newest pod 0."""
    size, way_out = (
        f"stages.{work.stage.section}.cpu or memory",
        f"set stages.{work.stage.section}.separate to false",
    )
    way_out += " and raise spec.attempt" if work.stage is StageName.EXPORT else ""
    advice: dict[Reason | Cause, str] = {
        Reason.UNSCHEDULABLE: f"set stages.nodeSelector or tolerations, lower {size}, or {way_out}",
        Reason.OVER_QUOTA: f"it starts once the quota has room; to take less, lower {size}",
        Reason.WAITING_FOR_KUEUE: "stages.queue names its queue",
    }
    if why.reason in (Reason.STARTING, Reason.WAITING_FOR_PODS):
        why = _starting(work.stage)
        if last and last.pod.crash:
            why = replace(why, message=f"{why.message} again, after {_last_words(last)}")
        return with_state(work.status, "Waiting", why)
    fix = f"; {advice[why.reason]}" if why.reason in advice else ""
    message = f"the {work.stage} stage waits: {why.message.rstrip('.')}{fix}"
    return with_state(work.status, "Waiting", replace(why, message=message))


def _for_new_launch(
    status: Status, old: Launch | None, launch: Launch, settings: StageSettings
) -> StageStatuses:
    stages, recipe = status.stages or StageStatuses(), launch.recipe
    export = (
        _entry("Waiting", AFTER_TRAINING.reason, AFTER_TRAINING.message) if needs_export(recipe) else None
    )
    if export and not size_of(StageName.EXPORT, settings).separate:
        export = skipped(StageWork(StageName.EXPORT, launch, export), "stages.export.separate is false")
    elif old and (stages.train or status.phase == "Succeeded") and not _must_train(stages, old, launch):
        saved = f"; the last checkpoint is {status.checkpoint.path}" if status.checkpoint else ""
        trained = f"trained to step {status.progress.step}" if status.progress else "training is complete"
        return StageStatuses(
            prepare=stages.prepare,
            train=stages.train or _entry("Succeeded", Reason.COMPLETED, trained + saved),
            export=export and with_state(export, "Waiting", _starting(StageName.EXPORT)),
        )
    is_as_trained = old and status.may_have_trained and prepare_digest(old.recipe) == prepare_digest(recipe)
    if not needs_prepare(recipe) or (is_as_trained and stages.prepare is None):
        return StageStatuses(export=export)
    # An edit's stage may have been skipped only because the run had its volume.
    known = stages.edit if stages.edit and stages.edit.state != "Skipped" else None
    known = known if known and known.digest == prepare_digest(recipe) else stages.prepare
    if stages.train or status.phase == "Succeeded":  # its stage may have found that it needed no data
        known = None
    return StageStatuses(prepare=_to_prepare(launch, known), export=export)


def _must_train(stages: StageStatuses, old: Launch, new: Launch) -> bool:
    """Whether a run that has made its steps needs training pods for an edit."""
    if (
        stages.failed
        and stages.failed.reason in WITHOUT_LAST_STEP
        and old.recipe.attempt != new.recipe.attempt
    ):
        return True
    is_same_folder = folder_of(old).path == folder_of(new).path
    return not is_same_folder or bool(changes_since(recorded_spec(old.recipe), new.recipe))


def _can_prepare_beside(frozen: Launch, wanted: Launch) -> bool:
    """Whether an edit has other data, for a folder that need not be moved first."""
    has_other_data = prepare_digest(frozen.recipe) != prepare_digest(wanted.recipe)
    return needs_prepare(wanted.recipe) and has_other_data and folder_of(frozen) == folder_of(wanted)


def _to_prepare(launch: Launch, known: StageStatus | None) -> StageStatus:
    wanted = prepare_digest(launch.recipe)
    if known and known.digest == wanted:
        return known
    why = _starting(StageName.PREPARE)
    return _entry("Waiting", why.reason, why.message).model_copy(update={"digest": wanted})


def _to_upload(seen: Observation, launch: Launch, settings: StageSettings) -> StageStatus | None:
    """The stage of a run whose pods have gone before its last checkpoint reached `checkpoint.copyTo`."""
    status = seen.resource.status
    is_at_rest = status.phase == "Failed" or (status.phase == "Suspended" and seen.resource.is_suspended)
    is_same_launch = status.launch is not None and status.launch.hash == launch.hash
    if not (is_at_rest and is_same_launch and status.checkpoint) or status.is_folder_mismatch:
        return None
    known, subject = status.stages and status.stages.upload, digest([launch.hash, status.checkpoint.path])
    if known and known.digest == subject:
        return known
    if seen.live_pods or status.moving_from or not (status.copy_shortfall and settings.export.separate):
        return None
    why = _starting(StageName.UPLOAD)
    return _entry("Waiting", why.reason, why.message).model_copy(update={"digest": subject})


def _awaits_training(stages: StageStatuses) -> bool:
    return stages.train is None and stages.export is not None and not stages.export.is_over


def _as_edited(
    seen: Observation, stage: StageName, launch: Launch, entry: StageStatus | None
) -> StageStatus | None:
    """The entry once a suspension has stopped its stage, or an edit has reopened it."""
    if entry and entry.state == "Running" and seen.resource.is_suspended:
        return with_state(
            entry, "Waiting", StatusReason(Reason.SUSPENDED, "it goes on when the run is resumed")
        )
    if entry is None or entry.state != "Failed" or entry.job == name_of_job(seen, stage, launch, entry):
        return entry
    why = _starting(stage)
    return _entry("Waiting", why.reason, why.message).model_copy(update={"digest": entry.digest})


def _last_words(crashed: StagePod) -> str:
    told = (crashed.report and crashed.report.fault) or crashed.pod.issue
    return f"a failure of pod {crashed.pod.name}" + (f": {told.message}" if told else "")


def _starting(stage: StageName) -> StatusReason:
    return replace(AT_WORK[stage], message=f"starting the pod of the {stage} stage")


def _entry(state: StageState, reason: Reason | Cause, message: str) -> StageStatus:
    return StageStatus(state=state, reason=reason.value, message=message)


def _failed(work: StageWork, cause: Cause, message: str) -> StageStatus:
    if work.stage is StageName.EXPORT:
        kept = (
            "" if cause in WITHOUT_LAST_STEP else ". The checkpoints are kept, and another try takes no GPU"
        )
        message = f"the export has failed: {message}{kept}"
    return with_state(work.status, "Failed", StatusReason(cause, message))


def _size(count: int) -> str:
    units = (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20))
    name, unit = next((each for each in units if count >= each[1]), ("KiB", 2**10))
    return f"{count / unit:,.1f} {name}"
