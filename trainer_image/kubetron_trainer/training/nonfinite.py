"""What becomes of a loss or a gradient that is not finite. All ranks judge the same values alike."""

import math
from collections.abc import Callable
from typing import NoReturn

from kubetron.recipe.schema.training import Training
from kubetron_trainer.storage.checkpoint_store import TrainState
from kubetron_trainer.training.engine import StepResult

PATIENCE_STEPS = 20
ADVICE = "lower optimizer.lr, raise schedule.warmupSteps, or look at the data and the devices"


class NonFinitePolicy:
    def __init__(
        self, training: Training, warn: Callable[[str], None], fail: Callable[[str], NoReturn]
    ) -> None:
        self._training, self._warn, self._fail = training, warn, fail
        self._hopeless_steps = 0
        self._has_warned = False

    def judge_step(self, step: int, update: StepResult, *, is_finite: bool) -> None:
        """An overflow is how fp16 finds its scale, and no fault while the scale can still fall."""
        if not is_finite and update.loss_scale is None:
            self._object(f"the loss or the gradient norm of step {step}")
        is_hopeless = update.is_skipped and not update.scale_could_fall
        self._hopeless_steps = self._hopeless_steps + 1 if is_hopeless else 0
        if self._hopeless_steps < PATIENCE_STEPS:
            return
        steps = f"steps {step - PATIENCE_STEPS + 1} to {step}"
        if update.loss_scale is None:
            self._fail(f"{steps} were all skipped for their gradients; {ADVICE}")
        self._fail(
            f"{steps} all overflowed at the lowest loss scale, {update.loss_scale:g}; "
            f"use training.precision bf16, lower training.lossScale.minimum, {ADVICE}"
        )

    def judge_run(self, position: TrainState) -> None:
        if position.skipped_steps == position.step:
            self._warn("every step was skipped, so the weights are the initial ones; see metrics.jsonl")

    def judge_loss(self, loss: float, subject: str) -> float | None:
        if not math.isfinite(loss):
            self._object(subject)
        return finite(loss)

    def _object(self, subject: str) -> None:
        if self._training.check_nan:
            self._fail(f"{subject} is not finite; {ADVICE}")
        if not self._has_warned:
            self._warn(
                f"{subject} is not finite, and training.checkNan is off; "
                "metrics.jsonl marks each step whose update is skipped"
            )
        self._has_warned = True


def finite(value: float) -> float | None:
    """JSON has no other numbers."""
    return value if math.isfinite(value) else None
