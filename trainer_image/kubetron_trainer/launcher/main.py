"""The launcher's command line. What it imports delays the workers' start, so it imports little."""

import argparse
import asyncio
import logging
import os
import sys
from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from kubetron import __version__
from kubetron.recipe.launch import Launch
from kubetron.recipe.pod_contract import NAMESPACE_VARIABLE
from kubetron_trainer.launcher.agent.standby import StandbyPool
from kubetron_trainer.launcher.config import LauncherConfig


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m kubetron_trainer.launcher")
    parser.add_argument(
        "launch", type=Path, help="a frozen recipe, as the operator or `kubetron run` writes it"
    )
    parser.add_argument("--output", type=Path, help="run every rank on this machine, in this folder")
    parser.add_argument(
        "--slurm-leader", metavar="HOST", help="with --output: run as one task of a Slurm job"
    )
    parser.add_argument("--report-fd", type=int, help="with --output: write progress to this pipe, as JSON")
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="kubetron: %(message)s")
    launch = read_launch(arguments.launch)
    if arguments.output and arguments.slurm_leader:
        return start_launcher(LauncherConfig.in_slurm_job(launch, arguments.output, arguments.slurm_leader))
    if arguments.output:
        config = LauncherConfig.standalone(launch, arguments.output)
        return start_launcher(replace(config, report_fd=arguments.report_fd))
    config = LauncherConfig.in_pod(launch)
    os.environ.setdefault("HF_HOME", str(config.run_dir.hf_home))  # a restart needs no hub
    os.environ[NAMESPACE_VARIABLE] = launch.owner.namespace
    return start_launcher(config)


def read_launch(path: Path) -> Launch:
    try:
        return Launch.parse(path.read_text(encoding="utf-8"))
    except ValidationError as error:
        fields = ", ".join(".".join(map(str, detail["loc"])) for detail in error.errors())
        sys.exit(f"Kubetron {__version__} cannot read {fields}; use a trainer image as new as the operator")


def start_launcher(config: LauncherConfig) -> int:
    """Runs one launcher, and returns its exit code."""
    standby = StandbyPool(config)
    standby.fill()  # the workers' imports are most of a pod's start, so they begin before the rest of ours

    from kubetron_trainer.launcher.run import run_launcher

    return asyncio.run(run_launcher(config, standby))
