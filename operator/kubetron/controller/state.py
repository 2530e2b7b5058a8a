"""What state a run is in, and what should be done about it. Pure."""

from dataclasses import dataclass
from datetime import timedelta
from enum import Enum, auto

from kubetron.controller.crashes import fatal_crash
from kubetron.controller.diagnose import why_not_scheduled, why_not_started
from kubetron.controller.observation import Observation, identity_of
from kubetron.controller.reasons import Reason, Why
from kubetron.controller.records import Pod
from kubetron.controller.status import Phase
from kubetron.manifests.names import service_name
from kubetron.recipe.launch import Launch
from kubetron.report import Activity, Cause, Fault, Outcome, Report

LINGER = timedelta(seconds=15)  # for pods to end by themselves, which keeps their logs
LAUNCHER_START_TIME = timedelta(seconds=60)
STEPPING = (Activity.TRAINING, Activity.EVALUATING, Activity.SAVING)
SUSPENDED = Why(Reason.SUSPENDED, "the run holds no pods; set spec.suspend to false to go on")
ACTIVITY_WORDS = {
    Activity.STARTING: "the workers are starting",
    Activity.PREPARING_DATA: "preparing the data",
    Activity.LOADING: "loading a checkpoint",
}


class Action(Enum):
    NONE = auto()
    START = auto()
    STOP = auto()


@dataclass(frozen=True)
class State:
    phase: Phase
    why: Why
    action: Action = Action.NONE
    is_scheduled: bool = False
    is_settled: bool = False
    """Nothing will change until someone edits something."""
    fault: Fault | None = None
    """One that no launcher could report."""


def find_state(seen: Observation) -> State:
    launch, resource = seen.admission.in_force, seen.resource
    if ended := _ended_before(seen) or _ended_now(seen):
        return ended
    if resource.is_suspended:
        return _stopping(seen, "to suspend the run") or State("Suspended", SUSPENDED, is_settled=True)
    if launch is None:
        assert seen.admission.refusal is not None
        return State("Pending", seen.admission.refusal, is_settled=True)
    if not seen.has_current_workload:
        return _stopping(seen, "before new ones start") or _absent(seen, launch)
    if seen.clues.is_namespace_ending:
        # Kubernetes deletes a namespace's Jobs only after its pods, and a Job holds a failed pod until it
        # has made the replacement, which such a namespace forbids.
        return State("Pending", Why(Reason.STOPPING, "the namespace is being deleted"), Action.STOP)
    if seen.workload and seen.workload.is_complete and not seen.gang:
        # The pods were cleared away unread. New ones will find result.json and repeat it.
        return State("Pending", Why(Reason.STOPPING, "asking the volume for the result"), Action.STOP)
    return _active(seen, launch)


def _ended_before(seen: Observation) -> State | None:
    status, launch = seen.resource.status, seen.admission.in_force
    is_reopened = launch and status.launch and launch.hash != status.launch.hash
    condition = status.condition("Succeeded" if status.phase == "Succeeded" else "Failed")
    if not status.has_ended or is_reopened or condition is None:
        return None
    reason = Cause(condition.reason) if condition.reason in Cause else Reason(condition.reason)
    workload = seen.workload
    may_hold_devices = workload is not None and (bool(seen.live_pods) or not workload.is_complete)
    is_overdue = may_hold_devices and seen.now - condition.last_transition_time >= LINGER
    action = Action.STOP if is_overdue else Action.NONE
    return State(status.phase, Why(reason, condition.message), action, is_settled=not may_hold_devices)


def _ended_now(seen: Observation) -> State | None:
    if result := seen.result:
        if result.outcome is Outcome.SUCCEEDED:
            return State("Succeeded", Why(Reason.COMPLETED, _success(result)))
        if fault := result.restarts.last:
            return State("Failed", Why(fault.cause, str(fault)))
    launch = seen.admission.in_force
    if not (launch and seen.workload and seen.has_current_workload):
        return None
    if fault := fatal_crash(seen, launch):
        return State("Failed", Why(fault.cause, str(fault)), fault=fault)
    if seen.workload.failure is not None:
        return State("Failed", Why(Reason.WORKLOAD_FAILED, f"the workload failed: {seen.workload.failure}"))
    for pod in seen.gang:
        if pod.exit_code == 0 and not pod.is_deleting:
            message = (
                f"pod {pod.name} exited 0 with no result; check that its image and command are Kubetron's"
            )
            return State("Failed", Why(Reason.NO_RESULT, message))
    return None


def _success(result: Report) -> str:
    saved = f"; the last checkpoint is {result.checkpoint.path}" if result.checkpoint else ""
    return f"trained {result.progress.step} steps{saved}" if result.progress else "training is complete"


def _stopping(seen: Observation, purpose: str) -> State | None:
    if seen.workload is None and not seen.live_pods:
        return None
    phase = seen.resource.status.phase if seen.resource.is_suspended else "Pending"
    return State(phase, Why(Reason.STOPPING, f"the pods are saving and stopping, {purpose}"), Action.STOP)


def _absent(seen: Observation, launch: Launch) -> State:
    why = seen.obstacle or Why(
        Reason.WAITING_FOR_PODS, f"0 of {launch.recipe.resources.nodes} pods have a node"
    )
    return State("Pending", why, Action.START)


def _active(seen: Observation, launch: Launch) -> State:
    nodes, previous = launch.recipe.resources.nodes, seen.resource.status.phase
    has_trained = previous in ("Running", "Recovering")
    if why := why_not_scheduled(seen.gang, nodes, seen.clues):
        return State("Recovering" if has_trained else "Pending", why)
    waiting: Phase = "Recovering" if has_trained else "Starting"
    if why := why_not_started(seen.gang, seen.clues):
        return State(waiting, why, is_scheduled=True)
    report = seen.leader_report
    if report is None or report.identity != identity_of(launch):
        return _unheard(seen, previous if has_trained else "Starting")
    if report.activity in STEPPING:
        return State("Running", Why(Reason.TRAINING, f"training on {nodes} pod(s)"), is_scheduled=True)
    doing = ACTIVITY_WORDS.get(report.activity, f"{report.joined} of {nodes} launchers have joined")
    if 0 < report.joined < nodes and _have_had_time(seen, seen.gang) and report.activity is Activity.JOINING:
        message = f"{doing}; check that the other pods can resolve {service_name(launch.owner)} and reach it"
        return State(waiting, Why(Reason.LAUNCHERS_MISSING, message), is_scheduled=True)
    if report.recovering:
        return State("Recovering", Why(Reason.RECOVERING, doing), is_scheduled=True)
    return State(waiting, Why(Reason.STARTING, doing), is_scheduled=True)


def _unheard(seen: Observation, phase: Phase) -> State:
    leader = seen.gang[0]
    if _have_had_time(seen, [leader]):
        message = f"pod {leader.name} does not answer; check that network policies let the operator reach it"
        return State(phase, Why(Reason.LEADER_UNREACHABLE, message), is_scheduled=True)
    waiting: Phase = "Starting" if phase == "Starting" else "Recovering"
    return State(waiting, Why(Reason.STARTING, "the launchers are starting"), is_scheduled=True)


def _have_had_time(seen: Observation, pods: list[Pod]) -> bool:
    return all(pod.running_since and seen.now - pod.running_since > LAUNCHER_START_TIME for pod in pods)
