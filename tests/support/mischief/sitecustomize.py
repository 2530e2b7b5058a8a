"""Runs inside a trainer's pods, from PYTHONPATH, and does what the files beside it say.

pace          the seconds to sleep before each step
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

ORDERS = Path(__file__).parent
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


def read_order(name):
    with suppress(FileNotFoundError):
        return (ORDERS / name).read_text()
    return ""


def misbehave():
    name = f"rank-{os.environ['RANK']}"
    time.sleep(float(read_order("pace") or 0))
    if fault := read_order(name):
        (ORDERS / name).unlink()
    if fault := fault or read_order(f"always-{name}"):
        FAULTS[fault]()


def freeze_on_order():
    """As a deadlock would. No process inside a container can send SIGSTOP to its first one."""
    while (ORDERS / "launcher").exists():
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
            train = module.Engine.train
            module.Engine.train = lambda *arguments: misbehave() or train(*arguments)

        spec.loader.exec_module = execute_and_wrap
        return spec


sys.meta_path.insert(0, EngineFinder)
if os.getpid() == 1 and (ORDERS / "launcher").exists():
    threading.Thread(target=freeze_on_order, daemon=True).start()
while (ORDERS / f"hold-pod-{os.environ.get('KUBETRON_NODE_RANK')}").exists():
    time.sleep(0.2)
