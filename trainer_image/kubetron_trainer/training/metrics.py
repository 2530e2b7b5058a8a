"""What a step measured over all ranks, in the one record that every logger is fed.

The measurements travel in the all-reduce of the step's flags, and so add no wait of their own.
"""

import math
import resource
import sys
from typing import Literal

import torch
from pydantic import ConfigDict, Field

from kubetron.planning.time import measured_mfu
from kubetron.recipe.schema.spec import Recipe
from kubetron.report import Record
from kubetron_trainer.distributed import Communicator, StepFlags
from kubetron_trainer.models.aux_losses import auxiliary_losses
from kubetron_trainer.training.engine import LossSum, StepResult

RSS_UNIT = 1 if sys.platform == "darwin" else 1024


class StepMetrics(Record):
    """The metrics of one step, the same on all ranks but for its time. Its dump is a line of metrics.jsonl.

    A value that is not finite is None, and left out. The extra keys are the model's auxiliary losses.
    """

    model_config = ConfigDict(extra="allow")

    step: int
    loss: float | None = None
    grad_norm: float | None = None
    lr: float | None = None
    loss_scale: float | None = None
    skipped: Literal[True] | None = None
    tokens: int | None = None
    """Trained so far."""
    step_seconds: float | None = None
    tokens_per_second: float | None = None
    mfu: float | None = None
    peak_gpu_gib: float | None = Field(default=None, alias="peakMemoryGiB")
    validation_loss: float | None = None
    test_loss: float | None = None

    step_tokens: int = Field(default=0, exclude=True)
    peak_memory_gib: float | None = Field(default=None, exclude=True)
    """The most that any rank has used, which the status shows beside the planner's figure."""
    is_finite: bool = Field(default=True, exclude=True)
    """Whether the loss and every rank's gradient norm are."""


def reduce_step(
    comm: Communicator, recipe: Recipe, step: int, result: StepResult, flags: StepFlags, batch_tokens: int
) -> tuple[StepMetrics, StepFlags]:
    """Sums each rank's result and flags. This is the step's one wait for the device.

    `batch_tokens` are those of the global batch, judged by this rank's share of it.
    """
    norm = result.grad_norm
    flags, (total, tokens, grad_norm, nonfinite_norms, judged_tokens, *rest) = comm.sum_with(
        flags,
        *result.loss,
        norm if comm.is_rank_0 else torch.zeros_like(norm),
        ~norm.isfinite(),
        torch.full((), batch_tokens, dtype=torch.float64, device=comm.device),
        _peak_gib_by_rank(comm),
        *result.auxiliary_sums,
    )
    peaks, auxiliary = rest[: comm.size], auxiliary_losses(recipe, rest[comm.size :])
    loss = finite_or_none(_mean(total, tokens))
    metrics = StepMetrics(
        step=step,
        loss=loss,
        grad_norm=finite_or_none(grad_norm),
        lr=result.lr,
        loss_scale=result.loss_scale,
        skipped=result.is_skipped or None,
        step_tokens=round(judged_tokens / comm.size),
        peak_memory_gib=max(peaks),
        is_finite=loss is not None and nonfinite_norms == 0,
        **{name: finite_or_none(value) for name, value in auxiliary.items()},
    )
    return metrics, flags


def with_speed(metrics: StepMetrics, recipe: Recipe, seconds: float, gpu: str | None) -> StepMetrics:
    """Adds what follows from the step's time. `gpu` is the driver's name for the device, if it is one."""
    rate = metrics.step_tokens / seconds
    on_gpu = {"mfu": measured_mfu(recipe, gpu, rate), "peak_gpu_gib": metrics.peak_memory_gib} if gpu else {}
    return metrics.model_copy(update={"step_seconds": seconds, "tokens_per_second": rate, **on_gpu})


def reduce_loss(comm: Communicator, loss: LossSum) -> float:
    """Returns the mean over the tokens of all ranks."""
    _, (total, tokens) = comm.sum_with(StepFlags(), *loss)
    return _mean(total, tokens)


def finite_or_none(value: float) -> float | None:
    """Returns None for infinity and NaN, which JSON cannot hold."""
    return value if math.isfinite(value) else None


def _mean(total: float, tokens: float) -> float:
    return total / max(tokens, 1)


def _peak_gib_by_rank(comm: Communicator) -> torch.Tensor:
    """Zero but at this rank's index, so that a sum over the ranks gathers them."""
    if comm.device.type == "cuda":
        peak = torch.cuda.max_memory_allocated(comm.device)
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * RSS_UNIT
    peaks = torch.zeros(comm.size, dtype=torch.float64, device=comm.device)
    peaks[comm.rank].fill_(peak / 2**30)
    return peaks
