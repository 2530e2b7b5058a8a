"""What state a run is in, and what should be done about it. Pure."""

from dataclasses import replace

from kubetron.controller.activity import active_state
from kubetron.controller.endings import ended_before, ended_now
from kubetron.controller.observation import Observation
from kubetron.controller.reasons import SHORTAGES, Reason, Why
from kubetron.controller.state import Action, State
from kubetron.controller.status import Phase, Release
from kubetron.controller.tenure import overdue_release, seconds_left
from kubetron.recipe.launch import Launch
from kubetron.report import Cause

SUSPENDED = Why(Reason.SUSPENDED, "the run holds no pods; set spec.suspend to false to go on")
NOT_OUR_DOING = "something else has suspended the workload; if that is Kueue, set scheduling.placer to kueue"


def find_state(seen: Observation) -> State:
    launch, resource = seen.admission.in_force, seen.resource
    if ended := ended_before(seen) or ended_now(seen):
        return ended
    if resource.is_suspended:
        stopping = _stopping(seen, "to suspend the run", resource.status.phase)
        return stopping or State("Suspended", SUSPENDED, is_settled=True)
    if launch is None:
        assert seen.admission.refusal is not None
        return State("Pending", seen.admission.refusal, is_settled=True)
    if held_up := _out_of_time(seen, launch) or _letting_go(seen, launch) or _unusable_workload(seen):
        return held_up
    state = active_state(seen, launch) if seen.workload else _absent(seen, launch)
    release = overdue_release(seen, launch, state.why) if state.is_incomplete else None
    # It stops at the next pass, once the status has the release.
    state = replace(state, action=Action.NONE, release=release) if release else state
    return replace(state, wants_pods=True)


def _stopping(seen: Observation, purpose: str, phase: Phase = "Pending") -> State | None:
    if seen.workload is None and not seen.live_pods:
        return None
    return State(phase, Why(Reason.STOPPING, f"the pods are saving and stopping, {purpose}"), Action.STOP)


def _out_of_time(seen: Observation, launch: Launch) -> State | None:
    left = seconds_left(seen, launch)
    if left is None or left > 0:
        return None
    limit = launch.recipe.active_deadline_seconds
    message = f"the run has held its devices for {limit} s; raise spec.activeDeadlineSeconds or spec.attempt"
    phase = "Pending" if seen.resource.status.has_ended else seen.resource.status.phase
    stopping = _stopping(seen, "because activeDeadlineSeconds is over", phase)
    return stopping or State("Failed", Why(Cause.DEADLINE_EXCEEDED, message))


def _letting_go(seen: Observation, launch: Launch) -> State | None:
    release, reference = seen.resource.status.tenure.release, seen.resource.status.launch
    if release is None or reference is None or reference.hash != launch.hash:
        return None
    if seen.workload and seen.workload.uid == release.workload:
        return State("Pending", _released(release), Action.STOP)
    if seen.now < release.retry_time:
        return State("Queued", _released(release))
    return None


def _released(release: Release) -> Why:
    return Why(Reason.GANG_INCOMPLETE, f"the run let go of its nodes and queues again: {release.message}")


def _unusable_workload(seen: Observation) -> State | None:
    if seen.workload is None or not seen.has_current_workload:
        return _stopping(seen, "before new ones start")
    if seen.clues.is_namespace_ending:
        # Kubernetes deletes a namespace's Jobs only after its pods, and a Job holds a failed pod until it
        # has made the replacement, which such a namespace forbids.
        return State("Pending", Why(Reason.STOPPING, "the namespace is being deleted"), Action.STOP)
    if seen.workload.is_complete and not seen.gang:
        # The pods were cleared away unread. New ones will find result.json and repeat it.
        return State("Pending", Why(Reason.STOPPING, "asking the volume for the result"), Action.STOP)
    if seen.workload.is_suspended:
        told = seen.clues.held_by_kueue if seen.placer == "kueue" else None
        return State("Queued", Why(Reason.WAITING_FOR_KUEUE, told or NOT_OUR_DOING))
    return None


def _absent(seen: Observation, launch: Launch) -> State:
    is_queued = seen.placer == "kubetron"
    if (shortage := seen.shortage) and not seen.obstacle:
        return State("Queued", shortage, is_incomplete=shortage.reason not in SHORTAGES)
    why = seen.obstacle or Why(
        Reason.WAITING_FOR_PODS, f"0 of {launch.recipe.resources.nodes} pods have a node"
    )
    if is_queued and seen.verdict is None:
        return State("Pending", why)
    return State("Pending", why, Action.START, is_incomplete=is_queued)
