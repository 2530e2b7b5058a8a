"""What a run tells the queue of its time left, and what its status says of the queue."""

from datetime import timedelta
from math import inf

from kubetron.controller.policy.observation import Observation, RunState
from kubetron.controller.policy.timeouts import seconds_left
from kubetron.controller.queue.types import RunTiming
from kubetron.objects.status import QueueStatus, Reason, Status
from kubetron.planning.storage import checkpoint_bytes
from kubetron.recipe.launch import Launch
from kubetron.recipe.schema.spec import Recipe
from kubetron.report import Activity

# Guesses, which only decide whether a loan of nodes is long enough to be of use.
GPU_RESTART_SECONDS = 120
CPU_RESTART_SECONDS = 15
NODE_BYTES_PER_SECOND = 1e9  # to and from the volume
MAX_SECONDS = 100 * 365 * 86_400


def restart_seconds(recipe: Recipe) -> float:
    """About how long a save and the next start take."""
    fixed = GPU_RESTART_SECONDS if recipe.resources.on_gpu else CPU_RESTART_SECONDS
    return fixed + 2 * checkpoint_bytes(recipe) / (recipe.resources.nodes * NODE_BYTES_PER_SECOND)


def timing_of(seen: Observation, launch: Launch, restart: float) -> RunTiming:
    """The run's time left: by its own pace, or else by its plan, and at most until its deadline."""
    status, report = seen.resource.status, seen.leader_report
    training, deadline = _training_seconds(status, launch.recipe), seconds_left(seen, launch)
    ends = []
    if (since := status.tenure.since) and 0 <= training < MAX_SECONDS:
        began = max(since + timedelta(seconds=restart / 2), status.progress_time or since)
        ends.append(began + timedelta(seconds=training))
    if since and deadline is not None and deadline < MAX_SECONDS:
        ends.append(seen.now + timedelta(seconds=deadline))
    return RunTiming(
        seconds=min(training + restart, inf if deadline is None else deadline),
        ends_at=min(ends, default=None),
        restart_seconds=restart,
        is_training=status.phase == "Running",
        is_exporting=report is not None and report.activity is Activity.EXPORTING,
    )


def queue_status(seen: Observation, state: RunState) -> QueueStatus | None:
    """The status's `queue`. What it has stands until the queue has a new result."""
    before, result = seen.resource.status.queue or QueueStatus(), seen.schedule_result
    if not (state.wants_pods and seen.uses_operator_queue) or seen.start_blocker:
        return None
    if result is None:
        return seen.resource.status.queue
    place = result.place and result.place.steadied(before.expected_start_time, seen.now)
    preemption = before.preemption if result.wait_reason else None
    found = QueueStatus(
        position=place.position if place else None,
        expected_start_time=place.expected_start if place else None,
        borrowing=result.is_borrowing or None,
        preemption=state.why.message if state.why.reason is Reason.PREEMPTED else preemption,
    )
    return None if found == QueueStatus() else found


def _training_seconds(status: Status, recipe: Recipe) -> float:
    progress, plan = status.progress, status.plan
    steps = recipe.training.steps or (progress and progress.steps) or recipe.training.planned_steps
    pace = (progress and progress.step_seconds) or (plan and plan.step_seconds) or 0
    return max(0, steps - (progress.step if progress else 0)) * pace if steps and pace > 0 else inf
