"""What becomes of a loss or a gradient that is not finite. All ranks check the same values, and act alike."""

import math
from collections.abc import Callable
from typing import NoReturn

from kubetron.recipe.schema.training import Training
from kubetron_trainer.storage.train_state import TrainState
from kubetron_trainer.training.metrics import StepMetrics

MAX_SKIPPED_STEPS = 20  # in a row, not counting those after which fp16's loss scale could fall
ADVICE = "lower optimizer.lr, raise schedule.warmupSteps, or look at the data and the devices"


class NonFinitePolicy:
    """Decides whether a NaN, an overflow or a row of skipped steps fails the run, or only warns."""

    def __init__(
        self, training: Training, warn: Callable[[str], None], fail: Callable[[str], NoReturn]
    ) -> None:
        self._training, self._warn, self._fail = training, warn, fail
        self._skipped_in_a_row = 0
        self._has_warned = False

    def check_step(self, metrics: StepMetrics, *, scale_could_fall: bool) -> None:
        """Checks a step. An overflow is how fp16 finds its scale, and no fault while that can still fall."""
        if not metrics.is_finite and metrics.loss_scale is None:
            self._fail_or_warn(f"the loss or the gradient norm of step {metrics.step}")
        counts = metrics.skipped and not scale_could_fall
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if counts else 0
        if self._skipped_in_a_row < MAX_SKIPPED_STEPS:
            return
        steps = f"steps {metrics.step - MAX_SKIPPED_STEPS + 1} to {metrics.step}"
        if metrics.loss_scale is None:
            self._fail(f"{steps} were all skipped for their gradients; {ADVICE}")
        self._fail(
            f"{steps} all overflowed at the lowest loss scale, {metrics.loss_scale:g}; "
            f"use training.precision bf16, lower training.lossScale.minimum, {ADVICE}"
        )

    def check_loss(self, loss: float, subject: str) -> None:
        """Checks the loss of an evaluation, which `subject` names in the message."""
        if not math.isfinite(loss):
            self._fail_or_warn(subject)

    def check_last_step(self, state: TrainState) -> None:
        """Fails a run that has come to its end with the weights that it began with."""
        if not state.is_untrained:
            return
        subject = "every update was skipped, so nothing was trained"
        if state.loss_scale is None:
            self._fail(f"{subject}: the gradients were too large; {ADVICE}")
        self._fail(
            f"{subject}: fp16 overflowed, and its loss scale was still {state.loss_scale.scale:g}; "
            "use training.precision bf16, lower training.lossScale.initial, or raise training.steps"
        )

    def _fail_or_warn(self, subject: str) -> None:
        if self._training.check_nan:
            self._fail(f"{subject} is not finite; {ADVICE}")
        if not self._has_warned:
            self._warn(
                f"{subject} is not finite, and training.checkNan is off; "
                "metrics.jsonl marks each step whose update is skipped"
            )
        self._has_warned = True
