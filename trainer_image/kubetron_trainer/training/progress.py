"""What a rank tells its launcher."""

import time
from collections import deque
from datetime import timedelta
from pathlib import Path

from kubetron.report import Activity, Progress, now
from kubetron_trainer.contract import Exported, Heartbeat, LauncherChannel, WorkerContext
from kubetron_trainer.storage.checkpoint_store import TrainState

QUIET_SECONDS = 2
PACE_STEPS = 20
LONGEST_ETA_SECONDS = 100 * 365 * 86_400  # further dates overflow


class ProgressReporter:
    """Every rank tells its pulse, by which a stall is found. Only rank 0 tells the rest."""

    def __init__(self, ctx: WorkerContext, channel: LauncherChannel) -> None:
        self._channel = channel if ctx.rank == 0 else None
        self._tell_pulse = channel.send
        self._position: TrainState | None = None
        self._training = ctx.recipe.training
        self._activity = Activity.STARTING
        self._recent: deque[tuple[float, int]] = deque(maxlen=PACE_STEPS)
        self._last_told = time.monotonic()
        self._gpu: str | None = None
        self._peak_gib: float | None = None

    def now_doing(self, activity: Activity) -> None:
        """Starts that activity's deadline."""
        if activity == self._activity:
            return
        self._activity = activity
        self._pulse()
        if self._channel:
            self._channel.send(activity)

    def exported(self, folder: Path) -> None:
        if self._channel:
            self._channel.send(Exported(folder))

    def warn(self, message: str) -> None:
        if self._channel:
            self._channel.warn(message)

    def gauged(self, gpu: str | None, peak_gib: float | None) -> None:
        self._gpu, self._peak_gib = gpu, peak_gib

    def stepped(self, position: TrainState, seconds: float, tokens: int) -> None:
        self._recent.append((seconds, tokens))
        self._stand_at(position)
        if time.monotonic() - self._last_told >= QUIET_SECONDS:
            self.reached(position)

    def reached(self, position: TrainState, test_loss: float | None = None) -> None:
        self._stand_at(position)
        if not self._channel:
            return
        training, pace, speed, eta = self._training, None, None, None
        if self._recent:
            seconds, tokens = map(sum, zip(*self._recent, strict=True))
            pace, speed = seconds / len(self._recent), tokens / seconds
            remaining = min(round(pace * (training.steps - position.step)), LONGEST_ETA_SECONDS)
            eta = now() + timedelta(seconds=remaining)
        self._channel.send(
            Progress(
                step=position.step,
                steps=training.steps,
                loss=position.loss,
                validation_loss=position.validation_loss,
                test_loss=test_loss,
                tokens_per_second=speed,
                step_seconds=pace,
                peak_memory_gib=self._peak_gib,
                gpu=self._gpu,
                eta=eta,
            )
        )
        self._last_told = time.monotonic()

    def _stand_at(self, position: TrainState) -> None:
        before, self._position = self._position, position
        if before is None or before.step != position.step:
            self._pulse()

    def _pulse(self) -> None:
        at = self._position
        step, seconds = (at.step, at.trained_seconds) if at else (None, 0)
        self._tell_pulse(Heartbeat(activity=self._activity, step=step, trained_seconds=seconds))
