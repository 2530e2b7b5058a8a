"""One launcher, from its start to its exit code.

One launcher, from start to exit code.

How a launcher leaves: its last words and its exit code.
"""

import asyncio
import logging
import signal
from contextlib import suppress
from dataclasses import replace

from kubetron.recipe.pod_contract import INTERRUPTED_EXIT_CODE
from kubetron.report import Outcome, Report
from kubetron_trainer.launcher.agent.agent import Agent, word_on_the_volume
from kubetron_trainer.launcher.agent.process import STOP_SIGNALS, StandbyPool
from kubetron_trainer.launcher.config import LauncherConfig
from kubetron_trainer.launcher.leader.server import answer_for_follower, lead
from kubetron_trainer.launcher.protocol import Dismiss, End
from kubetron_trainer.launcher.roster import Roster

logger = logging.getLogger(__name__)

MAX_TERMINATION_BYTES = 4096  # the kubelet cuts what is longer
KEPT_SUSPECTS = 4


async def launch(seat: LauncherConfig, reserve: StandbyPool) -> int:
    """The caller must then exit without waiting for its children, which end with it."""
    match word_on_the_volume(seat, Roster.load(seat.run_dir)):
        case End() as end:
            return conclude(seat, end, None)
        case Dismiss(reason=reason):  # before it could take the folder from its successor
            logger.info("%s", reason)
            return conclude(seat, None, None)
    if seat.index != 0:
        member = Agent(seat, reserve)
        async with answer_for_follower(seat, lambda: member.report):
            return conclude(seat, await _take_part(member), None)
    async with lead(seat) as (leader, port):
        ending = await _take_part(Agent(replace(seat, leader_host="127.0.0.1", leader_port=port), reserve))
    return conclude(seat, ending, None if leader.is_superseded else leader.report)


async def _take_part(member: Agent) -> End | None:
    loop = asyncio.get_running_loop()

    def interrupt() -> None:
        member.leave()
        loop.remove_signal_handler(signal.SIGINT)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C does not wait for the save

    for number in STOP_SIGNALS:
        loop.add_signal_handler(number, interrupt)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    return await member.run()


def conclude(seat: LauncherConfig, end: End | None, latest: Report | None) -> int:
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
