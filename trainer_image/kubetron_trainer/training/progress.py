"""The heartbeats and the progress that a rank sends to its launcher."""

import time
from collections import deque
from datetime import timedelta
from pathlib import Path

from kubetron.report import Activity, Progress, now
from kubetron_trainer.contract import Exported, Heartbeat, LauncherChannel, WorkerContext, WorkerEvent
from kubetron_trainer.storage.train_state import TrainState
from kubetron_trainer.training.metrics import StepMetrics

REPORT_INTERVAL_SECONDS = 2  # between logged steps, each of which is reported too
HEARTBEAT_INTERVAL_SECONDS = 0.25  # the least between those within a step or an evaluation
LONG_STEP_SECONDS = 60  # between reports within a step or an evaluation
SPEED_WINDOW_STEPS = 20
LONGEST_ETA_SECONDS = 100 * 365 * 86_400  # further dates overflow


class WaitReporter:
    """A worker's channel, which also reports a wait for the hub or a store, and then what it interrupted."""

    def __init__(self, channel: LauncherChannel) -> None:
        self._channel, self._heartbeat = channel, Heartbeat(activity=Activity.STARTING)
        self._has_warned = False

    @property
    def stop_requested(self) -> bool:
        return self._channel.stop_requested

    def send(self, event: WorkerEvent) -> None:
        if isinstance(event, Heartbeat):
            self._heartbeat = event
        self._channel.send(event)

    def warn(self, message: str) -> None:
        self._channel.warn(message)

    def report_wait(self, reason: str | None) -> None:
        """None ends the wait."""
        activity = Activity.WAITING_TO_DOWNLOAD if reason else self._heartbeat.activity
        self._channel.send(self._heartbeat.model_copy(update={"activity": activity}))
        self._channel.send(activity)
        if reason and not self._has_warned:
            self._has_warned = True
            self.warn(f"a download has had to wait: {reason}")


class ProgressReporter:
    """Reports to the launcher: heartbeats from every rank, which show a stall, and all else from rank 0."""

    def __init__(self, ctx: WorkerContext, channel: LauncherChannel) -> None:
        self._channel, self._is_rank_0, self._steps = channel, ctx.rank == 0, ctx.recipe.training.steps
        self._state: TrainState | None = None
        self._activity = Activity.STARTING
        self._recent_steps: deque[tuple[float, int]] = deque(maxlen=SPEED_WINDOW_STEPS)  # seconds, tokens
        self._last_report = self._last_heartbeat = self._last_step = time.monotonic()
        self._gpu: str | None = None
        self._peak_memory_gib: float | None = None

    def begin(self, activity: Activity) -> None:
        """Starts that activity's deadline, unless the rank is at it already."""
        if activity == self._activity:
            return
        self._activity = activity
        self._send_heartbeat()
        if self._is_rank_0:
            self._channel.send(activity)

    def within_step(self) -> None:
        """Counts a micro-batch's pass as progress, so that no long step or evaluation is a stall."""
        moment = time.monotonic()
        if moment - self._last_heartbeat >= HEARTBEAT_INTERVAL_SECONDS:
            self._send_heartbeat()
        if self._state and moment - self._last_report >= LONG_STEP_SECONDS:  # alerts read the status's age
            self.report(self._state, seconds_since_step=round(moment - self._last_step))

    def after_step(self, state: TrainState, metrics: StepMetrics, gpu: str | None) -> None:
        """Sends a heartbeat, and the progress too if none has been sent lately."""
        assert metrics.step_seconds is not None
        self._recent_steps.append((metrics.step_seconds, metrics.step_tokens))
        self._gpu, self._peak_memory_gib = gpu, metrics.peak_memory_gib
        self._set_state(state)
        if time.monotonic() - self._last_report >= REPORT_INTERVAL_SECONDS:
            self.report(state)

    def report(
        self, state: TrainState, test_loss: float | None = None, seconds_since_step: int | None = None
    ) -> None:
        """Sends the progress at once."""
        self._set_state(state)
        if not self._is_rank_0:
            return
        step_seconds, tokens_per_second, eta = None, None, None
        if self._recent_steps:
            seconds, tokens = map(sum, zip(*self._recent_steps, strict=True))
            step_seconds, tokens_per_second = seconds / len(self._recent_steps), tokens / seconds
            remaining = min(round(step_seconds * (self._steps - state.step)), LONGEST_ETA_SECONDS)
            eta = now() + timedelta(seconds=remaining)
        self._channel.send(
            Progress(
                step=state.step,
                steps=self._steps,
                loss=state.loss,
                validation_loss=state.validation_loss,
                test_loss=test_loss,
                tokens_per_second=tokens_per_second,
                step_seconds=step_seconds,
                seconds_since_step=seconds_since_step,
                peak_memory_gib=self._peak_memory_gib,
                gpu=self._gpu,
                eta=eta,
            )
        )
        self._last_report = time.monotonic()

    def report_export(self, folder: Path) -> None:
        if self._is_rank_0:
            self._channel.send(Exported(folder))

    def warn(self, message: str) -> None:
        """Sends a warning that every rank has, once."""
        if self._is_rank_0:
            self._channel.warn(message)

    def _set_state(self, state: TrainState) -> None:
        before, self._state = self._state, state
        if before is None or before.step != state.step:
            self._last_step = time.monotonic()
            self._send_heartbeat()

    def _send_heartbeat(self) -> None:
        state, self._last_heartbeat = self._state, time.monotonic()
        step, seconds = (state.step, state.trained_seconds) if state else (None, 0)
        self._channel.send(Heartbeat(activity=self._activity, step=step, trained_seconds=seconds))
