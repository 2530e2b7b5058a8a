"""Whether a run has succeeded or failed."""

from collections import Counter
from datetime import datetime, timedelta

from kubetron.controller.policy.observation import Action, Observation, RunState
from kubetron.objects.pod import Pod
from kubetron.objects.status import CrashedPod, Reason, StatusReason
from kubetron.recipe.launch import Launch
from kubetron.recipe.pod_contract import out_of_memory_message
from kubetron.report import MAX_LISTED, Cause, Fault, Outcome, Report

NO_STEP = "no step was made"
LINGER = timedelta(seconds=15)  # for pods to end by themselves, which keeps their logs


def ended_before(seen: Observation) -> RunState | None:
    """The state of a run whose status says that it has ended, unless an edit reopens it."""
    status, launch = seen.resource.status, seen.launch_check.in_force
    is_reopened = launch and status.launch and launch.hash != status.launch.hash
    is_retried = status.stages and status.stages.failed and not seen.stages.statuses.failed
    condition = status.condition("Succeeded" if status.phase == "Succeeded" else "Failed")
    if not status.has_ended or is_reopened or is_retried or condition is None:
        return None
    reason = Cause(condition.reason) if condition.reason in Cause else Reason(condition.reason)
    workload = seen.workload
    may_hold_devices = workload is not None and (bool(seen.live_pods) or not workload.is_complete)
    is_overdue = may_hold_devices and seen.now - condition.last_transition_time >= LINGER
    # A TrainJob is gone before its pods are.
    is_settled = not (may_hold_devices or any(pod.has_only_sidecars for pod in seen.live_pods))
    action = Action.STOP if is_overdue else Action.NONE
    return RunState(status.phase, StatusReason(reason, condition.message), action, is_settled=is_settled)


def ended_now(seen: Observation) -> RunState | None:
    """The state of a run that is seen to have ended, by its launchers' result, its pods or its workload."""
    if result := seen.result:
        if result.outcome is Outcome.SUCCEEDED:
            return RunState("Succeeded", StatusReason(Reason.COMPLETED, success_message(seen, result)))
        if reported := result.restarts.last:
            killed = _with_oom_kill(seen, reported)
            why = killed or reported
            return RunState("Failed", StatusReason(why.cause, str(why)), fault=killed)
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


def success_message(seen: Observation, result: Report) -> str:
    saved = f"; the last checkpoint is {result.checkpoint.path}" if result.checkpoint else ""
    saved += f", and the export {result.export}" if result.export else ""
    if result.progress is None:
        return "training is complete"
    step, goes_on = result.progress.step, bool(result.continuation or seen.resource.status.continuation)
    if not result.kept_seconds and (goes_on or seen.is_inherited(result.checkpoint)):
        return f"{NO_STEP}, since an earlier run has trained to step {step}{saved}"
    return f"trained to step {step}{saved}" if goes_on else f"trained {step} steps{saved}"


def _with_oom_kill(seen: Observation, fault: Fault) -> Fault | None:
    """The fault as OutOfMemory if a pod says so, which the launcher of an earlier release cannot tell."""
    if fault.cause not in (Cause.WORKER_ERROR, Cause.WORKER_KILLED):
        return None
    killed = (pod for pod in seen.gang if pod.was_oom_killed and pod.node == fault.node)
    return next((_out_of_memory(seen, pod) for pod in killed), None)


def _fatal_crash(seen: Observation, launch: Launch) -> Fault | None:
    """The fault of a run whose containers keep dying.

    The launchers cannot count this: to them each death is a lost pod, which costs no restart.
    """
    recorded = _recorded_crashes(seen)
    # By index, so that one fault in many pods counts once.
    crashes = Counter({index: entry.count for index, entry in recorded.items()})
    for pod in sorted(seen.pods, key=lambda pod: pod.created):
        if not (pod.crash and pod.launch_hash == launch.hash and _is_since_checkpoint(seen, pod.crash.time)):
            continue
        if pod.index not in recorded or recorded[pod.index].uid != pod.uid:
            crashes[pod.index] += pod.crash.count
        if pod.crash.is_out_of_memory:
            return _out_of_memory(seen, pod)
        if pod.issue and crashes[pod.index] > launch.recipe.recovery.max_restarts:
            return _fault_of(seen, pod, Cause.CONTAINER_CRASHED, pod.issue.message)
    return None


def crashed_pods(seen: Observation) -> list[CrashedPod] | None:
    """The record of the crashes whose pods are deleted for their sidecars. Other failed pods stay."""
    recorded = _recorded_crashes(seen)
    for pod in seen.gang:
        earlier = recorded.get(pod.index)
        if not (pod.has_only_sidecars and pod.crash) or (earlier and earlier.uid == pod.uid):
            continue
        if _is_since_checkpoint(seen, pod.crash.time):
            count = (earlier.count if earlier else 0) + 1
            recorded[pod.index] = CrashedPod(index=pod.index, count=count, uid=pod.uid, time=pod.crash.time)
    return sorted(recorded.values(), key=lambda entry: (-entry.count, entry.index))[:MAX_LISTED] or None


def _recorded_crashes(seen: Observation) -> dict[int, CrashedPod]:
    status, launch = seen.resource.status, seen.launch_check.in_force
    if not (launch and status.launch and launch.hash == status.launch.hash):
        return {}
    return {
        entry.index: entry for entry in status.crashed_pods or [] if _is_since_checkpoint(seen, entry.time)
    }


def _is_since_checkpoint(seen: Observation, time: datetime) -> bool:
    checkpoint = seen.resource.status.checkpoint
    return checkpoint is None or time >= checkpoint.time


def _out_of_memory(seen: Observation, pod: Pod) -> Fault:
    return _fault_of(seen, pod, Cause.OUT_OF_MEMORY, out_of_memory_message(pod.memory_limit))


def _fault_of(seen: Observation, pod: Pod, cause: Cause, detail: str) -> Fault:
    return Fault(cause=cause, message=f"pod {pod.name}: {detail}", node=pod.node, time=seen.now)
