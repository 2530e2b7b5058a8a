"""What a step measured, over all ranks.

What a step measured, over all ranks. It rides on their agreement, and so adds no wait of its own.

The most memory that a rank has used, which the status shows beside the planner's figure.
"""

import resource
import sys
from typing import NamedTuple

import torch

from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.distributed import Communicator, StepFlags
from kubetron_trainer.models.aux_losses import auxiliary_losses
from kubetron_trainer.training.engine import LossSum, StepResult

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
    comm: Communicator, recipe: Recipe, update: StepResult, mine: StepFlags
) -> tuple[StepFlags, Measures]:
    norm = update.grad_norm
    tally, (total, tokens, grad_norm, spoiled, *rest) = comm.sum_with(
        mine,
        *update.loss,
        norm if comm.is_rank_0 else torch.zeros_like(norm),
        ~norm.isfinite(),
        peak_gib_in_own_slot(comm),
        *update.auxiliary_sums,
    )
    peaks, auxiliary = rest[: comm.size], auxiliary_losses(recipe, rest[comm.size :])
    return tally, Measures(_mean(total, tokens), grad_norm, spoiled > 0, auxiliary, max(peaks))


def agree_on_loss(comm: Communicator, mine: LossSum) -> float:
    _, (total, tokens) = comm.sum_with(StepFlags(), *mine)
    return _mean(total, tokens)


def _mean(total: float, tokens: float) -> float:
    return total / max(tokens, 1)


def gpu_name(comm: Communicator) -> str | None:
    return torch.cuda.get_device_name(comm.device) if comm.device.type == "cuda" else None


def peak_gib_in_own_slot(comm: Communicator) -> torch.Tensor:
    """A slot for each rank, so that a sum over the ranks gathers them."""
    if comm.device.type == "cuda":
        peak = torch.cuda.max_memory_allocated(comm.device)
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * RSS_UNIT
    slots = torch.zeros(comm.size, dtype=torch.float64, device=comm.device)
    slots[comm.rank].fill_(peak / 2**30)
    return slots
