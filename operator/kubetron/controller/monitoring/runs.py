"""The metrics of runs. They are read from the cache at each scrape, so a deleted run leaves no series."""

from collections.abc import Callable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kubetron.controller.cache import Cache
from kubetron.controller.monitoring.readings import Reading
from kubetron.recipe.launch import Launch
from kubetron.report import now

PREFIX = "kubetron_run_"
# A scrape adds the operator's own `namespace`, `pod` and `job`.
LABELS = ["recipe_namespace", "recipe"]

type Read = Callable[[Reading], float | None]

FIGURES: dict[str, tuple[str, Read]] = {
    "step": ("The last step done.", lambda run: (it := run.status.progress) and it.step),
    "target_steps": ("Steps in all.", lambda run: (it := run.status.progress) and it.steps),
    "loss": ("The training loss; NaN if it is not finite.", lambda run: run.loss),
    "validation_loss": (
        "The latest validation loss.",
        lambda run: (it := run.status.progress) and it.validation_loss,
    ),
    "tokens_per_second": ("Over all devices.", lambda run: (it := run.pace) and it.tokens_per_second),
    "mfu_ratio": ("Model FLOPs over the devices' peak.", lambda run: (it := run.pace) and it.mfu),
    "step_duration_seconds": ("A recent step's time.", lambda run: (it := run.pace) and it.step_seconds),
    "peak_memory_bytes": (
        "The most that a device has allocated.",
        lambda run: (it := run.pace) and it.peak_memory_gib and round(it.peak_memory_gib * 2**30),
    ),
    "eta_timestamp_seconds": (
        "When training should end.",
        lambda run: it.eta.timestamp() if (it := run.pace) and it.eta else None,
    ),
    "goodput_ratio": (
        "The share of the held time that went into kept steps.",
        lambda run: run.status.goodput,
    ),
    "devices": ("Devices that its pods hold.", lambda run: run.devices),
    "held_seconds_total": (
        "Time with any pod on a node.",
        lambda run: run.status.tenure.held_seconds(run.now),
    ),
    "restarts_total": ("Restarts after a fault.", lambda run: run.status.restarts.count),
    "lost_steps_total": ("Steps that had to be made again.", lambda run: run.status.restarts.lost_steps),
    "progress_age_seconds": ("Time spent training since the last new step.", lambda run: run.progress_age),
    "stall_limit_seconds": (
        "The recipe's recovery.stallSeconds.",
        lambda run: (it := run.live_recipe) and it.recovery.stall_seconds,
    ),
    "checkpoint_step": (
        "The newest checkpoint's step.",
        lambda run: (it := run.status.checkpoint) and it.step,
    ),
    "checkpoint_age_seconds": ("Time since the newest checkpoint.", lambda run: run.checkpoint_age),
    "checkpoint_interval_seconds": (
        "The recipe's checkpoint.everyMinutes, unless that is off.",
        lambda run: (it := run.live_recipe) and (60 * it.checkpoint.every_minutes or None),
    ),
    "unsaved_seconds": ("Training that a fault would lose now.", lambda run: run.unsaved_seconds),
    "end_timestamp_seconds": ("When it succeeded or failed.", lambda run: run.end_time),
}


class RunCollector(Collector):
    """Only the leader registers one, or every sum would count twice."""

    def __init__(self, cache: Cache, launch_of: Callable[[str], Launch | None]) -> None:
        """`launch_of` gives the launch in force for a recipe's UID, from memory."""
        self._cache, self._launch_of = cache, launch_of

    def collect(self) -> Iterator[Metric]:
        runs = self._read().items()
        phases = GaugeMetricFamily(f"{PREFIX}phase", "Always 1.", labels=[*LABELS, "phase", "reason"])
        faults = CounterMetricFamily(f"{PREFIX}faults_total", "Restarts by cause.", labels=[*LABELS, "cause"])
        for names, run in runs:
            phases.add_metric([*names, run.status.phase, run.reason], 1)
            for cause, count in run.restarts_by_cause.items():
                faults.add_metric([*names, cause], count)
        yield from (phases, faults)
        for name, (meaning, read) in FIGURES.items():
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(PREFIX + name, meaning, labels=LABELS)
            for names, run in runs:
                if (value := read(run)) is not None:
                    family.add_metric(names, value)
            yield family

    def _read(self) -> dict[tuple[str, str], Reading]:
        """Of two recipes with one name, the newer: the cache can miss a deletion for a while."""
        moment, readings = now(), {}
        # Copied, because a scrape has a thread of its own.
        for resource in sorted(self._cache.recipes.copy().values(), key=lambda it: it.created):
            owner = resource.owner
            launch, pods = self._launch_of(owner.uid), self._cache.pods_of(owner.uid)
            recipe = launch.recipe if launch else None
            readings[owner.namespace, owner.name] = Reading(resource.status, recipe, pods, moment)
        return readings
