"""A run's hold on its devices: for how long, to what use, and when a gang must let go. Pure."""

from datetime import datetime, timedelta

from kubetron.controller.policy.observation import Observation
from kubetron.objects.status import SHORTAGES, Release, StatusReason, Tenure
from kubetron.recipe.launch import Launch

EMPTY_HANDED_PATIENCE = 60  # seconds for which nodes stay promised to a run that cannot make or bind a pod
FIRST_HOLD_OFF = 15


def clocked(seen: Observation) -> Tenure:
    """By the pods' own times where they are known, since the operator may have been down."""
    tenure, launch, status = seen.resource.status.tenure, seen.admission.in_force, seen.resource.status
    changes: dict[str, object] = {}
    holding = [pod.bound or pod.created for pod in seen.live_pods if pod.node]
    bound = [pod.bound or pod.created for pod in seen.gang if pod.node]
    if tenure.since is None and not status.has_ended and (holding or (seen.result and bound)):
        tenure = tenure.model_copy(update={"since": min(holding or bound)})
    if tenure.since and not holding:
        changes |= {"since": None, "seconds": tenure.held_seconds(_vacated_at(seen))}
    if launch and status.launch and launch.hash != status.launch.hash:
        changes["release"] = None
    if launch and launch.recipe.attempt != tenure.attempt:
        changes |= {
            "attempt": launch.recipe.attempt,
            "earlier_attempts_seconds": tenure.held_seconds(seen.now),
        }
    return tenure.model_copy(update=changes)


def _vacated_at(seen: Observation) -> datetime:
    if seen.result:
        return max((pod.finished for pod in seen.gang if pod.finished), default=seen.now)
    if seen.workload and seen.workload.suspended_at and not seen.departed:
        return seen.workload.suspended_at
    return max((pod.created for pod in seen.live_pods), default=seen.now)  # the replacements, not yet bound


def incomplete_since(seen: Observation) -> datetime:
    """A spare that comes late gets the whole of gangSeconds to start."""
    has_just_got_a_spare = seen.earlier_shortage and not seen.shortage
    return (None if has_just_got_a_spare else seen.resource.status.tenure.incomplete_since) or seen.now


def seconds_left(seen: Observation, launch: Launch) -> float | None:
    """Of activeDeadlineSeconds, which each attempt has in full."""
    if not launch.recipe.active_deadline_seconds:
        return None
    tenure = clocked(seen)
    used = tenure.held_seconds(seen.now) - tenure.earlier_attempts_seconds
    return launch.recipe.active_deadline_seconds - used


def goodput(seen: Observation, tenure: Tenure) -> float | None:
    held = tenure.held_seconds(seen.now)
    report = seen.result or next((report for report in reversed(seen.reports) if report.kept_seconds), None)
    return round(min(1, report.kept_seconds / held), 3) if report and held else None


def overdue_release(seen: Observation, launch: Launch, why: StatusReason) -> Release | None:
    """For a gang that is incomplete because of `why`: whether it now lets go."""
    tenure, patience = seen.resource.status.tenure, launch.recipe.recovery.gang_seconds
    is_holding, is_shortage = any(pod.node for pod in seen.live_pods), why.reason in SHORTAGES
    if not (seen.placer and seen.placer.needs_gang_timeout(holds_nodes=is_holding)):
        return None
    if seen.uses_operator_queue and seen.verdict is None:
        return None
    if not is_holding and (is_shortage or why.is_trouble):
        patience = 0 if is_shortage else min(patience, EMPTY_HANDED_PATIENCE)
    if (seen.now - incomplete_since(seen)).total_seconds() < patience:
        return None
    earlier = tenure.release or Release(message="", retry_time=seen.now)
    fields = {"message": why.message, "workload": seen.workload.uid if seen.workload else None}
    if is_shortage:  # not the run's fault, and the queue will not admit it until there is room
        return earlier.model_copy(update=fields | {"retry_time": seen.now})
    hold_off = min(launch.recipe.recovery.gang_seconds, FIRST_HOLD_OFF * 2 ** min(earlier.failures, 16))
    retry_time = seen.now + timedelta(seconds=hold_off)
    penalty = {"failures": earlier.failures + 1, "queued_time": seen.now, "retry_time": retry_time}
    return earlier.model_copy(update=fields | penalty)
