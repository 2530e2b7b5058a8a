"""Runs inside a trainer's pods, from PYTHONPATH, and does what the files beside it say.

step-delay    the seconds to sleep before each step
rank-N        a fault for that rank's next step, one of FAULTS. It is removed once it has struck
always-rank-N the same, for every step
hold-pod-N    while it exists, that pod's launcher does not start
launcher      if it exists at the launcher's start, the launcher freezes once it is removed
"""

import ctypes
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path

FOLDER = Path(__file__).parent
ENGINE = "kubetron_trainer.training.engine"


def hang_and_log():
    while True:
        print("still here", flush=True)
        time.sleep(0.5)


def raise_an_error():
    raise RuntimeError("an uncorrectable ECC error")


def allocate_too_much():
    sys.modules["torch"].empty(2**50)


FAULTS = {
    "hang": hang_and_log,
    "raise": raise_an_error,
    "exit 137": lambda: os._exit(137),
    "out of memory": allocate_too_much,
}


def read_file(name):
    with suppress(FileNotFoundError):
        return (FOLDER / name).read_text()
    return ""


def before_step():
    name = f"rank-{os.environ['RANK']}"
    time.sleep(float(read_file("step-delay") or 0))
    if fault := read_file(name):
        (FOLDER / name).unlink()
    if fault := fault or read_file(f"always-{name}"):
        FAULTS[fault]()


def freeze_once_released():
    """As a deadlock would. No process inside a container can send SIGSTOP to its first one."""
    while (FOLDER / "launcher").exists():
        time.sleep(0.2)
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    ctypes.PyDLL(None).sleep(3600)  # PyDLL keeps the GIL


class EngineFinder:
    """Wraps the engine's step when the trainer imports it: Megatron must not be imported any earlier."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name != ENGINE:
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_wrap(module):
            execute(module)
            from unittest.mock import patch  # late, so that the launcher does not pay for it

            train = module.Engine.train
            patch.object(module.Engine, "train", lambda *given: before_step() or train(*given)).start()

        spec.loader.exec_module = execute_and_wrap
        return spec


def require_module(name):
    """Without importing it. Python only prints an ordinary error of this file, and goes on."""
    folders = None
    for part in name.split("."):
        if not (spec := PathFinder.find_spec(part, folders)):
            sys.exit(f"{__file__} cannot inject faults: there is no module {name}")
        folders = spec.submodule_search_locations


require_module(ENGINE)
sys.meta_path.insert(0, EngineFinder)
if os.getpid() == 1 and (FOLDER / "launcher").exists():
    threading.Thread(target=freeze_once_released, daemon=True).start()
while (FOLDER / f"hold-pod-{os.environ.get('KUBETRON_NODE_RANK')}").exists():
    time.sleep(0.2)
