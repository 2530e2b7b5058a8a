"""Turns the run's events into its report, its fault log and, at last, its result."""

import logging
import time
from collections.abc import Collection
from contextlib import suppress

from kubetron.report import Activity, Cause, Fault, Outcome, Report, append_loss_point
from kubetron_trainer.launcher.config import LauncherConfig
from kubetron_trainer.launcher.leader.copying import LeaderCopy
from kubetron_trainer.launcher.leader.fault_log import FaultLog
from kubetron_trainer.launcher.leader.fenced_writer import FencedWriter
from kubetron_trainer.launcher.protocol import End, Join, WorkerUpdate
from kubetron_trainer.launcher.root_cause import MAY_BE_SECONDARY, as_interruption
from kubetron_trainer.storage.atomic import retry_transient

logger = logging.getLogger(__name__)

MAX_WARNINGS = 10
REFUSALS = (Cause.FOLDER_MISMATCH, Cause.BAD_CONFIGURATION, Cause.BAD_DATA)
STEP_FLUSH_SECONDS = 10  # if every pod is lost at once, only the fault log knows how far they had come
RECLASSIFY_SECONDS = 5  # a worker can die of an eviction before its launcher hears of it


class RunTracker:
    """What the leader knows of the run. The part that must outlive this leader is in `fault_log`."""

    def __init__(self, config: LauncherConfig, writer: FencedWriter, copy: LeaderCopy) -> None:
        self.fault_log = FaultLog(identity=config.identity)
        self._config, self._writer, self._copy = config, writer, copy
        self._report = Report(identity=config.identity)
        self._trained_seconds: float | None = None  # once this generation has said where it resumes
        self._previous_leader_node: str | None = None  # to blame, if its followers say that it fell silent
        self._flushed_at = self._reclassify_until = 0.0

    @property
    def activity(self) -> Activity:
        return self._report.activity

    @property
    def report(self) -> Report:
        """The report, without the rendezvous's part. Any thread may ask."""
        log = self.fault_log
        trained = max(self._trained_seconds or 0, log.saved_seconds)
        kept = 0 if log.step is None else round(max(0, trained - log.inherited_seconds), 3)
        news = {"restarts": log.restarts, "kept_seconds": kept, "suspect_nodes": self.suspect_nodes}
        return self._report.model_copy(update=news | {"copy_status": self._copy.status})

    @property
    def suspect_nodes(self) -> list[str]:
        """The nodes that the operator should move pods from. There are none without an operator."""
        return self.fault_log.suspect_nodes(self._config.recovery) if self._config.is_pod else []

    def load(self) -> None:
        """Reads the fault log, and counts a restart if the previous leader was lost in a generation."""
        self.fault_log = log = retry_transient(FaultLog.load, self._config.run_dir, self._config.identity)
        if log.leader_node:
            self._previous_leader_node = log.leader_node
            self.record_restart(Fault(cause=Cause.POD_LOST, message="pod 0 was lost", node=log.leader_node))
        elif log.witness_node:
            self._update_report(recovering=True)
            self._previous_leader_node = log.witness_node

    def record_start(self, joins: Collection[Join]) -> None:
        """Records that a generation has opened, with what its agents know of the one before."""
        log = self.fault_log.replace(leader_node=self._config.node, witness_node=None)
        steps = [join.step for join in joins if join.step is not None]
        if steps and log.step is not None:
            log = log.with_step(max(steps))
        if self._previous_leader_node and any(join.leader_fell_silent for join in joins):
            log = log.with_last_restart_corrected(silence_fault(0, self._previous_leader_node))
        self._previous_leader_node = None
        self._update_report(activity=Activity.STARTING)
        self._set_fault_log(log)

    def record_restart(self, fault: Fault | None) -> None:
        """Records that a generation has closed and another will follow. It counts only with a fault."""
        log, self._trained_seconds = self.fault_log.replace(leader_node=None), None
        self._reclassify_until = time.monotonic() + RECLASSIFY_SECONDS if fault else 0
        if fault:
            logger.warning("restarting after %s: %s", fault.cause, fault)
            witness = self._config.node if fault.cause is Cause.NODE_LOST else None
            log = log.with_restart(fault).replace(witness_node=witness)
        self._update_report(activity=Activity.JOINING, recovering=True)
        self._set_fault_log(log)

    def record_leaving(self, join: Join) -> None:
        """Records that a pod is leaving, which makes a crash just before it an interruption."""
        log, last = self.fault_log, self.fault_log.restarts.last
        is_recent = time.monotonic() < self._reclassify_until
        if last and last.cause in MAY_BE_SECONDARY and is_recent and join.node not in self.suspect_nodes:
            log = log.with_last_restart_corrected(as_interruption(last))
        self._set_fault_log(log.replace(witness_node=None) if join.index == 0 else log)

    def record_update(self, update: WorkerUpdate) -> None:
        if update.heartbeat and update.heartbeat.step is not None:
            self._record_step(update.heartbeat.step, update.heartbeat.trained_seconds)
        if update.activity:
            self._update_report(activity=update.activity)
        if update.activity is Activity.TRAINING:
            self._update_report(recovering=False)
        if progress := update.progress:
            curve = append_loss_point(self.fault_log.loss_curve, progress.step, progress.loss)
            self._set_fault_log(self.fault_log.replace(loss_curve=curve), flush=False)
            self._update_report(progress=progress.model_copy(update={"loss_curve": curve}))
        if saved := update.checkpoint:
            self._update_report(checkpoint=saved)
            self._set_fault_log(self.fault_log.with_checkpoint(saved.step, saved.trained_seconds))
        if update.export:
            self._update_report(export=update.export)
        if update.continuation and update.continuation != self._report.continuation:
            logger.info("%s", update.continuation)
            self._update_report(continuation=update.continuation)
        if update.warning:
            self.warn(update.warning)

    def warn(self, warning: str) -> None:
        if warning not in self._report.warnings:
            logger.warning("warning: %s", warning)
            self._update_report(warnings=[*self._report.warnings, warning][-MAX_WARNINGS:])

    def end_run(self, failure: Fault | None) -> End:
        """Stores the outcome, and returns the message that announces it. Raises SupersededError."""
        if failure and failure.cause.gives_up_checkpoints:
            self._go_back_to_healthy_checkpoint()
        log, self._trained_seconds = self.fault_log.replace(leader_node=None, witness_node=None), None
        if failure and log.step is not None:
            log = log.rewound_to(log.checkpoint_step, log.saved_seconds)
        self.fault_log = log.with_failure(failure) if failure else log
        self._update_report(outcome=Outcome.FAILED if failure else Outcome.SUCCEEDED)
        is_stored = self._writer.write_result(self.report)
        if failure and failure.cause in REFUSALS:
            self._writer.undo_caching()
        self._writer.try_record(self.fault_log.store)
        return End(report=self.report, is_stored=is_stored)

    def _go_back_to_healthy_checkpoint(self) -> None:
        with suppress(OSError):
            newest = retry_transient(self._config.run_dir.checkpoints.newest)
            saved = newest.as_report() if newest else None
            self._update_report(checkpoint=saved)
            step, seconds = (saved.step, saved.trained_seconds) if saved else (0, 0)
            self.fault_log = self.fault_log.with_checkpoint(step, seconds)

    def _record_step(self, step: int, seconds: float) -> None:
        if self._trained_seconds is None:
            self._set_fault_log(self.fault_log.rewound_to(step, seconds))
        elif step != self.fault_log.step:
            self._reclassify_until = 0
            is_due = time.monotonic() - self._flushed_at >= STEP_FLUSH_SECONDS
            self._set_fault_log(self.fault_log.with_step(step), flush=is_due)
        self._trained_seconds = seconds

    def _update_report(self, **fields: object) -> None:
        self._report = self._report.model_copy(update=fields)

    def _set_fault_log(self, log: FaultLog, *, flush: bool = True) -> None:
        before, self.fault_log = self.fault_log, log
        if flush and log != before:
            self._writer.try_record(log.store)
            self._flushed_at = time.monotonic()


def silence_fault(index: int, node: str | None) -> Fault:
    """The fault of a pod whose connection stayed open while its keep-alives stopped."""
    return Fault(cause=Cause.NODE_LOST, message=f"pod {index} went silent", node=node)
