"""What follows a generation that is over: another, or the end of the run."""

import time
from dataclasses import dataclass

from kubetron.report import Cause, Fault
from kubetron_trainer.launcher import budget
from kubetron_trainer.launcher.archive import Archive, storage_fault
from kubetron_trainer.launcher.chronicle import Chronicle
from kubetron_trainer.launcher.generation import Generation
from kubetron_trainer.launcher.hiccups import PASSING_ERRORS
from kubetron_trainer.launcher.protocol import Done
from kubetron_trainer.launcher.seat import Seat
from kubetron_trainer.launcher.verdict import MAY_BE_ECHOES

LAST_WORDS_SECONDS = 2  # for word of an eviction, before a crash fails the run


@dataclass(frozen=True)
class Restart:
    fault: Fault | None


@dataclass(frozen=True)
class Finish:
    failure: Fault | None


class Aftermath:
    def __init__(self, seat: Seat, archive: Archive, chronicle: Chronicle) -> None:
        self._seat, self._archive, self._chronicle = seat, archive, chronicle
        self._over_since: float | None = None

    def settle(self, generation: Generation, expiry: Fault | None) -> Restart | Finish | None:
        """None means that it must be asked again. Raises SupersededError."""
        cause = generation.cause() or Done()
        fault, ledger = cause.fault, self._chronicle.ledger
        is_fatal = fault and (cause.is_final or not budget.allows_restart(self._seat, ledger, fault))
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
            if error.errno in PASSING_ERRORS and waited < self._seat.recovery.deadlines.start:
                self._chronicle.warn(f"the run had to wait for its volume: {error.strerror}")
                return None
            failure = failure or storage_fault(self._seat, error)
        if fault and fault.cause is Cause.STORAGE_ERROR:
            self._archive.make_room()  # so that the fault can be written down
        self._over_since = None
        if generation.has_finished:
            return Finish(None)
        return Finish(failure) if failure else Restart(fault)
