"""The bar of `kubetron run`, around a scripted launcher."""

import signal
import sys

import psutil

from kubetron.cli.runners.progress_bar import RunProgress
from kubetron.report import Identity, Progress, Report
from tests.support.terminal import CTRL_C, on_terminal
from tests.support.waiting import wait_for

WITH_BAR = """
import sys
from kubetron.cli.runners.progress_bar import run_with_bar
sys.exit(run_with_bar([sys.executable, "-c", sys.argv[1]], {}, keep_open=0))
"""
SLOW_TO_SAVE = """
import os, signal, sys, time
from kubetron.report import Identity, Progress, Report
def save(*_):
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.write(1, b"asked to save\\n")
signal.signal(signal.SIGINT, save)
signal.pthread_sigmask(signal.SIG_SETMASK, ())
report = Report(identity=Identity(uid="", hash="", attempt=0), progress=Progress(step=4, steps=10, loss=2.5))
os.write(int(sys.argv[1].removeprefix("--report-fd=")), report.model_dump_json().encode() + b"\\n")
print(f"pid {os.getpid()}.\\nstep  9/10  loss 1.0000  is only text")
time.sleep(60)
"""


def launcher(script):
    return on_terminal(sys.executable, "-c", WITH_BAR, script)


def drawn(recovering=False, **fields):
    bar, identity = RunProgress(), Identity(uid="", hash="", attempt=0)
    bar.report = Report(identity=identity, recovering=recovering, progress=Progress(steps=900, **fields))
    return bar.__rich__().step, bar.__rich__().remark


def test_the_time_left_is_from_the_pace_since_the_last_start():
    assert drawn(step=510, loss=2, step_seconds=2) == (510, "loss 2.0000  13 min left")
    assert drawn(step=510, loss=2, step_seconds=2, recovering=True) == (510, "loss 2.0000  starting again")
    assert drawn(step=500, loss=3) == (500, "loss 3.0000")
    assert drawn(step=502, step_seconds=1) == (502, "6 min 38 s left")
    assert drawn(step=900, loss=1, step_seconds=1) == (900, "loss 1.0000")


def test_every_line_and_the_exit_code_are_the_launchers():
    with launcher(r"import os; os.write(2, b'[/bold] :smile: \xff\nno newline'); exit(7)") as terminal:
        assert terminal.exit_code() == 7
    assert "[/bold] :smile: \ufffd\n" in terminal.text
    assert "no newline\n" in terminal.text


def test_ctrl_c_reaches_the_launcher_once_each_time():
    with launcher(SLOW_TO_SAVE) as terminal:
        terminal.wait_for("█+░+  4/10  40%  loss 2.5000")
        terminal.press(CTRL_C)
        terminal.wait_for("(?s)asked to save.*saving and stopping.*saving and stopping")
        assert terminal.process.poll() is None
        terminal.press(CTRL_C)
        assert terminal.exit_code() == 128 + signal.SIGINT


def test_the_launcher_does_not_outlive_a_killed_command():
    with launcher(SLOW_TO_SAVE) as terminal:
        child = psutil.Process(int(terminal.wait_for(r"pid (\d+)\.")[1]))
    wait_for(lambda: has_ended(child), 10)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
