"""The first half of stall detection: whether each rank is within the deadline of what it is doing.

Only a rank's heartbeats count, never its output. One late rank is no stall, since it may be waiting for one
that is rightly slow. So an agent only reports its `Liveness`, and leader/stall_detector.py decides.
"""

from typing import NamedTuple

from kubetron.recipe.schema.runtime import Recovery
from kubetron.report import Activity
from kubetron_trainer.contract import Heartbeat
from kubetron_trainer.launcher.protocol import EXIT_GRACE_SECONDS

# Each activity's field of recovery.deadlines, and what a message calls it.
_ACTIVITY_DEADLINES = {
    Activity.STARTING: ("start", "starting"),
    Activity.DOWNLOADING: ("download", "the download"),
    Activity.WAITING_TO_DOWNLOAD: ("download", "the wait for a download"),
    Activity.PREPARING_DATA: ("data", "preparing the data"),
    Activity.LOADING: ("load", "loading"),
    Activity.EVALUATING: ("evaluation", "an evaluation"),
    Activity.SAVING: ("save", "a save"),
    Activity.EXPORTING: ("export", "the export"),
}


class _Deadline(NamedTuple):
    seconds: int
    subject: str
    field: str


class RankWatchdog:
    """The deadline of one rank, which each of its heartbeats starts again."""

    def __init__(self, recovery: Recovery, now: float) -> None:
        self.heartbeat = Heartbeat(activity=Activity.STARTING)
        self.has_stepped = False
        self._recovery = recovery
        self._heartbeat_at = self._last_unfrozen_at = now
        self._ended_at: float | None = None

    def record_heartbeat(self, heartbeat: Heartbeat, now: float) -> None:
        self.has_stepped |= self.heartbeat.step is not None and heartbeat.step != self.heartbeat.step
        self.heartbeat, self._heartbeat_at = heartbeat, now

    def record_end(self, now: float) -> None:
        self._ended_at = now

    def is_overdue(self, now: float) -> bool:
        """Whether this rank gives the others no more reason to wait."""
        if self._ended_at is not None:
            return now - self._ended_at > EXIT_GRACE_SECONDS
        return now - self._heartbeat_at > self._deadline().seconds

    def has_been_frozen_too_long(self, now: float, *, is_frozen: bool) -> bool:
        """Whether it has been stopped for stallSeconds. It is not slow, so no longer deadline covers it."""
        if not is_frozen:
            self._last_unfrozen_at = now
        return now - self._last_unfrozen_at > self._recovery.stall_seconds

    def lateness(self, now: float) -> str:
        """Says what the rank has not done, for how long, and which field sets the deadline."""
        _, subject, field = self._deadline()
        return f"{subject} has not ended in {now - self._heartbeat_at:.0f} s (recovery.{field})"

    def _deadline(self) -> _Deadline:
        recovery = self._recovery
        if self.heartbeat.activity in _ACTIVITY_DEADLINES:
            name, subject = _ACTIVITY_DEADLINES[self.heartbeat.activity]
            return _Deadline(getattr(recovery.deadlines, name), subject, f"deadlines.{name}")
        subject = f"step {(self.heartbeat.step or 0) + 1}"
        if not self.has_stepped and recovery.deadlines.start > recovery.stall_seconds:
            return _Deadline(recovery.deadlines.start, subject, "deadlines.start")  # it compiles and connects
        return _Deadline(recovery.stall_seconds, subject, "stallSeconds")
