"""Decides whether a generation that is over is followed by a restart or by the end of the run."""

import time
from dataclasses import dataclass

from kubetron.report import Cause, Fault
from kubetron_trainer.launcher.config import LauncherConfig
from kubetron_trainer.launcher.leader.fenced_writer import FencedWriter, storage_fault
from kubetron_trainer.launcher.leader.generation import Generation
from kubetron_trainer.launcher.leader.run_tracker import RunTracker
from kubetron_trainer.launcher.protocol import Done
from kubetron_trainer.launcher.root_cause import MAY_BE_SECONDARY
from kubetron_trainer.storage.atomic import TRANSIENT_ERRORS

EVICTION_NOTICE_SECONDS = 2  # for a pod to say that it is leaving, before a crash fails the run
MAX_RESTART_DELAY_SECONDS = 30  # the operator asks for the report every few seconds


@dataclass(frozen=True)
class Restart:
    """The decision to open another generation. There is no fault if the workers stopped when asked."""

    fault: Fault | None


@dataclass(frozen=True)
class Finish:
    """The decision to end the run. There is no failure if it has succeeded."""

    failure: Fault | None


class FailurePolicy:
    """The rules for restarts: which faults get one, within recovery.maxRestarts, and how soon."""

    def __init__(self, config: LauncherConfig, writer: FencedWriter, tracker: RunTracker) -> None:
        self._config, self._writer, self._tracker = config, writer, tracker
        self._over_since: float | None = None

    def restart_or_finish(self, generation: Generation, timeout: Fault | None) -> Restart | Finish | None:
        """Decides what follows a generation that is over, stores its traceback, and claims the next one.

        Returns None if it must be asked again later. Raises SupersededError.
        """
        result = generation.failure() or Done()
        fault = result.fault
        is_fatal = fault and (result.is_final or not self._allows_restart(fault))
        self._over_since = self._over_since or time.monotonic()
        waited = time.monotonic() - self._over_since
        if fault and is_fatal and fault.cause in MAY_BE_SECONDARY and waited < EVICTION_NOTICE_SECONDS:
            return None
        failure = fault if is_fatal else timeout
        if result.traceback:
            self._writer.write_traceback(result.traceback)
        try:
            self._writer.claim_next()  # even if none follows: it fences any worker that lives on
        except OSError as error:
            if error.errno in TRANSIENT_ERRORS and waited < self._config.recovery.deadlines.start:
                self._tracker.warn(f"the run had to wait for its volume: {error.strerror}")
                return None
            failure = failure or storage_fault(self._config, error)
        if fault and fault.cause is Cause.STORAGE_ERROR:
            self._writer.remove_unfinished_checkpoints()  # so that there is room to record the fault
        self._over_since = None
        if generation.has_finished:
            return Finish(None)
        return Finish(failure) if failure else Restart(fault)

    def restart_delay(self, fault: Fault) -> float:
        """Seconds to wait, so the last restart is not spent on a suspect node before its pod can be moved.

        The fault must have been counted.
        """
        recovery = self._config.recovery
        is_last_chance = not self._has_budget or fault.cause is Cause.NO_DEVICE
        is_suspect = not fault.cause.is_exempt_from_budget and fault.node in self._tracker.suspect_nodes
        if is_last_chance and is_suspect:
            return min(recovery.node_loss_seconds, MAX_RESTART_DELAY_SECONDS)
        return 0

    @property
    def _has_budget(self) -> bool:
        return self._tracker.fault_log.charged < self._config.recovery.max_restarts

    def _allows_restart(self, fault: Fault) -> bool:
        # A run that has trained had its GPUs, so one has dropped out and another node can mend that.
        has_trained = self._tracker.fault_log.step is not None
        has_lost_a_device = fault.cause is Cause.NO_DEVICE and self._config.is_pod and has_trained
        is_retried = fault.cause.is_retried or has_lost_a_device
        return fault.cause.is_exempt_from_budget or (is_retried and self._has_budget)
