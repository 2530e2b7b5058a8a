"""Ends a run whose containers keep dying. To the launchers each death is a lost pod, which is free. Pure."""

from collections import Counter

from kubetron.controller.observation import Observation
from kubetron.recipe.launch import Launch
from kubetron.report import Cause, Fault

OUT_OF_MEMORY = "its memory limit, or its node's memory, ran out; raise it in podTemplate"


def fatal_crash(seen: Observation, launch: Launch) -> Fault | None:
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
        elif pod.trouble and crashes[pod.index] > launch.recipe.recovery.max_restarts:
            cause, detail = Cause.CONTAINER_CRASHED, pod.trouble.message
        else:
            continue
        return Fault(cause=cause, message=f"pod {pod.name}: {detail}", node=pod.node, time=seen.now)
    return None
