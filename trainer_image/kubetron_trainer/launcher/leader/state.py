"""What the leader knows of the run, and its fenced writes to the run's folder.

What the leader knows of the run: its report, its faults, and at last its result.

The leader's writes to the run's folder. None is made once another leader has taken over.
"""

import errno
import logging
import os
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial

from kubetron.report import Activity, Cause, Fault, Outcome, Report, extended
from kubetron_trainer.launcher.config import LauncherConfig
from kubetron_trainer.launcher.leader.fault_log import FaultLog
from kubetron_trainer.launcher.protocol import End, Join, WorkerUpdate
from kubetron_trainer.launcher.root_cause import MAY_BE_ECHOES, as_interruption
from kubetron_trainer.storage import fence
from kubetron_trainer.storage.atomic import retry_transient, write_atomically
from kubetron_trainer.storage.run_dir import RunDir

MAX_WARNINGS = 10
STEP_KEEPING_SECONDS = 10  # if every pod is lost at once, only the ledger knows how far they had come
EXCUSE_SECONDS = 5  # a worker can die of an eviction before its launcher hears of it

logger = logging.getLogger(__name__)


class FencedWriter:
    def __init__(self, run_dir: RunDir) -> None:
        self.generation = 0
        """The one that is open or opens next. 0 while the folder is not this leader's."""
        self._run_dir = run_dir

    def claim_first(self) -> None:
        self.generation = retry_transient(self._run_dir.fence.claim_first)

    def claim_next(self) -> None:
        claim = partial(self._run_dir.fence.claim_after, self.generation)
        try:
            self.generation = claim()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            # Ahead of the fence only here, where no worker has the room to commit it either.
            self.keep(
                lambda run_dir: run_dir.checkpoints.remove_unfinished(self.generation, even_its_own=True)
            )
            self.generation = claim()

    def ensure_newest(self) -> None:
        with suppress(OSError):
            self._run_dir.fence.ensure_newest(self.generation)

    def keep(self, write: Callable[[RunDir], None]) -> None:
        """A full volume is the workers' to report, and what was to be written lives on in memory."""
        if self.generation:
            with suppress(OSError, fence.SupersededError):
                self._run_dir.fence.ensure_newest(self.generation)
                write(self._run_dir)

    def keep_traceback(self, text: str) -> None:
        self.keep(lambda run_dir: write_atomically(run_dir.traceback(self.generation), text))

    def make_room(self) -> None:
        self.keep(lambda run_dir: run_dir.checkpoints.remove_unfinished(self.generation))

    def keep_result(self, result: Report) -> bool:
        """Raises SupersededError: a stale leader's result would end its successor's run."""

        def write() -> None:
            self._run_dir.fence.ensure_newest(self.generation)
            self._run_dir.write_result(result)

        if not self.generation:
            return False
        try:
            retry_transient(write)
        except OSError as error:
            logger.error("cannot write to %s: %s", self._run_dir, error)
            return False
        return True


