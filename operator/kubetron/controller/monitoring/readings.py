"""The figures of one run, by the names of their metrics. Pure. None means no sample."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import datetime

from kubetron.controller.pod_records import Pod
from kubetron.controller.reasons import Reason
from kubetron.controller.status import Status
from kubetron.recipe.schema.spec import Recipe
from kubetron.report import Cause, Progress

UNKNOWN_CAUSE = "Other"

type Figures = Iterator[tuple[str, float | None]]


def reason_of(status: Status) -> str:
    running = status.condition("Running")
    return running.reason if running else ""


def restarts_by_cause(status: Status) -> Counter[str]:
    """The names come from the user's image, and must not make series without bound."""
    counts = Counter[str]()
    for cause, count in status.restarts.by_cause.items():
        counts[cause if cause in Cause else UNKNOWN_CAUSE] += count
    return counts


def status_figures(status: Status, now: datetime) -> Figures:
    yield "goodput_ratio", status.goodput
    yield "held_seconds_total", status.tenure.held_seconds(now)
    yield "restarts_total", status.restarts.count
    yield "lost_steps_total", status.restarts.lost_steps
    if status.progress:
        yield from _progress(status.progress)
        # The status keeps the last speed of a run that has stopped, and that must not be summed.
        if reason_of(status) == Reason.TRAINING:
            yield from _pace(status.progress)
    if status.checkpoint:
        yield "checkpoint_step", status.checkpoint.step
        yield "checkpoint_age_seconds", _age(status.checkpoint.time, now)
    for condition in status.conditions:
        since = condition.last_transition_time
        if condition.type == "Running" and condition.reason in (Reason.TRAINING, Reason.LEADER_UNREACHABLE):
            # A run that has just resumed is neither stalled nor at risk, however long it was away.
            saved = status.checkpoint.time if status.checkpoint else since
            yield "unsaved_seconds", _age(max(since, saved), now)
            yield "progress_age_seconds", _age(max(since, status.progress_time or since), now)
        elif status.has_ended and condition.type == status.phase:
            yield "end_timestamp_seconds", since.timestamp()


def recipe_figures(recipe: Recipe, status: Status, pods: Iterable[Pod]) -> Figures:
    holding = sum(1 for pod in pods if pod.node and not pod.has_ended)
    yield "devices", holding * recipe.resources.devices_per_node
    if not status.has_ended:
        yield "stall_limit_seconds", recipe.recovery.stall_seconds
        yield "checkpoint_interval_seconds", 60 * recipe.checkpoint.every_minutes or None


def _progress(progress: Progress) -> Figures:
    yield "step", progress.step
    yield "target_steps", progress.steps
    yield "validation_loss", progress.validation_loss
    if progress.step:  # JSON has no NaN, so a step that is reported without a loss had no finite one
        yield "loss", math.nan if progress.loss is None else progress.loss


def _pace(progress: Progress) -> Figures:
    yield "tokens_per_second", progress.tokens_per_second
    yield "step_duration_seconds", progress.step_seconds
    yield "mfu_ratio", progress.mfu
    if progress.peak_memory_gib:
        yield "peak_memory_bytes", round(progress.peak_memory_gib * 2**30)
    if progress.eta:
        yield "eta_timestamp_seconds", progress.eta.timestamp()


def _age(moment: datetime, now: datetime) -> float:
    return max(0, (now - moment).total_seconds())  # a node's clock may be ahead
