"""Breaks a machine for `kubetron doctor`. A test copies it to sitecustomize.py in a folder on PYTHONPATH.

DOCTOR_FAULTS lists names of FAULTS, each for every node, or as NAME@NODE for one.
"""

import fcntl
import os
import sys
import time
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path


def once_imported(name, change):
    """Megatron must not be imported before the trainer does so."""

    class Finder:
        @staticmethod
        def find_spec(wanted, path, target=None):
            if wanted != name:
                return None
            spec = PathFinder.find_spec(name, path)
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), change(module))
            return spec

    sys.meta_path.insert(0, Finder)


def locks_do_nothing():
    fcntl.flock = lambda *_: None


def mkdir_always_succeeds():
    """As on a bucket, where a folder is only a prefix."""
    mkdir = os.mkdir

    def lenient(*arguments, **options):
        with suppress(FileExistsError):
            mkdir(*arguments, **options)

    os.mkdir = lenient


def rename_copies():
    def copy(source, target):
        Path(target).write_bytes(Path(source).read_bytes())
        Path(source).unlink()

    os.replace = copy


def volume_is_its_own():
    from kubetron.recipe import pod_contract

    pod_contract.STORAGE_MOUNT = "/tmp/runs"


def slow_network():
    def change(module):
        all_reduce = module.dist.all_reduce
        module.dist.all_reduce = lambda *given, **named: time.sleep(0.3) or all_reduce(*given, **named)

    once_imported("kubetron_trainer.doctor.speeds", change)


def wrong_attention():
    def change(module):
        forward = module.CausalAttention.forward
        module.CausalAttention.forward = lambda *given, **named: 1.1 * forward(*given, **named)

    once_imported("kubetron_trainer.kernels.attention", change)


def frozen_rank():
    def change(module):
        if os.environ["LOCAL_RANK"] == "1":
            module.matrix_flops = lambda _: time.sleep(3600)

    once_imported("kubetron_trainer.doctor.speeds", change)


FAULTS = {
    "flock": locks_do_nothing,
    "mkdir": mkdir_always_succeeds,
    "rename": rename_copies,
    "unshared": volume_is_its_own,
    "network": slow_network,
    "attention": wrong_attention,
    "frozen": frozen_rank,
}

for fault in os.environ.get("DOCTOR_FAULTS", "").split():
    name, _, node = fault.partition("@")
    if node in ("", os.environ.get("KUBETRON_NODE_NAME")):
        FAULTS[name]()
