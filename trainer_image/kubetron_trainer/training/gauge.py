"""The most memory that a rank has used, which the status shows beside the planner's figure."""

import resource
import sys

import torch

from kubetron_trainer.distributed import World

RSS_UNIT = 1 if sys.platform == "darwin" else 1024


def gpu_name(world: World) -> str | None:
    return torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else None


def peak_gib_in_own_slot(world: World) -> torch.Tensor:
    """A slot for each rank, so that a sum over the ranks gathers them."""
    if world.device.type == "cuda":
        peak = torch.cuda.max_memory_allocated(world.device)
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * RSS_UNIT
    slots = torch.zeros(world.size, dtype=torch.float64, device=world.device)
    slots[world.rank].fill_(peak / 2**30)
    return slots
