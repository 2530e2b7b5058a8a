"""The device of a worker: a GPU and the cores near it, or the CPU.

This runs before Megatron is imported, and must set variables before torch is, so its imports are late.
"""

import os
import sys
import warnings
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING

from kubetron.report import Cause
from kubetron_trainer.contract import WorkerContext
from kubetron_trainer.errors import TrainingError

if TYPE_CHECKING:
    import torch

# Megatron takes its optimizer and gradient kernels from these whenever they import, whatever the device.
GPU_LIBRARIES = ("transformer_engine", "apex", "amp_C", "flash_attn")
MIN_DRIVER = 580  # the first for CUDA 13, on which the image is built
MIN_CORES_PER_WORKER = 2  # a container may have been given most of its cores on another socket


def select_device(ctx: WorkerContext) -> "torch.device":
    """Makes the device that the recipe asks for this rank's current one, and returns it."""
    resources = ctx.recipe.resources
    if not resources.on_gpu:
        stay_on_cpu()
    import torch

    if not resources.on_gpu:
        return torch.device("cpu")
    found = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if found < resources.devices_per_node:
        fix = (
            "lower resources.devicesPerNode"
            if found
            else f"check that the node has driver {MIN_DRIVER} or later, which the default image needs, "
            "and that the pod gets its GPUs, or set resources.device: cpu to try without one"
        )
        raise TrainingError(
            Cause.NO_DEVICE,
            f"a node's GPUs should number {resources.devices_per_node}, and torch finds {found}; {fix}",
        )
    torch.cuda.set_device(ctx.local_rank)
    return torch.device("cuda", ctx.local_rank)


def bind_to_numa_node(device: "torch.device") -> None:
    """Keeps all of this worker's threads on the cores nearest to its GPU."""
    if device.type != "cuda":
        return
    from kubetron_trainer.compat import pytorch

    # It is only a speed-up, and virtual machines often hide their topology.
    with suppress(OSError, RuntimeError, ValueError, AttributeError, TypeError):
        cores = pytorch.numa_cores(device.index)
        if len(cores) >= MIN_CORES_PER_WORKER * int(os.environ["LOCAL_WORLD_SIZE"]):
            pytorch.bind_all_threads(cores)


def hide_libraries(*names: str) -> None:
    """Makes the imports of these fail, and that of nvidia-resiliency-ext.

    Kubetron uses no part of that one, and Megatron's import fails where an old release is installed.
    """
    for name in (*names, "nvidia_resiliency_ext"):
        sys.modules[name] = None  # type: ignore[assignment]  # Python's way to make an import fail


@cache
def stay_on_cpu() -> None:
    """Commits this process to the CPU, even on a machine with a GPU."""
    if "megatron.core" in sys.modules:
        raise RuntimeError("megatron.core was imported before the CPU adaptation")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    warnings.filterwarnings("ignore", ".* CUDA_DEVICE_MAX_CONNECTIONS to 1")
    _use_batch_scheduling()
    hide_libraries(*GPU_LIBRARIES)

    from kubetron_trainer.compat import cpu

    cpu.adapt_torch()


def _use_batch_scheduling() -> None:
    """A gloo thread that wakes and preempts a lock's holder then spins on that lock."""
    with suppress(AttributeError, OSError):  # not Linux, or not allowed
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
