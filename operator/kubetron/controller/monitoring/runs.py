"""The metrics of runs. They are read from the cache at each scrape, so a deleted run leaves no series."""

from collections.abc import Callable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kubetron.controller.cache import Cache
from kubetron.controller.monitoring.readings import (
    reason_of,
    recipe_figures,
    restarts_by_cause,
    status_figures,
)
from kubetron.controller.records import RecipeResource
from kubetron.recipe.launch import Launch
from kubetron.report import now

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
    "progress_age_seconds": "Time spent training since the last new step.",
    "stall_limit_seconds": "The recipe's recovery.stallSeconds.",
    "checkpoint_step": "The newest checkpoint's step.",
    "checkpoint_age_seconds": "Time since the newest checkpoint.",
    "checkpoint_interval_seconds": "The recipe's checkpoint.everyMinutes, unless that is off.",
    "unsaved_seconds": "Training that a fault would lose now.",
    "end_timestamp_seconds": "When it succeeded or failed.",
}


class RunCollector(Collector):
    """Only the leader registers one, or every sum would count twice."""

    def __init__(self, cache: Cache, launch_of: Callable[[str], Launch | None]) -> None:
        """`launch_of` gives the launch in force for a recipe's UID, from memory."""
        self._cache, self._launch_of = cache, launch_of

    def collect(self) -> Iterator[Metric]:
        families, moment = {name: _family(name) for name in MEANINGS}, now()
        for names, resource in self._recipes().items():
            uid, status = resource.owner.uid, resource.status
            families["phase"].add_metric([*names, status.phase, reason_of(status)], 1)
            for cause, count in restarts_by_cause(status).items():
                families["faults_total"].add_metric([*names, cause], count)
            figures = dict(status_figures(status, moment))
            if launch := self._launch_of(uid):
                figures.update(recipe_figures(launch.recipe, status, self._cache.pods_of(uid)))
            for name, value in figures.items():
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