class RunTracker:
    def __init__(self, seat: LauncherConfig, archive: FencedWriter) -> None:
        self.ledger = FaultLog(identity=seat.identity)
        self._seat, self._archive = seat, archive
        self._report = Report(identity=seat.identity)
        self._live_seconds: float | None = None  # once this generation has told where it goes on from
        self._old_leaders_node: str | None = None  # to blame, if its followers say that it fell silent
        self._stored_at = self._excusable_until = 0.0

    @property
    def activity(self) -> Activity:
        return self._report.activity

    @property
    def report(self) -> Report:
        """Any thread may ask."""
        ledger = self.ledger
        trained = max(self._live_seconds or 0, ledger.saved_seconds)
        kept = 0 if ledger.step is None else round(max(0, trained - ledger.inherited_seconds), 3)
        return self._report.model_copy(
            update={"restarts": ledger.restarts, "kept_seconds": kept, "suspect_nodes": self.suspects}
        )

    @property
    def suspects(self) -> list[str]:
        return self.ledger.suspects(self._seat.recovery) if self._seat.is_pod else []

    def load(self) -> None:
        self.ledger = ledger = retry_transient(FaultLog.load, self._seat.run_dir, self._seat.identity)
        if ledger.leader_node:
            self._old_leaders_node = node = ledger.leader_node
            self.generation_closed(Fault(cause=Cause.POD_LOST, message="pod 0 was lost", node=node))
        elif ledger.witness_node:
            self._update(recovering=True)
            self._old_leaders_node = ledger.witness_node

    def generation_opened(self, joins: Collection[Join]) -> None:
        ledger = self.ledger.but(leader_node=self._seat.node, witness_node=None)
        if steps := [join.step for join in joins if join.step is not None and ledger.step is not None]:
            ledger = ledger.reaching(max(steps))
        if self._old_leaders_node and any(join.leader_fell_silent for join in joins):
            ledger = ledger.with_last_restart_for(silence(0, self._old_leaders_node))
        self._old_leaders_node = None
        self._update(activity=Activity.STARTING)
        self._keep(ledger)

    def generation_closed(self, fault: Fault | None) -> None:
        """With another to follow."""
        ledger, self._live_seconds = self.ledger.but(leader_node=None), None
        self._excusable_until = time.monotonic() + EXCUSE_SECONDS if fault else 0
        if fault:
            logger.warning("restarting after %s: %s", fault.cause, fault)
            witness = self._seat.node if fault.cause is Cause.NODE_LOST else None
            ledger = ledger.with_restart(fault).but(witness_node=witness)
        self._update(activity=Activity.JOINING, recovering=True)
        self._keep(ledger)

    def pod_is_leaving(self, join: Join) -> None:
        ledger, last = self.ledger, self.ledger.restarts.last
        is_fresh = time.monotonic() < self._excusable_until
        if last and last.cause in MAY_BE_ECHOES and is_fresh and join.node not in self.suspects:
            ledger = ledger.with_last_restart_for(as_interruption(last))
        self._keep(ledger.but(witness_node=None) if join.index == 0 else ledger)

    def note(self, news: WorkerUpdate) -> None:
        if news.pulse and news.pulse.step is not None:
            self._stand_at(news.pulse.step, news.pulse.trained_seconds)
        if news.activity:
            self._update(activity=news.activity)
        if news.activity is Activity.TRAINING:
            self._update(recovering=False)
        if progress := news.progress:
            curve = extended(self.ledger.loss_curve, progress.step, progress.loss)
            self._keep(self.ledger.but(loss_curve=curve), is_urgent=False)
            self._update(progress=progress.model_copy(update={"loss_curve": curve}))
        if saved := news.checkpoint:
            self._update(checkpoint=saved)
            self._keep(self.ledger.with_checkpoint(saved.step, saved.trained_seconds))
        if news.export:
            self._update(export=news.export)
        if news.warning:
            self.warn(news.warning)

    def warn(self, warning: str) -> None:
        if warning not in self._report.warnings:
            logger.warning("warning: %s", warning)
            self._update(warnings=[*self._report.warnings, warning][-MAX_WARNINGS:])

    def end(self, failure: Fault | None) -> End:
        ledger, self._live_seconds = self.ledger.but(leader_node=None, witness_node=None), None
        if failure and ledger.step is not None:
            ledger = ledger.going_back_to(ledger.checkpoint_step, ledger.saved_seconds)
        self.ledger = ledger.with_failure(failure) if failure else ledger
        self._update(outcome=Outcome.FAILED if failure else Outcome.SUCCEEDED)
        is_stored = self._archive.keep_result(self.report)
        self._archive.keep(self.ledger.store)
        return End(report=self.report, is_stored=is_stored)

    def _stand_at(self, step: int, seconds: float) -> None:
        if self._live_seconds is None:
            self._keep(self.ledger.going_back_to(step, seconds))
        elif step != self.ledger.step:
            self._excusable_until = 0
            is_due = time.monotonic() - self._stored_at >= STEP_KEEPING_SECONDS
            self._keep(self.ledger.reaching(step), is_urgent=is_due)
        self._live_seconds = seconds

    def _update(self, **fields: object) -> None:
        self._report = self._report.model_copy(update=fields)

    def _keep(self, ledger: FaultLog, *, is_urgent: bool = True) -> None:
        before, self.ledger = self.ledger, ledger
        if is_urgent and ledger != before:
            self._archive.keep(ledger.store)
            self._stored_at = time.monotonic()


def silence(index: int, node: str | None) -> Fault:
    return Fault(cause=Cause.NODE_LOST, message=f"pod {index} went silent", node=node)


def storage_fault(seat: LauncherConfig, error: OSError) -> Fault:
    fix = f"the volume needs room, and must be writable by user {os.getuid()}"
    message = f"cannot write to {seat.run_dir}: {error}; {fix}"
    return Fault(cause=Cause.STORAGE_ERROR, message=message, node=seat.node)
