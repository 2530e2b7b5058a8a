"""Whether one rank is within the deadline of what it is doing. Only its pulse counts, never its output."""

from kubetron.recipe.schema.runtime import Recovery
from kubetron.report import Activity
from kubetron_trainer.assignment import Pulse

PARTING_SECONDS = 5  # once one rank has ended, for those that have long waited for it to end too
DEADLINES = {
    Activity.STARTING: ("start", "starting"),
    Activity.DOWNLOADING: ("download", "the download"),
    Activity.PREPARING_DATA: ("data", "preparing the data"),
    Activity.LOADING: ("load", "loading"),
    Activity.EVALUATING: ("evaluation", "an evaluation"),
    Activity.SAVING: ("save", "a save"),
    Activity.EXPORTING: ("export", "the export"),
}


class Watch:
    def __init__(self, recovery: Recovery, now: float) -> None:
        self.pulse = Pulse(activity=Activity.STARTING)
        self.has_stepped = False
        self._recovery = recovery
        self._since = self._last_awake = now
        self._ended_at: float | None = None

    def hear(self, pulse: Pulse, now: float) -> None:
        self.has_stepped |= self.pulse.step is not None and pulse.step != self.pulse.step
        self.pulse, self._since = pulse, now

    def end(self, now: float) -> None:
        self._ended_at = now

    def is_overdue(self, now: float) -> bool:
        """Whether this rank gives the others no more reason to wait."""
        if self._ended_at is not None:
            return now - self._ended_at > PARTING_SECONDS
        return now - self._since > self._deadline()[0]

    def has_been_frozen_too_long(self, now: float, *, is_frozen: bool) -> bool:
        """A stopped process is not slow, so no activity's longer deadline covers it."""
        if not is_frozen:
            self._last_awake = now
        return now - self._last_awake > self._recovery.stall_seconds

    def lateness(self, now: float) -> str:
        _, subject, field = self._deadline()
        return f"{subject} has not ended in {now - self._since:.0f} s (recovery.{field})"

    def _deadline(self) -> tuple[int, str, str]:
        recovery = self._recovery
        if self.pulse.activity in DEADLINES:
            name, subject = DEADLINES[self.pulse.activity]
            return getattr(recovery.deadlines, name), subject, f"deadlines.{name}"
        subject = f"step {(self.pulse.step or 0) + 1}"
        if not self.has_stepped and recovery.deadlines.start > recovery.stall_seconds:
            return recovery.deadlines.start, subject, "deadlines.start"  # it compiles and connects
        return recovery.stall_seconds, subject, "stallSeconds"
