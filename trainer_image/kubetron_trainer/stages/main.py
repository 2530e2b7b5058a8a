"""A stage's process, from its command line to its termination message and exit code."""

import argparse
import asyncio
import gc
import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from threading import Thread, Timer

from kubetron import stages
from kubetron.recipe.pod_contract import (
    INTERRUPTED_EXIT_CODE,
    NAMESPACE_VARIABLE,
    NODE_NAME_VARIABLE,
    STORAGE_MOUNT,
)
from kubetron.report import LEADER_PORT, Cause, Fault
from kubetron.stages import StageName, StageOutcome, StageReport
from kubetron_trainer import hub, quiet
from kubetron_trainer.contract import NO_GENERATION, WorkerContext
from kubetron_trainer.data.parallel import ONE_CORE, usable_cores
from kubetron_trainer.device import stay_on_cpu
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.launcher.config import LauncherConfig
from kubetron_trainer.launcher.main import read_launch
from kubetron_trainer.stages.reporter import EarlyEnd, StageReporter
from kubetron_trainer.storage import atomic

MAX_TERMINATION_BYTES = 4096  # the kubelet cuts what is longer
LEAVING_SECONDS = 3


def main() -> int:
    parser = argparse.ArgumentParser(prog=f"python -m {stages.MODULE}")
    parser.add_argument("stage", type=StageName, choices=list(StageName))
    parser.add_argument("launch", type=Path, help="a frozen recipe, as the operator writes it")
    parser.add_argument("--output", type=Path, help="the run's folder, outside a pod")
    arguments = parser.parse_args()
    logging.basicConfig(format="kubetron: %(message)s")
    logging.getLogger("kubetron_trainer").setLevel(logging.INFO)
    launch = read_launch(arguments.launch)
    folder = arguments.output or Path(STORAGE_MOUNT, launch.recipe.storage.path or "")
    index = int(os.environ.get(stages.INDEX_VARIABLE) or 0)
    config = replace(LauncherConfig.standalone(launch, folder), index=index, is_pod=not arguments.output)
    reporter = StageReporter(
        StageReport(identity=launch.identity, stage=arguments.stage),
        workers=int(os.environ.get(stages.WORKERS_VARIABLE) or usable_cores()),
        is_first=index == 0,
        may_ask_for_pods=not os.environ.get(stages.PODS_VARIABLE),
    )
    os.environ |= ONE_CORE | {"RANK": "0"}  # Megatron asks for the rank
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if config.is_pod:
        os.environ.setdefault("HF_HOME", str(config.run_dir.hf_home))  # where the training pods will look
        os.environ[NAMESPACE_VARIABLE] = launch.owner.namespace
        if index == 0:
            Thread(target=lambda: asyncio.run(_serve(config, lambda: reporter.report)), daemon=True).start()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, _leave)
    try:
        code = run_stage(config, reporter)
    except SystemExit:
        code = INTERRUPTED_EXIT_CODE
    sys.stdout.flush()
    return code


def run_stage(config: LauncherConfig, reporter: StageReporter) -> int:
    """Does this pod's work, and returns its exit code."""
    launch = config.launch
    ctx = WorkerContext(launch, launch.recipe, config.run_dir, NO_GENERATION, 0, 0, 1, stage=reporter)
    try:
        with hub.waiting(launch.recipe.recovery.deadlines.download, reporter.report_wait):
            summary = _work_of(reporter.report.stage)(ctx, reporter)
        reporter.update(outcome=StageOutcome.SUCCEEDED, summary=summary)
    except EarlyEnd as end:
        reporter.update(outcome=end.outcome, summary=str(end))
    except Exception as error:
        fault, is_final = _fault_of(error, config.run_dir.path)
        reporter.update(outcome=StageOutcome.FAILED if is_final else None, fault=fault)
    report = reporter.report
    ending = f"failed ({report.fault.cause}): {report.fault.message}" if report.fault else report.summary
    print(f"kubetron: {report.stage}: {ending}", flush=True)
    if not config.is_pod:  # where the first task's exit code is the stage's result
        codes = {
            StageOutcome.FAILED: stages.FAILED_EXIT_CODE,
            StageOutcome.NEEDS_PODS: stages.NEEDS_PODS_EXIT_CODE + report.pods,
            None: stages.RETRY_EXIT_CODE,
        }
        return codes.get(report.outcome, 0) if config.index == 0 else 0
    if config.index == 0:
        with suppress(OSError):
            config.termination_log.write_bytes(termination_message(report))
    return 0 if report.outcome else stages.RETRY_EXIT_CODE


def termination_message(report: StageReport) -> bytes:
    """The report as JSON that fits the kubelet's limit."""
    while len(message := report.model_dump_json(exclude_none=True).encode()) > MAX_TERMINATION_BYTES:
        if report.warnings:
            report = report.model_copy(update={"warnings": report.warnings[:-1]})
        elif fault := report.fault:
            shorter = fault.model_copy(update={"message": fault.message[: len(fault.message) // 2]})
            report = report.model_copy(update={"fault": shorter})
        else:
            report = report.model_copy(update={"summary": None, "export": None})
    return message


def _work_of(stage: StageName) -> Callable[[WorkerContext, StageReporter], str]:
    """Megatron is imported only once it has been told that there is no GPU."""
    quiet.hide_noise()
    gc.disable()  # imports make many objects and free few
    stay_on_cpu()
    from kubetron_trainer.stages.copying import upload
    from kubetron_trainer.stages.export import export
    from kubetron_trainer.stages.prepare import prepare

    gc.freeze()
    gc.enable()
    return {StageName.PREPARE: prepare, StageName.EXPORT: export, StageName.UPLOAD: upload}[stage]


def _fault_of(error: Exception, folder: Path) -> tuple[Fault, bool]:
    """The fault, and whether another try would meet it again."""
    if isinstance(error, OSError):
        error = atomic.write_error(error.filename or folder, error.strerror or str(error))
    if not isinstance(error, TrainingError):
        traceback.print_exception(error)
        error = TrainingError(Cause.WORKER_ERROR, traceback.format_exception_only(error)[0].strip())
    message = str(error).encode(errors="backslashreplace").decode()  # a file's name need not be text
    return Fault(
        cause=error.cause, message=message, node=os.environ.get(NODE_NAME_VARIABLE)
    ), error.is_refusal


def _leave(*_: object) -> None:
    """Gives up this pod's claims, so that no other waits for them, unless that takes long."""
    Timer(LEAVING_SECONDS, os._exit, [INTERRUPTED_EXIT_CODE]).start()
    sys.exit(INTERRUPTED_EXIT_CODE)


async def _serve(config: LauncherConfig, report: Callable[[], StageReport]) -> None:
    """If the port is taken, as on a host's network, the stage goes on without it."""
    from kubetron_trainer.launcher.report_server import listen, serve_report

    with suppress(OSError):
        async with serve_report(config, listen(config, LEADER_PORT), report):
            await asyncio.Event().wait()
