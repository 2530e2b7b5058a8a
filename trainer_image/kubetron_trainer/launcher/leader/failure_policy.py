"""Whether a generation that is over is followed by a restart or by the end of the run.

What follows a generation that is over: another, or the end of the run.

Whether a fault is followed by a restart, and how soon.

The two deadlines that are the operator's in a cluster, and the leader's anywhere else.
"""

import time
from dataclasses import dataclass

from kubetron.report import Cause, Fault
from kubetron_trainer.launcher.config import LauncherConfig
from kubetron_trainer.launcher.leader.fault_log import FaultLog
from kubetron_trainer.launcher.leader.generation import Generation
from kubetron_trainer.launcher.leader.state import FencedWriter, RunTracker, storage_fault
from kubetron_trainer.launcher.protocol import Done
from kubetron_trainer.launcher.root_cause import MAY_BE_ECHOES
from kubetron_trainer.storage.atomic import TRANSIENT_ERRORS

LAST_WORDS_SECONDS = 2  # for word of an eviction, before a crash fails the run

MOVING_SECONDS = 30  # at most; the operator asks for the report every few


@dataclass(frozen=True)
class Restart:
    fault: Fault | None


@dataclass(frozen=True)
class Finish:
    failure: Fault | None


class FailurePolicy:
    def __init__(self, seat: LauncherConfig, archive: FencedWriter, chronicle: RunTracker) -> None:
        self._seat, self._archive, self._chronicle = seat, archive, chronicle
        self._over_since: float | None = None

    def settle(self, generation: Generation, expiry: Fault | None) -> Restart | Finish | None:
        """None means that it must be asked again. Raises SupersededError."""
        cause = generation.cause() or Done()
        fault, ledger = cause.fault, self._chronicle.ledger
        is_fatal = fault and (cause.is_final or not allows_restart(self._seat, ledger, fault))
        self._over_since = self._over_since or time.monotonic()
        waited = time.monotonic() - self._over_since
        if fault and is_fatal and fault.cause in MAY_BE_ECHOES and waited < LAST_WORDS_SECONDS:
            return None
        failure = fault if is_fatal else expiry
        if cause.traceback:
            self._archive.keep_traceback(cause.traceback)
        try:
            self._archive.claim_next()  # even if none follows: it fences any worker that lives on
        except OSError as error:
            if error.errno in TRANSIENT_ERRORS and waited < self._seat.recovery.deadlines.start:
                self._chronicle.warn(f"the run had to wait for its volume: {error.strerror}")
                return None
            failure = failure or storage_fault(self._seat, error)
        if fault and fault.cause is Cause.STORAGE_ERROR:
            self._archive.make_room()  # so that the fault can be written down
        self._over_since = None
        if generation.has_finished:
            return Finish(None)
        return Finish(failure) if failure else Restart(fault)


def allows_restart(seat: LauncherConfig, ledger: FaultLog, fault: Fault) -> bool:
    # A run that has trained had its GPUs, so one has dropped out and another node can mend that.
    has_lost_a_device = fault.cause is Cause.NO_DEVICE and seat.is_pod and ledger.step is not None
    is_mendable = fault.cause.is_retried or has_lost_a_device
    return fault.cause.is_free or (is_mendable and ledger.charged < seat.recovery.max_restarts)


def seconds_to_move(seat: LauncherConfig, ledger: FaultLog, fault: Fault) -> float:
    """The last restart is not spent on a suspect node before the operator could move its pod."""
    is_last_chance = ledger.charged >= seat.recovery.max_restarts or fault.cause is Cause.NO_DEVICE
    is_suspect = seat.is_pod and not fault.cause.is_free and fault.node in ledger.suspects(seat.recovery)
    return min(seat.recovery.node_loss_seconds, MOVING_SECONDS) if is_last_chance and is_suspect else 0


class RunTimeouts:
    def __init__(self, seat: LauncherConfig, now: float) -> None:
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
