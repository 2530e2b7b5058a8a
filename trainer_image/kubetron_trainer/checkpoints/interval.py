"""The time between saves, which follows how long they hold training up."""

import time
from collections import deque
from collections.abc import Callable
from statistics import median_low

from kubetron.recipe.schema.training import SAVE_STALL_SHARE, Checkpoint

_NOTABLE_STALL_SECONDS = 60  # in all, before `everySteps` is worth a warning


class SaveInterval:
    """The clock of `checkpoint.everyMinutes`. It starts when a save ends, and is stretched for slow ones.

    `everySteps` is never stretched: users name those steps to evaluate, compare or branch from.
    """

    def __init__(self, settings: Checkpoint, warn: Callable[[str], None]) -> None:
        self._settings, self._warn = settings, warn
        self._seconds = self._told_seconds = settings.every_minutes * 60
        self._started = self._last_ended = time.monotonic()
        self._stalls: deque[float] = deque(maxlen=3)  # so that one slow save is not taken for the rule
        self._stalled_by_steps, self._has_told_of_steps = 0.0, False

    @property
    def has_passed(self) -> bool:
        return 0 < self._seconds <= time.monotonic() - self._last_ended

    def after_save(self, step: int, stall_seconds: float) -> None:
        """Restarts the clock. The save of `step` has held training up for that long."""
        self._last_ended = time.monotonic()
        self._stalls.append(stall_seconds)
        if self._settings.every_minutes:
            self._stretch(median_low(self._stalls))
        if self._settings.every_steps and step % self._settings.every_steps == 0:
            self._stalled_by_steps += stall_seconds
            self._check_every_steps()

    def _stretch(self, stall: float) -> None:
        self._seconds = self._settings.seconds_after(stall)
        if self._seconds > self._told_seconds:
            self._told_seconds = 2 * self._seconds
            self._warn(
                f"a save holds training up for {stall:.3g} s, so checkpoint.everyMinutes is stretched from "
                f"{self._settings.every_minutes:g} to {self._seconds / 60:.3g}, at which saving takes "
                f"{SAVE_STALL_SHARE:.0%} of the time; to save sooner, use checkpoint.async or a faster volume"
            )

    def _check_every_steps(self) -> None:
        share = self._stalled_by_steps / (self._last_ended - self._started)
        if self._stalled_by_steps > _NOTABLE_STALL_SECONDS and share > SAVE_STALL_SHARE:
            if not self._has_told_of_steps:
                self._warn(
                    f"the saves of checkpoint.everySteps take {share:.0%} of the time; raise it, or set it "
                    "to 0 and leave them to everyMinutes, which follows their cost"
                )
            self._has_told_of_steps = True
