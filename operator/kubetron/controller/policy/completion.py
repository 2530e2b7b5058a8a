"""Whether a run has succeeded or failed."""

from collections import Counter
from datetime import timedelta

from kubetron.controller.policy.observation import Action, Observation, RunState
from kubetron.objects.status import Reason, StatusReason
from kubetron.recipe.launch import Launch
from kubetron.report import Cause, Fault, Outcome, Report

NO_STEP = "no step was made"
LINGER = timedelta(seconds=15)  # for pods to end by themselves, which keeps their logs

OUT_OF_MEMORY = "its memory limit, or its node's memory, ran out; raise it in podTemplate"


def ended_before(seen: Observation) -> RunState | None:
    """The state of a run whose status says that it has ended, unless an edit reopens it."""
    status, launch = seen.resource.status, seen.launch_check.in_force
    is_reopened = launch and status.launch and launch.hash != status.launch.hash
    condition = status.condition("Succeeded" if status.phase == "Succeeded" else "Failed")
    if not status.has_ended or is_reopened or condition is None:
        return None
    reason = Cause(condition.reason) if condition.reason in Cause else Reason(condition.reason)
    workload = seen.workload
    may_hold_devices = workload is not None and (bool(seen.live_pods) or not workload.is_complete)
    is_overdue = may_hold_devices and seen.now - condition.last_transition_time >= LINGER
    action = Action.STOP if is_overdue else Action.NONE
    return RunState(
        status.phase, StatusReason(reason, condition.message), action, is_settled=not may_hold_devices
    )


def ended_now(seen: Observation) -> RunState | None:
    """The state of a run that is seen to have ended, by its launchers' result, its pods or its workload."""
    if result := seen.result:
        if result.outcome is Outcome.SUCCEEDED:
            return RunState("Succeeded", StatusReason(Reason.COMPLETED, _success_message(seen, result)))
        if fault := result.restarts.last:
            return RunState("Failed", StatusReason(fault.cause, str(fault)))
    launch = seen.launch_check.in_force
    if not (launch and seen.workload and seen.has_current_workload):
        return None
    if fault := _fatal_crash(seen, launch):
        return RunState("Failed", StatusReason(fault.cause, str(fault)), fault=fault)
    if seen.workload.failure is not None:
        return RunState(
            "Failed", StatusReason(Reason.WORKLOAD_FAILED, f"the workload failed: {seen.workload.failure}")
        )
    for pod in seen.gang:
        if pod.exit_code == 0 and not pod.is_deleting:
            message = (
                f"pod {pod.name} exited 0 with no result; check that its image and command are Kubetron's"
            )
            return RunState("Failed", StatusReason(Reason.NO_RESULT, message))
    return None


def _success_message(seen: Observation, result: Report) -> str:
    saved = f"; the last checkpoint is {result.checkpoint.path}" if result.checkpoint else ""
    saved += f", and the export {result.export}" if result.export else ""
    if result.progress is None:
        return "training is complete"
    step, goes_on = result.progress.step, bool(result.continuation or seen.resource.status.continuation)
    if not result.kept_seconds and (goes_on or seen.is_inherited(result.checkpoint)):
        return f"{NO_STEP}, since an earlier run has trained to step {step}{saved}"
    return f"trained to step {step}{saved}" if goes_on else f"trained {step} steps{saved}"


def _fatal_crash(seen: Observation, launch: Launch) -> Fault | None:
    """The fault of a run whose containers keep dying.

    The launchers cannot count this: to them each death is a lost pod, which costs no restart.
    """
    checkpoint = seen.resource.status.checkpoint
    crashes: Counter[int] = Counter()  # by index, so that one fault in many pods counts once
    for pod in sorted(seen.pods, key=lambda pod: pod.created):
        if (
            not pod.crash
            or pod.launch_hash != launch.hash
            or (checkpoint and pod.crash.time < checkpoint.time)
        ):
            continue
        crashes[pod.index] += pod.crash.count
        if pod.crash.is_out_of_memory:
            cause, detail = Cause.OUT_OF_MEMORY, OUT_OF_MEMORY
        elif pod.issue and crashes[pod.index] > launch.recipe.recovery.max_restarts:
            cause, detail = Cause.CONTAINER_CRASHED, pod.issue.message
        else:
            continue
        return Fault(cause=cause, message=f"pod {pod.name}: {detail}", node=pod.node, time=seen.now)
    return None
