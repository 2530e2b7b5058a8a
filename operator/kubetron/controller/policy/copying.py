"""A run's `status.copy`, and what its message and its events say of that."""

from collections.abc import Iterator

from kubetron.controller.policy.observation import Observation
from kubetron.objects.status import MAX_MESSAGE_LENGTH, Event, Phase, Status
from kubetron.report import CopyStatus

AT_REST: tuple[Phase, ...] = ("Suspended", "Succeeded", "Failed")


def copy_status(seen: Observation) -> CopyStatus | None:
    """The latest word on the copy of the launch in force."""
    launch, before = seen.launch_check.in_force, seen.resource.status
    if launch is None:
        return before.copy_status
    if not (url := (launch.recipe.checkpoint.copy_to or "").rstrip("/")):
        return None
    copy = before.copy_status if before.copy_status and before.copy_status.url == url else CopyStatus(url=url)
    if before.launch and before.launch.hash != launch.hash:
        copy = copy.model_copy(update={"export": None})
    for report in filter(None, [*seen.reports, seen.stages.report]):
        if (told := report.copy_status) and told.url == url and report.identity.hash == launch.hash:
            # The termination message of a training pod stays, and may be older than a stage's word.
            is_live = report is seen.stages.report or (
                (report is seen.leader_report or report is seen.result) and not before.is_past_training
            )
            if is_live or (not before.is_past_training and (told.step or 0) > (copy.step or 0)):
                copy = told
    return copy.model_copy(update={"error": copy.error and copy.error[: MAX_MESSAGE_LENGTH // 8]})


def with_copy_remark(status: Status) -> Status:
    """Ends the message of a run that is at rest with whether its copy is whole."""
    copy, upload = status.copy_status, status.stages and status.stages.upload
    if not (copy and status.checkpoint and status.phase in AT_REST) or status.is_folder_mismatch:
        return status
    if (remark := status.copy_shortfall) is None:
        remark = f"it is copied to {copy.url}"
    elif upload and not upload.is_over:
        remark += f"; {upload.message}"
    elif status.phase == "Succeeded":
        remark += "; to try again with no GPU, raise spec.attempt"
    return status.model_copy(update={"message": f"{status.message}; {remark}"})


def copy_events(before: Status, after: Status) -> Iterator[Event]:
    if (copy := after.copy_status) is None:
        return
    has_failed = before.copy_status is not None and before.copy_status.error is not None
    if copy.error and not has_failed:
        yield Event("CopyFailing", copy.error)
    elif has_failed and not copy.error:
        yield Event("CopyRecovered", f"copying to {copy.url} works again", is_warning=False)
    if after.phase == "Succeeded" != before.phase and after.copy_shortfall:
        yield Event("CopyIncomplete", after.copy_shortfall)
