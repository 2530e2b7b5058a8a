"""What the leader knows of the run: its report, its faults, and at last its result."""

import logging
import os
from contextlib import suppress

from kubetron.report import Activity, Cause, Fault, Outcome, Report
from kubetron_trainer.launcher import folder
from kubetron_trainer.launcher.hiccups import despite_hiccups
from kubetron_trainer.launcher.ledger import Ledger
from kubetron_trainer.launcher.protocol import End, News
from kubetron_trainer.launcher.seat import Seat

MAX_WARNINGS = 10

logger = logging.getLogger(__name__)


class Chronicle:
    def __init__(self, seat: Seat) -> None:
        self._seat = seat
        self._ledger = Ledger(identity=seat.identity)
        self._report = Report(identity=seat.identity)

    @property
    def report(self) -> Report:
        return self._report.model_copy(update={"restarts": self._ledger.restarts})

    def load(self) -> None:
        self._ledger = despite_hiccups(Ledger.load, self._seat.folder, self._seat.identity)
        if node := self._ledger.leader_node:
            self.generation_closed(Fault(cause=Cause.POD_LOST, message="pod 0 was lost", node=node))

    def generation_opened(self) -> None:
        self._update(activity=Activity.STARTING)
        self._keep(self._ledger.with_leader(self._seat.node))

    def generation_closed(self, fault: Fault | None) -> None:
        """With another to follow."""
        if fault:
            logger.warning("restarting after %s: %s", fault.cause, fault)
        self._update(activity=Activity.JOINING, recovering=True)
        self._keep((self._ledger.with_restart(fault) if fault else self._ledger).with_leader(None))

    def allows_restart(self, fault: Fault) -> bool:
        return self._ledger.allows_restart(fault, self._seat.launch.recipe.recovery.max_restarts)

    def note(self, news: News) -> None:
        if news.activity:
            self._update(activity=news.activity)
        if news.activity is Activity.TRAINING:
            self._update(recovering=False)
        if news.progress:
            self._update(progress=news.progress)
        if news.checkpoint:
            self._update(checkpoint=news.checkpoint)
            self._keep(self._ledger.with_checkpoint(news.checkpoint.step))
        if news.warning:
            self.warn(news.warning)

    def warn(self, warning: str) -> None:
        if warning not in self._report.warnings and len(self._report.warnings) < MAX_WARNINGS:
            logger.warning("warning: %s", warning)
            self._update(warnings=[*self._report.warnings, warning])

    def end(self, failure: Fault | None, *, may_write: bool) -> End:
        self._update(outcome=Outcome.FAILED if failure else Outcome.SUCCEEDED)
        self._ledger = (self._ledger.with_failure(failure) if failure else self._ledger).with_leader(None)
        is_stored = False
        if may_write:
            try:
                despite_hiccups(folder.write_result, self._seat.folder, self.report)
                is_stored = True
                self._ledger.store(self._seat.folder)
            except OSError as error:
                logger.error("cannot write to %s: %s", self._seat.folder, error)
        return End(report=self.report, is_stored=is_stored)

    def _update(self, **fields: object) -> None:
        self._report = self._report.model_copy(update=fields)

    def _keep(self, ledger: Ledger) -> None:
        if ledger != self._ledger:
            self._ledger = ledger
            with suppress(OSError):  # a full volume is the workers' to report; the count lives on in memory
                ledger.store(self._seat.folder)


def storage_fault(seat: Seat, error: OSError) -> Fault:
    fix = f"the volume needs room, and must be writable by user {os.getuid()}"
    message = f"cannot write to {seat.folder}: {error}; {fix}"
    return Fault(cause=Cause.STORAGE_ERROR, message=message, node=seat.node)
