"""The figures of a status, from what the launchers have reported. Pure."""

from datetime import timedelta

from kubetron.controller.observation import Observation
from kubetron.controller.state import State
from kubetron.controller.status import ExportReference, PlanSummary, Status
from kubetron.controller.tenure import goodput
from kubetron.parallelism.grid import Grid
from kubetron.planning.hardware import likeliest_gpu, model_named
from kubetron.planning.parameters import total_parameters
from kubetron.planning.plan import peak_memory_gib
from kubetron.planning.speed import speed_of
from kubetron.planning.time import mfu
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Launch
from kubetron.report import Progress, Report

PROGRESS_INTERVAL = timedelta(seconds=30)


def plan_summary(seen: Observation, launch: Launch) -> PlanSummary:
    """It is worked out once for each launch."""
    earlier, recipe = seen.resource.status.plan, launch.recipe
    if earlier and earlier.hash == launch.hash:
        return earlier
    gpu = likeliest_gpu(recipe, (node.labels for node in seen.nodes.values()))
    speed = speed_of(recipe, gpu)
    return PlanSummary(
        parameters=total_parameters(recipe),
        layout=str(Grid.of(recipe)),
        peak_memory_gib=peak_memory_gib(recipe),
        step_seconds=speed.step_seconds,
        tokens_per_second=speed.tokens_per_second,
        mfu=speed.mfu,
        gpu=gpu.model if recipe.resources.on_gpu else None,
        hash=launch.hash,
    )


def fault_fields(seen: Observation, state: State) -> Json:
    known = [seen.resource.status.restarts, *(report.restarts for report in seen.reports)]
    if state.fault:
        fullest = max(reversed(known), key=lambda restarts: restarts.count)
        return {"restarts": fullest.model_copy(update={"last": state.fault})}
    faulted = [
        (restarts.last.time, restarts.count, restarts) for restarts in reversed(known) if restarts.last
    ]
    return {"restarts": max(faulted, key=lambda entry: entry[:2])[2]} if faulted else {}


def with_progress(seen: Observation, status: Status, *, is_transition: bool) -> Status:
    """A transition is written at once and takes progress along; progress alone waits its turn."""
    progress, checkpoint = status.progress, status.checkpoint
    for report in seen.reports:
        # A leader that is running knows best, even when it has had to go back. A note left by one that
        # has gone may be older than the status.
        is_authority = report is seen.leader_report or report is seen.result
        if report.progress and (is_authority or not progress or report.progress.step > progress.step):
            progress = _rounded(report.progress.model_copy(update={"mfu": _mfu(seen, report)}))
        if report.checkpoint and (is_authority or not checkpoint or report.checkpoint.step > checkpoint.step):
            checkpoint = report.checkpoint
    if seen.result and seen.result.export:
        status = status.model_copy(update={"export": ExportReference(path=seen.result.export)})
    if is_transition:
        status = _with_goodput(seen, status)
    if (progress, checkpoint) == (status.progress, status.checkpoint):
        return status
    is_due = status.progress_time is None or seen.now - status.progress_time >= PROGRESS_INTERVAL
    if not (is_due or is_transition or status.phase != "Running"):
        return status
    return _with_goodput(seen, status).model_copy(
        update={"progress": progress, "checkpoint": checkpoint, "progress_time": seen.now}
    )


def _mfu(seen: Observation, report: Report) -> float | None:
    """On the GPU that the trainer really has. Tokens count, and not steps, since examples may be short."""
    launch, progress = seen.admission.in_force, report.progress
    if not (launch and launch.hash == report.identity.hash and progress and progress.tokens_per_second):
        return None
    gpu, training = model_named(progress.gpu or ""), launch.recipe.training
    seconds = training.global_batch_size * training.sequence_length / progress.tokens_per_second
    return mfu(launch.recipe, gpu, seconds) if gpu else None


def _with_goodput(seen: Observation, status: Status) -> Status:
    """It changes by the second, so it only ever goes along with another write."""
    share = goodput(seen, status.tenure)
    return status if share is None else status.model_copy(update={"goodput": share})


def _rounded(progress: Progress) -> Progress:
    """kubectl prints every digit that it is given. metrics.jsonl has them all."""
    return progress.model_copy(
        update={name: round(value, 4) for name, value in progress if isinstance(value, float)}
    )
