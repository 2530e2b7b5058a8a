"""The first process of the doctor's pod.

The checks run in a child. This process only waits, so that it can remove their files whatever becomes of
them.
"""

import argparse
import errno
import os
import shutil
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil

from kubetron.measurements import STAGE_SECONDS, as_line
from kubetron.recipe.launch import Launch
from kubetron_trainer.doctor.examination import Examination
from kubetron_trainer.launcher.config import LauncherConfig

STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
REMOVAL_SECONDS = 10


def main() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, {*STOP_SIGNALS, signal.SIGCHLD})
    parser = argparse.ArgumentParser(prog="python -m kubetron_trainer.doctor")
    parser.add_argument("launch", type=Path, help="a frozen recipe, which gives the devices and the folder")
    parser.add_argument("--output", type=Path, help="check this machine, in this new folder")
    parser.add_argument("--every-gpu", action="store_true", help="whatever the recipe's devicesPerNode")
    arguments = parser.parse_args()
    launch = Launch.parse(arguments.launch.read_text(encoding="utf-8"))
    config = (
        LauncherConfig.standalone(launch, arguments.output)
        if arguments.output
        else LauncherConfig.in_pod(launch)
    )
    folder = config.run_dir.path
    if not (child := os.fork()):
        os.setsid()  # a terminal's Ctrl-C is for the parent
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        Examination(config, every_gpu=arguments.every_gpu).run()
        os._exit(0)  # a thread may be stuck on the volume
    new_parent = None if _exists(folder.parent) else folder.parent
    exit_code = _wait_for(child)
    _kill_descendants()
    ending = {"error": f"the checks died with code {exit_code} on {config.node}"} if exit_code else {}
    files_left = _remove(folder, new_parent)
    with suppress(OSError):
        print(as_line(**ending, is_over=True, files_left=files_left), flush=True)
    if config.is_pod and exit_code is not None:
        # Until the command deletes the recipe: a pod that ends sooner would make it a failed run.
        signal.sigtimedwait(STOP_SIGNALS, STAGE_SECONDS)


def _wait_for(child: int) -> int | None:
    """The child's exit code, or None if this process is asked to stop first."""
    while signal.sigwait({*STOP_SIGNALS, signal.SIGCHLD}) == signal.SIGCHLD:
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)
    return None


def _kill_descendants() -> None:
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            process.kill()


def _exists(path: Path) -> bool:
    """Unlike `Path.exists`, it does not raise for a volume that may not be read."""
    return os.access(path, os.F_OK)


def _remove(folder: Path, new_parent: Path | None) -> str | None:
    """Removes the folder, or returns why it cannot. The other pods do so too, or write a last file."""
    deadline = time.monotonic() + REMOVAL_SECONDS
    while _exists(folder):
        try:
            shutil.rmtree(folder)
        except OSError as error:
            is_race = error.errno in (errno.ENOENT, errno.ENOTEMPTY, errno.ESTALE, errno.EBUSY)
            if not is_race or time.monotonic() > deadline:
                return f"{folder}: {error.strerror}"
            time.sleep(0.1)
    if new_parent:
        with suppress(OSError):  # a run may have begun in it
            new_parent.rmdir()
    return None
