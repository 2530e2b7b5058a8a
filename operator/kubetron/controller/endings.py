"""Whether a run has ended, and how. Pure."""

from datetime import timedelta

from kubetron.controller.crashes import fatal_crash
from kubetron.controller.observation import Observation
from kubetron.controller.reasons import Reason, Why
from kubetron.controller.state import Action, State
from kubetron.report import Cause, Outcome, Report

LINGER = timedelta(seconds=15)  # for pods to end by themselves, which keeps their logs


def ended_before(seen: Observation) -> State | None:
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


def ended_now(seen: Observation) -> State | None:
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
    saved += f", and the export {result.export}" if result.export else ""
    return f"trained {result.progress.step} steps{saved}" if result.progress else "training is complete"
