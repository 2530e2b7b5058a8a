"""The figures of one run, as Prometheus should see them. Pure. None means no sample."""

import math
from dataclasses import dataclass
from datetime import datetime

from kubetron.controller.pod_records import Pod
from kubetron.controller.reasons import Reason
from kubetron.controller.status import Status
from kubetron.recipe.spec import Recipe
from kubetron.report import Cause, Progress

UNKNOWN_CAUSE = "Other"


@dataclass(frozen=True)
class Reading:
    status: Status
    recipe: Recipe | None
    """The resolved one that is in force."""
    pods: tuple[Pod, ...]
    now: datetime

    @property
    def reason(self) -> str:
        running = self.status.condition("Running")
        return running.reason if running else ""

    @property
    def pace(self) -> Progress | None:
        """The status keeps the last speed of a run that has stopped, and that must not be summed."""
        return self.status.progress if self.reason == Reason.TRAINING else None

    @property
    def live_recipe(self) -> Recipe | None:
        return None if self.status.has_ended else self.recipe

    @property
    def loss(self) -> float | None:
        """JSON has no NaN, so a step that is reported without a loss had no finite one."""
        progress = self.status.progress
        if progress is None or progress.step == 0:
            return None
        return math.nan if progress.loss is None else progress.loss

    @property
    def devices(self) -> int | None:
        holding = sum(1 for pod in self.pods if pod.node and not pod.has_ended)
        return holding * self.recipe.resources.devices_per_node if self.recipe else None

    @property
    def restarts_by_cause(self) -> dict[str, int]:
        """The names come from the user's image, and must not make series without bound."""
        counts: dict[str, int] = {}
        for cause, count in self.status.restarts.by_cause.items():
            name = cause if cause in Cause else UNKNOWN_CAUSE
            counts[name] = counts.get(name, 0) + count
        return counts

    @property
    def checkpoint_age(self) -> float | None:
        return self._seconds_since(self.status.checkpoint.time) if self.status.checkpoint else None

    @property
    def unsaved_seconds(self) -> float | None:
        return self._trained_since(self.status.checkpoint.time if self.status.checkpoint else None)

    @property
    def progress_age(self) -> float | None:
        return self._trained_since(self.status.progress_time)

    @property
    def end_time(self) -> float | None:
        ending = self.status.condition("Succeeded" if self.status.phase == "Succeeded" else "Failed")
        return ending.last_transition_time.timestamp() if ending and self.status.has_ended else None

    def _trained_since(self, moment: datetime | None) -> float | None:
        """A run that has just resumed is neither stalled nor at risk, however long it was away."""
        running = self.status.condition("Running")
        if running is None or running.reason not in (Reason.TRAINING, Reason.LEADER_UNREACHABLE):
            return None
        since = running.last_transition_time
        return self._seconds_since(max(since, moment or since))

    def _seconds_since(self, moment: datetime) -> float:
        return max(0, (self.now - moment).total_seconds())  # a node's clock may be ahead
