"""Takes the device that the recipe asks for. It runs before Megatron is imported, and so imports late."""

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
GPU_LIBRARIES = ("transformer_engine", "apex", "amp_C", "flash_attn", "nvidia_resiliency_ext")


def claim_device(ctx: WorkerContext) -> "torch.device":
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
            else "check the node's driver and the image, or set resources.device: cpu to try without one"
        )
        raise TrainingError(
            Cause.NO_DEVICE,
            f"resources asks for {resources.devices_per_node} GPU(s) a node, and torch finds {found}; {fix}",
        )
    torch.cuda.set_device(ctx.local_rank)
    return torch.device("cuda", ctx.local_rank)


@cache
def stay_on_cpu() -> None:
    """Commits this process to the CPU, even on a machine with a GPU."""
    if "megatron.core" in sys.modules:
        raise RuntimeError("megatron.core was imported before the CPU adaptation")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    warnings.filterwarnings("ignore", ".* CUDA_DEVICE_MAX_CONNECTIONS to 1")
    _stop_preempting()
    for library in GPU_LIBRARIES:
        sys.modules[library] = None  # type: ignore[assignment]  # Python's way to make an import fail

    from kubetron_trainer.compat import cpu

    cpu.adapt_torch()
    cpu.adapt_fsdp()
    cpu.adapt_gloo()


def _stop_preempting() -> None:
    """A gloo thread that wakes and preempts a lock's holder then spins on that lock."""
    with suppress(AttributeError, OSError):  # not Linux, or not allowed
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
