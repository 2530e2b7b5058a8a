"""How a launcher leaves: its last words and its exit code."""

import logging
from contextlib import suppress

from kubetron.recipe.pod_contract import INTERRUPTED_EXIT_CODE
from kubetron.report import Outcome, Report
from kubetron_trainer.launcher.protocol import End
from kubetron_trainer.launcher.seat import Seat

MAX_TERMINATION_BYTES = 4096  # the kubelet cuts what is longer
KEPT_SUSPECTS = 4

logger = logging.getLogger(__name__)


def conclude(seat: Seat, end: End | None, latest: Report | None) -> int:
    """A pod exits 0 only once result.json exists, whatever it says: a pod that exits 0 is never replaced."""
    report = end.report if end else latest
    logger.info("%s", _summary(report))
    if seat.is_pod and report:
        with suppress(OSError):
            seat.termination_log.write_bytes(termination_message(report))
    if end is None:
        return INTERRUPTED_EXIT_CODE
    is_clean = end.is_stored if seat.is_pod else end.report.outcome is Outcome.SUCCEEDED
    return 0 if is_clean else 1


def termination_message(report: Report) -> bytes:
    while len(message := report.model_dump_json(exclude_none=True).encode()) > MAX_TERMINATION_BYTES:
        fault = report.restarts.last
        if report.absent:
            report = report.model_copy(update={"absent": []})
        elif len(report.suspect_nodes) > KEPT_SUSPECTS:
            report = report.model_copy(update={"suspect_nodes": report.suspect_nodes[:KEPT_SUSPECTS]})
        elif report.warnings:
            report = report.model_copy(update={"warnings": report.warnings[:-1]})
        elif fault and fault.message:
            fault = fault.model_copy(update={"message": fault.message[: len(fault.message) // 2]})
            report = report.model_copy(
                update={"restarts": report.restarts.model_copy(update={"last": fault})}
            )
        else:
            return report.model_dump_json(exclude_none=True, exclude={"checkpoint", "export"}).encode()
    return message


def _summary(report: Report | None) -> str:
    if report and report.outcome is Outcome.FAILED and report.restarts.last:
        return f"failed ({report.restarts.last.cause}): {report.restarts.last}"
    verb = "succeeded" if report and report.outcome else "stopped"
    return (
        f"{verb}; step {report.checkpoint.step} is in {report.checkpoint.path}"
        if report and report.checkpoint
        else verb
    )
