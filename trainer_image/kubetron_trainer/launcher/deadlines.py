"""The two deadlines that are the operator's in a cluster, and the leader's anywhere else."""

from kubetron.report import Cause, Fault
from kubetron_trainer.launcher.seat import Seat


class Deadlines:
    def __init__(self, seat: Seat, now: float) -> None:
        self._seat = seat
        self._began = self._last_whole = now
        self._is_watching = not seat.is_pod

    def newly_missed(self, joined: int, now: float) -> Fault | None:
        if joined == self._seat.members:
            self._last_whole = now
        fault = (self._expiry(now) or self._shortfall(joined, now)) if self._is_watching else None
        self._is_watching &= fault is None
        return fault

    def _expiry(self, now: float) -> Fault | None:
        seconds = self._seat.launch.recipe.active_deadline_seconds
        if not seconds or now - self._began < seconds:
            return None
        message = f"activeDeadlineSeconds ({seconds}) have passed; run it again to go on"
        return Fault(cause=Cause.DEADLINE_EXCEEDED, message=message)

    def _shortfall(self, joined: int, now: float) -> Fault | None:
        """Or a job would hold its nodes, idle, until its time limit."""
        seat = self._seat
        if seat.is_alone or now - self._last_whole < seat.recovery.gang_seconds:
            return None
        message = (
            f"only {joined} of {seat.members} nodes have joined in {seat.recovery.gang_seconds} s"
            f" (recovery.gangSeconds); check that all reach {seat.leader_host} on port {seat.leader_port}"
        )
        return Fault(cause=Cause.NODE_LOST, message=message)
