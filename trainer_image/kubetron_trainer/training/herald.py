"""What rank 0 tells its launcher."""

import time
from collections import deque
from datetime import timedelta

from kubetron.report import Activity, Progress, now
from kubetron_trainer.assignment import Assignment, Link
from kubetron_trainer.checkpoints.position import Position

QUIET_SECONDS = 2
PACE_STEPS = 20
LONGEST_ETA_SECONDS = 100 * 365 * 86_400  # further dates overflow


class Herald:
    """Silent on the other ranks."""

    def __init__(self, assignment: Assignment, link: Link) -> None:
        self._link = link if assignment.rank == 0 else None
        self._training = assignment.recipe.training
        self._activity = Activity.STARTING
        self._step_seconds: deque[float] = deque(maxlen=PACE_STEPS)
        self._last_told = time.monotonic()

    def now_doing(self, activity: Activity) -> None:
        if self._link and activity != self._activity:
            self._link.tell(activity)
        self._activity = activity

    def warn(self, message: str) -> None:
        if self._link:
            self._link.warn(message)

    def stepped(self, position: Position, seconds: float) -> None:
        self._step_seconds.append(seconds)
        if time.monotonic() - self._last_told >= QUIET_SECONDS:
            self.reached(position)

    def reached(self, position: Position, test_loss: float | None = None) -> None:
        if not self._link:
            return
        training, speed, eta = self._training, None, None
        if self._step_seconds:
            pace = sum(self._step_seconds) / len(self._step_seconds)
            speed = training.global_batch_size * training.sequence_length / pace
            remaining = min(round(pace * (training.steps - position.step)), LONGEST_ETA_SECONDS)
            eta = now() + timedelta(seconds=remaining)
        self._link.tell(
            Progress(
                step=position.step,
                steps=training.steps,
                loss=position.loss,
                validation_loss=position.validation_loss,
                test_loss=test_loss,
                tokens_per_second=speed,
                eta=eta,
            )
        )
        self._last_told = time.monotonic()
