"""Enforces activeDeadlineSeconds and recovery.gangSeconds where no operator does: locally and in Slurm."""

from kubetron.report import Cause, Fault
from kubetron_trainer.launcher.config import LauncherConfig


class RunTimeouts:
    """The run's two timeouts. Only the first to pass is reported, once, and none is in a pod."""

    def __init__(self, config: LauncherConfig, now: float) -> None:
        self._config = config
        self._started_at = self._all_joined_at = now
        self._is_armed = not config.is_pod

    def check(self, joined: int, now: float) -> Fault | None:
        """The fault with which the run must fail, if a timeout has just passed."""
        if joined == self._config.agent_count:
            self._all_joined_at = now
        fault = (self._active_deadline(now) or self._gang_timeout(joined, now)) if self._is_armed else None
        self._is_armed &= fault is None
        return fault

    def _active_deadline(self, now: float) -> Fault | None:
        seconds = self._config.launch.recipe.active_deadline_seconds
        if not seconds or now - self._started_at < seconds:
            return None
        message = f"activeDeadlineSeconds ({seconds}) have passed; run it again to go on"
        return Fault(cause=Cause.DEADLINE_EXCEEDED, message=message)

    def _gang_timeout(self, joined: int, now: float) -> Fault | None:
        """Without it, a job that lacks a node would hold the others, idle, until its time limit."""
        config = self._config
        if config.is_standalone or now - self._all_joined_at < config.recovery.gang_seconds:
            return None
        message = (
            f"only {joined} of {config.agent_count} nodes have joined in {config.recovery.gang_seconds} s"
            f" (recovery.gangSeconds); check that all reach {config.leader_host} on port {config.leader_port}"
        )
        return Fault(cause=Cause.NODE_LOST, message=message)
