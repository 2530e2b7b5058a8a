"""Runs the launcher with a progress bar beneath its lines."""

import ctypes
import os
import re
import select
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence

from rich.console import Console, RenderableType
from rich.live import Live
from rich.text import Text

from kubetron.cli.drawing import Bar, duration

STEP_LINE = re.compile(r"step +(?P<step>\d+)/(?P<steps>\d+)\b(?:  (?P<loss>loss \S+))?")
NEW_GENERATION = "kubetron: generation"
PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
PACE_LINES = 20
LOOK_SECONDS = 0.25
PR_SET_PDEATHSIG = 1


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
