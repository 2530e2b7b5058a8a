"""Runs the launcher on a terminal, with a progress bar beneath its lines.

The launcher's output is only passed on. The bar is drawn from the reports that it writes to a second pipe.
"""

import ctypes
import os
import select
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence

from rich.console import Console, RenderableType
from rich.live import Live
from rich.text import Text

from kubetron.cli.views.widgets import Bar, duration
from kubetron.report import Progress, Report

FORWARDED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
POLL_SECONDS = 0.25
PR_SET_PDEATHSIG = 1


class RunProgress:
    """The bar of a run, as of its launcher's latest report."""

    def __init__(self) -> None:
        self.report: Report | None = None
        self.is_stopping = False

    def __rich__(self) -> RenderableType:
        state = "saving and stopping; Ctrl-C again does not wait" if self.is_stopping else ""
        if not (report := self.report) or not (progress := report.progress):
            return Text(state or "starting", "dim")
        loss = "" if progress.loss is None else f"loss {progress.loss:.4f}"
        left = "starting again" if report.recovering else _time_left(progress)
        return Bar(progress.step, progress.steps, state or "  ".join(filter(None, [loss, left])))


def run_with_bar(command: Sequence[str], variables: dict[str, str], keep_open: int) -> int:
    """Returns the launcher's exit code. It gets each signal once, through this process."""
    progress = RunProgress()

    def forward(number: int, _: object) -> None:
        progress.is_stopping = True
        launcher.send_signal(number)

    reports, their_end = os.pipe()
    signal.pthread_sigmask(signal.SIG_BLOCK, FORWARDED_SIGNALS)  # until there is a launcher to get them
    launcher = subprocess.Popen(
        [*command, f"--report-fd={their_end}"],
        env=variables | {"PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        pass_fds=[keep_open, their_end],
        start_new_session=True,
        preexec_fn=_tie_to_parent,
    )
    os.close(their_end)
    for number in FORWARDED_SIGNALS:
        signal.signal(number, forward)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, FORWARDED_SIGNALS)
    assert launcher.stdout is not None
    with launcher, Live(progress, console=(console := Console()), transient=True):
        for pipe, lines in _lines(launcher, [launcher.stdout.fileno(), reports]):
            if pipe == reports:
                progress.report = Report.model_validate_json(lines[-1])
            else:
                console.print(Text.from_ansi(b"\n".join(lines).decode(errors="replace")), soft_wrap=True)
    os.close(reports)
    return launcher.returncode if launcher.returncode >= 0 else 128 - launcher.returncode


def _time_left(progress: Progress) -> str:
    if progress.step_seconds is None or progress.step >= progress.steps:
        return ""
    return f"{duration(progress.step_seconds * (progress.steps - progress.step))} left"


def _tie_to_parent() -> None:
    """So that `kill -9` of the command ends the run, as it does when the command has become the launcher."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGHUP, signal.SIGQUIT})  # it unblocks the others
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def _lines(launcher: subprocess.Popen[bytes], pipes: list[int]) -> Iterator[tuple[int, list[bytes]]]:
    """Whole lines by pipe, until the launcher has ended: what it started may hold a pipe for longer."""
    unfinished, open_pipes = dict.fromkeys(pipes, b""), set(pipes)
    while open_pipes:
        has_ended = launcher.poll() is not None
        ready, _, _ = select.select(open_pipes, [], [], 0 if has_ended else POLL_SECONDS)
        if has_ended and not ready:
            break
        for pipe in ready:
            if not (chunk := os.read(pipe, 2**16)):
                open_pipes.remove(pipe)
            *whole, unfinished[pipe] = (unfinished[pipe] + chunk).split(b"\n")
            if whole:
                yield pipe, whole
    yield from ((pipe, [rest]) for pipe, rest in unfinished.items() if rest)
