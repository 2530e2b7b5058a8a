"""The clocks of a run: the time that it holds nodes, its deadline, its goodput and its gang timeout."""

from datetime import datetime, timedelta

from kubetron.controller.policy.observation import Observation
from kubetron.objects.status import SHORTAGES, NodeHold, Reason, Release, Status, StatusReason
from kubetron.recipe.launch import Launch

UNUSED_RESERVATION_SECONDS = 60  # how long nodes stay reserved for a run that cannot make or bind a pod
FIRST_BACKOFF_SECONDS = 15


def updated_hold(seen: Observation) -> NodeHold:
    """The status's record of time on nodes, brought up to date.

    It goes by the pods' own times where they are known, since the operator may have been down.
    """
    hold, launch, status = seen.resource.status.tenure, seen.launch_check.in_force, seen.resource.status
    changes: dict[str, object] = {}
    holding = [pod.bound_at or pod.created for pod in seen.live_pods if pod.node]
    bound = [pod.bound_at or pod.created for pod in seen.gang if pod.node]
    if hold.since is None and not status.is_past_training and (holding or (seen.result and bound)):
        hold = hold.model_copy(update={"since": min(holding or bound)})
    if hold.since and not holding:
        changes |= {"since": None, "seconds": hold.held_seconds(_vacated_at(seen))}
    if launch and status.launch and launch.hash != status.launch.hash:
        changes["release"] = None
    if launch and launch.recipe.attempt != hold.attempt:
        changes |= {
            "attempt": launch.recipe.attempt,
            "earlier_attempts_seconds": hold.held_seconds(seen.now),
        }
    return hold.model_copy(update=changes)


def incomplete_since(seen: Observation) -> datetime:
    """When the gang timeout began. A spare node that comes late gets the whole of gangSeconds."""
    has_just_got_a_spare = seen.earlier_shortage and not seen.shortage
    return (None if has_just_got_a_spare else seen.resource.status.tenure.incomplete_since) or seen.now


def seconds_left(seen: Observation, launch: Launch) -> float | None:
    """What is left of activeDeadlineSeconds, which each attempt has in full."""
    if not launch.recipe.active_deadline_seconds:
        return None
    hold = updated_hold(seen)
    used = hold.held_seconds(seen.now) - hold.earlier_attempts_seconds
    return launch.recipe.active_deadline_seconds - used


def seconds_to_live(seen: Observation, status: Status) -> float | None:
    """What is left of ttlSecondsAfterFinished. None while the run goes on, is awaited, or may be reopened."""
    ttl, found = seen.resource.ttl_seconds, seen.launch_check
    ended = status.condition("Succeeded" if status.phase == "Succeeded" else "Failed")
    if ttl is None or ended is None or not status.has_ended or found.is_awaited or found.parent_wait:
        return None
    if found.refusal and found.refusal.reason is not Reason.INVALID_RECIPE:
        return None
    if seen.resource.is_suspended and found.wanted and found.wanted is not found.in_force:
        return None
    if _awaits_upload(seen, status):
        return None
    return max(0, ttl - (seen.now - ended.last_transition_time).total_seconds())


def goodput(seen: Observation, hold: NodeHold) -> float | None:
    """The share of the time on nodes that went into steps that were kept."""
    held = hold.held_seconds(seen.now)
    report = seen.result or next((report for report in reversed(seen.reports) if report.kept_seconds), None)
    return round(min(1, report.kept_seconds / held), 3) if report and held else None


def gang_timeout(seen: Observation, launch: Launch, why: StatusReason) -> Release | None:
    """The release of a gang that has been incomplete for too long because of `why`, or else None."""
    hold, limit = seen.resource.status.tenure, launch.recipe.recovery.gang_seconds
    is_holding, is_shortage = any(pod.node for pod in seen.live_pods), why.reason in SHORTAGES
    if not (seen.placer and seen.placer.needs_gang_timeout(holds_nodes=is_holding)):
        return None
    if why.reason is Reason.QUEUED:  # `find_pod_actions` frees the nodes, and the run keeps its place
        return None
    if seen.uses_operator_queue and seen.schedule_result is None:
        return None
    if not is_holding and (is_shortage or why.is_warning):
        limit = 0 if is_shortage else min(limit, UNUSED_RESERVATION_SECONDS)
    if (seen.now - incomplete_since(seen)).total_seconds() < limit:
        return None
    earlier = hold.release or Release(message="", retry_time=seen.now)
    fields = {"message": why.message, "workload": seen.workload.uid if seen.workload else None}
    if is_shortage:  # not the run's fault, and the queue will not admit it until there is room
        return earlier.model_copy(update=fields | {"retry_time": seen.now})
    backoff = min(launch.recipe.recovery.gang_seconds, FIRST_BACKOFF_SECONDS * 2 ** min(earlier.failures, 16))
    retry_time = seen.now + timedelta(seconds=backoff)
    penalty = {"failures": earlier.failures + 1, "queued_time": seen.now, "retry_time": retry_time}
    return earlier.model_copy(update=fields | penalty)


def _awaits_upload(seen: Observation, status: Status) -> bool:
    """Whether a failed run's last checkpoint is yet to be copied, by a stage that follows its pods."""
    if upload := seen.stages.statuses.upload:
        return not upload.is_over
    is_too_early = bool(seen.live_pods) or seen.resource.status.phase != "Failed"
    return status.phase == "Failed" and is_too_early and status.copy_shortfall is not None


def _vacated_at(seen: Observation) -> datetime:
    if seen.result:
        return max((pod.finished_at for pod in seen.gang if pod.finished_at), default=seen.now)
    if seen.workload and seen.workload.suspended_at and not seen.deleted_pod_report:
        return seen.workload.suspended_at
    return max((pod.created for pod in seen.live_pods), default=seen.now)  # the replacements, not yet bound
