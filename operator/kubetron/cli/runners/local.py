"""`kubetron run`: the pods' launcher, on this machine."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import NoReturn
from uuid import uuid4

from kubetron.cli.options import UsageError
from kubetron.cli.runners.progress_bar import run_with_bar
from kubetron.cli.runners.tools import inherited_file, module_command, require_extra
from kubetron.cli.views.widgets import can_redraw
from kubetron.manifests.pod import default_variables
from kubetron.planning.parameters import total_parameters
from kubetron.planning.storage import GIB
from kubetron.recipe.launch import Launch
from kubetron.recipe.schema.spec import Recipe

TRAINING_BYTES_PER_PARAMETER = 16  # weights, gradients and Adam's moments, before any activation
WORKER_BYTES = 100 * 2**20


def as_new_run(launch: Launch) -> Launch:
    """The launch with a new UID, so that an earlier result in the folder is not taken for this run's."""
    return as_run(launch, str(uuid4()))


def as_run(launch: Launch, uid: str) -> Launch:
    owner = launch.owner.model_copy(update={"uid": uid})
    return launch.model_copy(update={"owner": owner}).with_hash(launch.public_hash)


def require_trainer() -> None:
    require_extra("trainer", "torch", "megatron", subject="training")


def run(launch: Launch, folder: Path) -> NoReturn:
    """Becomes the launcher, so that signals and the exit code are its own, or on a terminal acts for it."""
    recipe = launch.recipe
    variables = variables_of(recipe)
    require_trainer()
    if recipe.resources.on_gpu:
        _require_gpus(recipe, variables)
    else:
        _require_memory(recipe)
    with inherited_file(as_new_run(launch).serialize()) as frozen:
        command = module_command("kubetron_trainer.launcher", f"/dev/fd/{frozen}", f"--output={folder}")
        if can_redraw() and sys.stderr.isatty():
            sys.exit(run_with_bar(command, variables, keep_open=frozen))
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})  # until it has handlers
        os.execve(sys.executable, command, variables)


def variables_of(recipe: Recipe) -> dict[str, str]:
    """The environment of a launcher on this machine."""
    for variable in recipe.env:
        if variable.value_from is not None and variable.name not in os.environ:
            raise UsageError(
                f"spec.env: {variable.name} has a valueFrom, which needs a cluster; export it here"
            )
    written = {variable.name: variable.value or "" for variable in recipe.env if variable.value_from is None}
    return default_variables(recipe) | dict(os.environ) | written


def _require_gpus(recipe: Recipe, variables: dict[str, str]) -> None:
    count = [sys.executable, "-P", "-c", "import torch; print(torch.cuda.device_count())"]
    answer = subprocess.run(count, env=variables, capture_output=True, text=True, check=False)
    if answer.returncode:
        raise UsageError(f"torch does not import; reinstall it:\n{answer.stderr.strip()}")
    present, resources = int(answer.stdout.split()[-1]), recipe.resources
    if present < resources.devices:
        raise UsageError(
            f"spec.resources: {resources.nodes} x {resources.devices_per_node} = {resources.devices} GPUs are"
            f" asked for, and this machine has {present}; ask for fewer, or set resources.device to cpu"
        )


def _require_memory(recipe: Recipe) -> None:
    needed = total_parameters(recipe) * TRAINING_BYTES_PER_PARAMETER + recipe.resources.devices * WORKER_BYTES
    present = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > present:
        raise UsageError(
            f"spec.model: {total_parameters(recipe):,} parameters on {recipe.resources.devices} workers"
            f" need at least {needed / GIB:,.0f} GiB, and this machine has {present / GIB:,.0f};"
            " shrink it for the CPU"
        )
