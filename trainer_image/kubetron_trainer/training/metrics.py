"""What a step measured, over all ranks.

What a step measured, over all ranks. It rides on their agreement, and so adds no wait of its own.

The most memory that a rank has used, which the status shows beside the planner's figure.
"""

import resource
import sys
from typing import NamedTuple

import torch

from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.distributed import StepFlags, World
from kubetron_trainer.models.aux_losses import auxiliary_losses
from kubetron_trainer.training.engine import Loss, Update

RSS_UNIT = 1 if sys.platform == "darwin" else 1024


class Measures(NamedTuple):
    loss: float
    grad_norm: float
    is_spoiled: bool
    """Whether any rank's gradient norm is not finite."""
    auxiliary_losses: dict[str, float]
    peak_memory_gib: float
    """Of the fullest rank."""


def agree_on_step(
    world: World, recipe: Recipe, update: Update, mine: StepFlags
) -> tuple[StepFlags, Measures]:
    norm = update.grad_norm
    tally, (total, tokens, grad_norm, spoiled, *rest) = world.sum_with(
        mine,
        *update.loss,
        norm if world.is_rank_0 else torch.zeros_like(norm),
        ~norm.isfinite(),
        peak_gib_in_own_slot(world),
        *update.auxiliary_sums,
    )
    peaks, auxiliary = rest[: world.size], auxiliary_losses(recipe, rest[world.size :])
    return tally, Measures(_mean(total, tokens), grad_norm, spoiled > 0, auxiliary, max(peaks))


def agree_on_loss(world: World, mine: Loss) -> float:
    _, (total, tokens) = world.sum_with(StepFlags(), *mine)
    return _mean(total, tokens)


def _mean(total: float, tokens: float) -> float:
    return total / max(tokens, 1)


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
