"""Runs the launcher on this machine, with a progress bar.

`kubetron run`: the pods' launcher, on this machine.

Runs the launcher with a progress bar beneath its lines.
"""

import ctypes
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn
from uuid import uuid4

from rich.console import Console, RenderableType
from rich.live import Live
from rich.text import Text

from kubetron.cli.options import UsageError
from kubetron.cli.views.widgets import Bar, can_redraw, duration
from kubetron.manifests.pod import default_variables
from kubetron.planning.parameters import total_parameters
from kubetron.planning.storage import GIB
from kubetron.recipe.defaults import NO_HISTORY, History
from kubetron.recipe.launch import RECIPE_FILE, Launch, spec_of
from kubetron.recipe.schema.spec import Recipe

TRAINING_BYTES_PER_PARAMETER = 16  # weights, gradients and Adam's moments, before any activation
WORKER_BYTES = 100 * 2**20
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

STEP_LINE = re.compile(r"step +(?P<step>\d+)/(?P<steps>\d+)\b(?:  (?P<loss>loss \S+))?")
NEW_GENERATION = "kubetron: generation"
PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
PACE_LINES = 20
LOOK_SECONDS = 0.25
PR_SET_PDEATHSIG = 1


def history_in(folder: Path) -> History:
    with suppress(OSError):  # the launcher judges the folder
        if any((folder / "checkpoints").iterdir()):
            return history_of((folder / RECIPE_FILE).read_bytes())
    return NO_HISTORY


def history_of(stored_recipe: str | bytes) -> History:
    """So that a run keeps its decay schedule and its chosen layout, as it does in a cluster."""
    history = NO_HISTORY
    with suppress(LookupError, TypeError, ValueError):
        spec = spec_of(stored_recipe)
        history = History(decay_steps=int(spec["schedule"]["decaySteps"]))
        history = History(decay_steps=history.decay_steps, stored=Recipe.model_validate(spec))
    return history


def as_new_run(launch: Launch) -> Launch:
    """With a new UID, so that an earlier result in the folder is not taken for this run's."""
    return launch.model_copy(update={"owner": launch.owner.model_copy(update={"uid": str(uuid4())})})


def require_trainer() -> None:
    if missing := [name for name in ("torch", "megatron") if find_spec(name) is None]:
        raise UsageError(f"training needs {' and '.join(missing)}; install Kubetron with its [trainer] extra")


def run(launch: Launch, folder: Path) -> NoReturn:
    """Becomes the launcher, so that signals and the exit code are its own, or on a terminal acts for it."""
    recipe = launch.recipe
    variables = _variables(recipe)
    require_trainer()
    if recipe.resources.on_gpu:
        _require_gpus(recipe, variables)
    else:
        _require_memory(recipe)
    with tempfile.TemporaryFile() as frozen:
        frozen.write(as_new_run(launch).serialize().encode())
        frozen.seek(0)
        os.set_inheritable(frozen.fileno(), True)
        arguments = [
            "-P",
            "-m",
            "kubetron_trainer.launcher",
            f"/dev/fd/{frozen.fileno()}",
            f"--output={folder}",
        ]
        if can_redraw() and sys.stderr.isatty():
            sys.exit(run_with_bar([sys.executable, *arguments], variables, keep_open=frozen.fileno()))
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})  # until it has handlers
        os.execve(sys.executable, [sys.executable, *arguments], variables)


def _variables(recipe: Recipe) -> dict[str, str]:
    for variable in recipe.env:
        if variable.value_from is not None and variable.name not in os.environ:
            raise UsageError(
                f"spec.env: {variable.name} has a valueFrom, which needs a cluster; export it here"
            )
    written = {variable.name: variable.value or "" for variable in recipe.env if variable.value_from is None}
    one_machine = {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK}
    return default_variables(recipe) | one_machine | dict(os.environ) | written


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


class Pace:
    """How far training is, from the lines that rank 0 prints."""

    def __init__(self) -> None:
        self.is_stopping = False
        self._line: re.Match[str] | None = None
        self._recent: deque[tuple[float, int]] = deque(maxlen=PACE_LINES)

    def hear(self, line: str, now: float) -> None:
        if line.startswith(NEW_GENERATION):  # it may go back, and its start is no step
            self._recent.clear()
        elif found := STEP_LINE.match(line):
            self._line = found
            self._recent.append((now, int(found["step"])))

    def __rich__(self) -> RenderableType:
        state = "saving and stopping; Ctrl-C again does not wait" if self.is_stopping else ""
        if not (line := self._line):
            return Text(state or "starting", "dim")
        step, steps = int(line["step"]), int(line["steps"])
        return Bar(step, steps, state or "  ".join(filter(None, [line["loss"], self._time_left(steps)])))

    def _time_left(self, steps: int) -> str:
        if not (recent := list(self._recent)):
            return "starting again"
        (began, first), (ended, last) = recent[0], recent[-1]
        return (
            f"{duration((ended - began) / (last - first) * (steps - last))} left"
            if first < last < steps
            else ""
        )


def run_with_bar(command: Sequence[str], variables: dict[str, str], keep_open: int) -> int:
    """The exit code is the launcher's, and it hears each signal once, through us."""
    pace = Pace()

    def pass_on(number: int, _: object) -> None:
        pace.is_stopping = True
        launcher.send_signal(number)

    signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON)  # until there is a launcher to pass them to
    launcher = subprocess.Popen(
        command,
        env=variables | {"PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        pass_fds=[keep_open],
        start_new_session=True,
        preexec_fn=_tie_to_parent,
    )
    for number in PASSED_ON:
        signal.signal(number, pass_on)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, PASSED_ON)
    with launcher, Live(pace, console=(console := Console()), transient=True):
        for lines in _output(launcher):
            for line in lines:
                pace.hear(line, time.monotonic())
            console.print(Text.from_ansi("\n".join(lines)), soft_wrap=True)
    return launcher.returncode if launcher.returncode >= 0 else 128 - launcher.returncode


def _tie_to_parent() -> None:
    """So that `kill -9` of the command ends the run, as it does when the command has become the launcher."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGHUP, signal.SIGQUIT})  # it unblocks the others
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def _output(launcher: subprocess.Popen[bytes]) -> Iterator[list[str]]:
    """Whole lines, until the launcher has ended: what it started may hold the pipe for longer."""
    assert launcher.stdout is not None
    rest = b""
    while True:
        has_ended = launcher.poll() is not None
        if select.select([launcher.stdout], [], [], 0 if has_ended else LOOK_SECONDS)[0]:
            if not (chunk := os.read(launcher.stdout.fileno(), 2**16)):
                break
            *whole, rest = (rest + chunk).split(b"\n")
            if whole:
                yield [line.decode(errors="replace") for line in whole]
        elif has_ended:
            break
    if rest:
        yield [rest.decode(errors="replace")]
