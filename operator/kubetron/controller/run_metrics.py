"""The Prometheus metrics of runs. They are read from the cache at each scrape, so a deleted run has none."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kubetron.controller.kube.cache import Cache
from kubetron.objects.pod import Pod
from kubetron.objects.recipe import RecipeResource
from kubetron.objects.status import Reason, Status
from kubetron.recipe.launch import Launch
from kubetron.recipe.schema.spec import Recipe
from kubetron.report import Cause, Progress, now

LABELS = ["recipe_namespace", "recipe"]  # a scrape adds the operator's own `namespace`, `pod` and `job`
FURTHER_LABELS = {"phase": ["phase", "reason"], "faults_total": ["cause"]}
MEANINGS = {
    "phase": "Always 1.",
    "step": "The last step done.",
    "target_steps": "Steps in all.",
    "loss": "The training loss; NaN if it is not finite.",
    "validation_loss": "The latest validation loss.",
    "tokens_per_second": "Recent throughput, over all devices.",
    "step_duration_seconds": "The mean time of recent steps.",
    "mfu_ratio": "Model FLOPs as a share of the GPUs' peak.",
    "peak_memory_bytes": "The most that any device has allocated.",
    "eta_timestamp_seconds": "When training should end.",
    "devices": "Devices that its pods hold.",
    "held_seconds_total": "Time with any pod on a node.",
    "goodput_ratio": "The share of that time that went into kept steps.",
    "restarts_total": "Restarts after a fault.",
    "faults_total": "Restarts by cause.",
    "lost_steps_total": "Steps that had to be made again.",
    "progress_age_seconds": "Time spent training since the last report of progress.",
    "stall_limit_seconds": "The recipe's recovery.stallSeconds.",
    "checkpoint_step": "The newest checkpoint's step.",
    "checkpoint_age_seconds": "Time since the newest checkpoint.",
    "checkpoint_interval_seconds": "The recipe's checkpoint.everyMinutes, unless that is off.",
    "unsaved_seconds": "Training that a fault would lose now.",
    "copy_step": "The newest step in checkpoint.copyTo.",
    "copy_lag_seconds": "The time for which that copy has lacked the newest checkpoint or the export.",
    "copy_failing": "1 while the last try to copy has failed.",
    "end_timestamp_seconds": "When it succeeded or failed.",
}

UNKNOWN_CAUSE = "Other"

type _Samples = Iterator[tuple[str, float | None]]
"""Values by the names of their metrics. None means no sample."""


class RunCollector(Collector):
    """The collector of all runs' metrics. Only the leader registers one, or every sum would count twice."""

    def __init__(self, cache: Cache, launch_of: Callable[[str], Launch | None]) -> None:
        """`launch_of` gives the launch in force for a recipe's UID, from memory."""
        self._cache, self._launch_of = cache, launch_of

    def collect(self) -> Iterator[Metric]:
        families, moment = {name: _family(name) for name in MEANINGS}, now()
        for names, resource in self._recipes().items():
            uid, status = resource.owner.uid, resource.status
            families["phase"].add_metric([*names, status.phase, _reason_of(status)], 1)
            for cause, count in _restarts_by_cause(status).items():
                families["faults_total"].add_metric([*names, cause], count)
            samples = dict(_status_samples(status, moment))
            if launch := self._launch_of(uid):
                samples.update(_recipe_samples(launch.recipe, status, self._cache.pods_of(uid)))
            for name, value in samples.items():
                if value is not None:
                    families[name].add_metric(names, value)
        yield from families.values()

    def _recipes(self) -> dict[tuple[str, str], RecipeResource]:
        """Of two with one name, the newer: the cache can miss a deletion for a while."""
        known = self._cache.recipes.copy()  # a scrape has a thread of its own
        by_age = sorted(known.values(), key=lambda resource: resource.created)
        return {(resource.owner.namespace, resource.owner.name): resource for resource in by_age}


def _family(name: str) -> CounterMetricFamily | GaugeMetricFamily:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    return kind(f"kubetron_run_{name}", MEANINGS[name], labels=LABELS + FURTHER_LABELS.get(name, []))


def _reason_of(status: Status) -> str:
    running = status.condition("Running")
    return running.reason if running else ""


def _restarts_by_cause(status: Status) -> Counter[str]:
    """The names come from the user's image, and must not make series without bound."""
    counts = Counter[str]()
    for cause, count in status.restarts.by_cause.items():
        counts[cause if cause in Cause else UNKNOWN_CAUSE] += count
    return counts


def _status_samples(status: Status, now: datetime) -> _Samples:
    yield "goodput_ratio", status.goodput
    yield "held_seconds_total", status.tenure.held_seconds(now)
    yield "restarts_total", status.restarts.count
    yield "lost_steps_total", status.restarts.lost_steps
    if status.progress:
        yield from _progress_samples(status.progress)
        # The status keeps the last speed of a run that has stopped, and that must not be summed.
        if _reason_of(status) == Reason.TRAINING:
            yield from _speed_samples(status.progress)
    if status.checkpoint:
        yield "checkpoint_step", status.checkpoint.step
        yield "checkpoint_age_seconds", _age(status.checkpoint.time, now)
    if copy := status.copy_status:
        yield "copy_step", copy.step
        if _reason_of(status) in (Reason.TRAINING, Reason.EXPORTING):  # or else nothing is trying
            yield "copy_lag_seconds", _age(copy.pending_since or now, now)
            yield "copy_failing", int(copy.error is not None)
    for condition in status.conditions:
        since = condition.last_transition_time
        if condition.type == "Running" and condition.reason in (Reason.TRAINING, Reason.LEADER_UNREACHABLE):
            # A run that has just resumed is neither stalled nor at risk, however long it was away.
            saved = status.checkpoint.time if status.checkpoint else since
            yield "unsaved_seconds", _age(max(since, saved), now)
            yield "progress_age_seconds", _age(max(since, status.progress_time or since), now)
        elif status.has_ended and condition.type == status.phase:
            yield "end_timestamp_seconds", since.timestamp()


def _recipe_samples(recipe: Recipe, status: Status, pods: Iterable[Pod]) -> _Samples:
    holding = sum(1 for pod in pods if pod.node and not pod.has_ended)
    yield "devices", holding * recipe.resources.devices_per_node
    if not status.has_ended:
        yield "stall_limit_seconds", recipe.recovery.stall_seconds
        yield "checkpoint_interval_seconds", 60 * recipe.checkpoint.every_minutes or None


def _progress_samples(progress: Progress) -> _Samples:
    yield "step", progress.step
    yield "target_steps", progress.steps
    yield "validation_loss", progress.validation_loss
    if progress.step:  # JSON has no NaN, so a step that is reported without a loss had no finite one
        yield "loss", math.nan if progress.loss is None else progress.loss


def _speed_samples(progress: Progress) -> _Samples:
    yield "tokens_per_second", progress.tokens_per_second
    yield "step_duration_seconds", progress.step_seconds
    yield "mfu_ratio", progress.mfu
    if progress.peak_memory_gib:
        yield "peak_memory_bytes", round(progress.peak_memory_gib * 2**30)
    if progress.eta:
        yield "eta_timestamp_seconds", progress.eta.timestamp()


def _age(moment: datetime, now: datetime) -> float:
    return max(0, (now - moment).total_seconds())  # a node's clock may be ahead
