"""One launcher, from its start to its termination message and exit code."""

import asyncio
import logging
import os
import signal
from contextlib import suppress
from dataclasses import replace

from kubetron.recipe.pod_contract import INTERRUPTED_EXIT_CODE
from kubetron.report import Outcome, Report
from kubetron.stages import EXPORT_VARIABLE
from kubetron_trainer.copies.background import helping
from kubetron_trainer.launcher.agent.agent import Agent
from kubetron_trainer.launcher.agent.standby import STOP_SIGNALS, StandbyPool
from kubetron_trainer.launcher.config import LauncherConfig
from kubetron_trainer.launcher.leader.server import serve_leader
from kubetron_trainer.launcher.protocol import Dismiss, End
from kubetron_trainer.launcher.report_server import serve_follower_report
from kubetron_trainer.launcher.run_key import RunKey
from kubetron_trainer.launcher.stale_pods import Roster, check_ended_or_replaced

logger = logging.getLogger(__name__)

MAX_TERMINATION_BYTES = 4096  # the kubelet cuts what is longer
MIN_CONTINUATION_LENGTH = 200  # enough for its step
MIN_COPY_ERROR_LENGTH = 300
MIN_SUSPECT_NODES = 4  # that a shortened termination message still lists


async def run_launcher(config: LauncherConfig, standby: StandbyPool) -> int:
    """Runs the agent, and in pod 0 the leader too, and returns the exit code.

    The caller must then exit without waiting for its children, which end with it.
    """
    match check_ended_or_replaced(config, Roster.load(config.run_dir)):
        case End() as end:
            return _finish(config, end, None)
        case Dismiss(reason=reason):  # before it could take the folder from its successor
            logger.info("%s", reason)
            return _finish(config, None, None)
    if config.index != 0:
        agent = Agent(config, standby)
        async with serve_follower_report(config, lambda: agent.report):
            with helping(config.launch, config.run_dir, config.index, config.agent_count):
                return _finish(config, await _run_agent(agent), None)
    key = RunKey.generate(config)
    async with serve_leader(config, key) as (leader, port):
        agent = Agent(replace(config, leader_host="127.0.0.1", leader_port=port), standby, key)
        ending = await _run_agent(agent)
    return _finish(config, ending, None if leader.is_superseded else leader.report)


def termination_message(report: Report) -> bytes:
    """The report as JSON that fits the kubelet's limit. What matters least is cut first."""
    while len(message := report.model_dump_json(exclude_none=True).encode()) > MAX_TERMINATION_BYTES:
        fault = report.restarts.last
        if report.absent:
            report = report.model_copy(update={"absent": []})
        elif len(report.suspect_nodes) > MIN_SUSPECT_NODES:
            report = report.model_copy(update={"suspect_nodes": report.suspect_nodes[:MIN_SUSPECT_NODES]})
        elif report.warnings:
            report = report.model_copy(update={"warnings": report.warnings[:-1]})
        elif len(report.continuation or "") > MIN_CONTINUATION_LENGTH:
            report = report.model_copy(
                update={"continuation": (report.continuation or "")[:MIN_CONTINUATION_LENGTH]}
            )
        elif (copy := report.copy_status) and len(copy.error or "") > MIN_COPY_ERROR_LENGTH:
            copy = copy.model_copy(update={"error": (copy.error or "")[:MIN_COPY_ERROR_LENGTH]})
            report = report.model_copy(update={"copy_status": copy})
        elif fault and fault.message:
            fault = fault.model_copy(update={"message": fault.message[: len(fault.message) // 2]})
            report = report.model_copy(
                update={"restarts": report.restarts.model_copy(update={"last": fault})}
            )
        else:
            return report.model_dump_json(exclude_none=True, exclude={"checkpoint", "export"}).encode()
    return message


async def _run_agent(agent: Agent) -> End | None:
    loop = asyncio.get_running_loop()

    def interrupt() -> None:
        agent.leave()
        loop.remove_signal_handler(signal.SIGINT)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C does not wait for the save

    for number in STOP_SIGNALS:
        loop.add_signal_handler(number, interrupt)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    return await agent.run()


def _finish(config: LauncherConfig, end: End | None, latest: Report | None) -> int:
    """Writes the termination message, and returns the exit code.

    A pod that exits 0 is never replaced, so it exits 0 only once result.json exists, whatever that says.
    """
    report = end.report if end else latest
    logger.info("%s%s", _summary(report), _copy_summary(report) if report else "")
    if config.is_pod and report:
        with suppress(OSError):
            config.termination_log.write_bytes(termination_message(report))
    if end is None:
        return INTERRUPTED_EXIT_CODE
    is_clean = end.is_stored if config.is_pod else end.report.outcome is Outcome.SUCCEEDED
    return 0 if is_clean else 1


def _summary(report: Report | None) -> str:
    if report and report.outcome is Outcome.FAILED and report.restarts.last:
        return f"failed ({report.restarts.last.cause}): {report.restarts.last}"
    verb = "succeeded" if report and report.outcome else "stopped"
    if report and report.checkpoint:
        return f"{verb}; step {report.checkpoint.step} is in {report.checkpoint.path}"
    return verb


def _copy_summary(report: Report) -> str:
    is_left_to_a_stage = report.outcome is Outcome.SUCCEEDED and os.environ.get(EXPORT_VARIABLE) == "1"
    if not (copy := report.copy_status) or not report.checkpoint or is_left_to_a_stage:
        return ""
    if shortfall := copy.shortfall(report.checkpoint, has_export=bool(report.export)):
        return f"; {shortfall}; the run's next start copies what is missing"
    return f"; it is copied to {copy.url}"
