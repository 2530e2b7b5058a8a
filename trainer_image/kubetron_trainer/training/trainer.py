"""The training loop: steps, evaluations, logs, saves, and a stop on request.

Every branch in it depends only on values that all ranks share, so all make the same collectives.
"""

import gc
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NoReturn

import torch

from kubetron.recipe.schema.spec import Recipe
from kubetron.report import Activity, Cause
from kubetron_trainer.checkpoints.save import CheckpointSaver
from kubetron_trainer.contract import LauncherChannel, WorkerContext
from kubetron_trainer.data.loader import MicroBatch
from kubetron_trainer.data.types import Dataset, Splits
from kubetron_trainer.data_formats import open_loader
from kubetron_trainer.distributed import Communicator, StepFlags
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.storage.train_state import TrainState, UpdateCount
from kubetron_trainer.training.divergence import DivergenceDetector, has_diverged
from kubetron_trainer.training.engine import Engine
from kubetron_trainer.training.keeper import CheckpointKeeper
from kubetron_trainer.training.loggers import MetricsWriter
from kubetron_trainer.training.metrics import (
    StepMetrics,
    finite_or_none,
    reduce_loss,
    reduce_step,
    with_speed,
)
from kubetron_trainer.training.nonfinite import ADVICE, NonFinitePolicy
from kubetron_trainer.training.progress import ProgressReporter
from kubetron_trainer.training.stragglers import StragglerDetector

SHORT_EVALUATION_SECONDS = 10  # an evaluation that takes no longer is finished even if a stop is requested


class Trainer:
    """Trains from a `TrainState` to the recipe's last step, or until a rank is asked to stop."""

    def __init__(
        self,
        ctx: WorkerContext,
        channel: LauncherChannel,
        comm: Communicator,
        progress: ProgressReporter,
        engine: Engine,
        splits: Splits,
        state: TrainState,
    ) -> None:
        self._channel, self._comm, self._progress = channel, comm, progress
        self._engine, self._splits, self._state = engine, splits, state
        self._recipe = recipe = ctx.recipe
        self._loader = open_loader(splits.train, recipe, comm.device)
        self._saver = CheckpointSaver(ctx, channel, comm, engine.chunks, engine.optimizer)
        self._nonfinite = NonFinitePolicy(recipe.training, progress.warn, self._fail)
        self._keeper = CheckpointKeeper(ctx, comm)
        self._detector = DivergenceDetector(recipe, state.data_order)
        self._stragglers = StragglerDetector(comm, engine.chunks, channel.warn)
        self._gpu = torch.cuda.get_device_name(comm.device) if comm.device.type == "cuda" else None
        self._metrics = MetricsWriter(ctx, state.step + 1)

    def run(self) -> bool:
        """Returns whether the run reached its last step."""
        try:
            if self._recipe.recovery.ignores_divergence:
                self._update_state(loss_trend=None)
                self._keeper.forgive_newest()
            if finished := self._state.step >= self._recipe.training.steps:
                self._check_health(is_last=True)
            finished = finished or self._train()
            if finished and self._splits.test and self._recipe.evaluation.test_batches:
                self._test(self._splits.test)
        finally:
            self._metrics.wait()
        self._metrics.close()
        return finished

    def _train(self) -> bool:
        recipe = self._recipe
        validation = self._splits.validation if recipe.evaluation.every_steps else None
        if recipe.training.gc_every_steps:
            gc.disable()  # a rank that collects on its own holds up all the others
        while True:
            metrics, flags = self._step()
            step, is_last = metrics.step, metrics.step == recipe.training.steps
            self._check_health(is_last=is_last, metrics=metrics)
            is_stopping = flags.stop_requests > 0 and not is_last
            evaluates = validation is not None and (is_last or _is_due(step, recipe.evaluation.every_steps))
            if validation and evaluates:
                is_stopping = self._validate_or_stop(validation, metrics, is_stopping=is_stopping)
                loss = self._state.score("validationLoss")
                metrics = metrics.model_copy(update={"validation_loss": loss})
            if evaluates or is_last or metrics.skipped or _is_due(step, recipe.logging.every_steps):
                self._log(metrics)
            if is_last or is_stopping:
                break
            saves = flags.saves_overdue or _is_due(step, recipe.checkpoint.every_steps)
            if saves or (evaluates and self._is_among_best()):
                self._save(wait=not recipe.checkpoint.async_)
            elif not flags.saves_writing:
                self._finish_saving()
            self._keeper.prune_once_healthy(self._state)

        self._progress.report(self._state)
        if not (is_stopping and evaluates):
            self._save(wait=True)
        self._keeper.wait()
        return is_last

    def _step(self) -> tuple[StepMetrics, StepFlags]:
        self._metrics.raise_failure()
        self._keeper.raise_failure()
        self._saver.ensure_on_time()
        self._progress.begin(Activity.TRAINING)
        started, before, step = time.perf_counter(), self._state, self._state.step + 1
        result = self._engine.train(step, self._loader.starting_at(before.samples))
        flags = StepFlags(self._channel.stop_requested, self._saver.is_overdue, self._saver.is_writing)
        tokens = self._loader.tokens_in(before.samples)
        metrics, flags = reduce_step(self._comm, self._recipe, step, result, flags, tokens)
        # First, since even a step that fails may vouch for the one before.
        if not self._recipe.recovery.ignores_divergence:
            self._update_state(loss_trend=self._detector.after_step(before.loss_trend, step, metrics.loss))
        self._nonfinite.check_step(metrics, scale_could_fall=result.scale_could_fall)
        if _is_due(step, self._recipe.training.gc_every_steps):
            gc.collect()
        seconds = time.perf_counter() - started
        metrics = with_speed(metrics, self._recipe, seconds, self._gpu)
        metrics = metrics.model_copy(update={"tokens": (before.tokens or 0) + metrics.step_tokens})
        applied, skipped = before.own_updates.applied, before.own_updates.skipped
        is_applied = not result.is_skipped and result.lr > 0
        self._update_state(
            step=step,
            updates=UpdateCount(applied=applied + is_applied, skipped=skipped + result.is_skipped),
            skipped_steps=before.skipped_steps + result.is_skipped,
            samples=before.samples + self._recipe.training.global_batch_size,
            tokens=metrics.tokens,
            trained_seconds=before.trained_seconds + seconds,
            loss_scale=self._engine.scaler.state if self._engine.scaler else None,
            loss=metrics.loss,
        )
        self._progress.after_step(self._state, metrics, self._gpu)
        self._stragglers.after_step(step)
        return metrics, flags

    def _check_health(self, *, is_last: bool, metrics: StepMetrics | None = None) -> None:
        """Fails a run that has diverged, or that ends untrained. `metrics` are of a step just made."""
        state, trend = self._state, self._state.loss_trend
        is_untrained = is_last and state.is_untrained
        is_diverged = trend is not None and has_diverged(trend, is_last_step=is_last)
        if metrics and (is_untrained or is_diverged):
            self._log(metrics)
        if is_untrained:
            self._nonfinite.check_last_step(state)
        if trend and is_diverged:
            if metrics:
                self._save(wait=False)  # for `onDivergence: ignore` to go on from
            self._fail(
                f"the loss diverged at step {trend.suspect_step}, from about {trend.mean:.3g}, and was "
                f"{trend.last:.3g} at step {state.step}; {ADVICE} (recovery.onDivergence ignore trains on)",
                Cause.DIVERGED,
            )
        if trend and is_last and not trend.suspicion:  # no later step will vouch for this one
            self._update_state(loss_trend=trend.model_copy(update={"healthy_step": state.step}))

    def _validate_or_stop(self, samples: Dataset, metrics: StepMetrics, *, is_stopping: bool) -> bool:
        """Validates, and returns whether a stop was requested before or meanwhile, for which it has saved.

        The save comes first, since the grace period may be too short for both.
        """
        if not is_stopping and self._validate(samples, interruptible=True):
            return False
        self._log(metrics)
        self._save(wait=True)
        is_last = metrics.step == self._recipe.training.steps
        if is_stopping or is_last:  # or else it has just proved long, and is left out
            self._validate(samples, interruptible=not is_last)
        return True

    def _validate(self, samples: Dataset, *, interruptible: bool) -> bool:
        """Returns False if a request to stop interrupted it."""
        try:
            loss = self._evaluate(samples, self._recipe.evaluation.batches, "validation", interruptible)
        except _EvaluationStoppedError:
            return False
        self._update_state(validation_loss=loss, validated_step=self._state.step)
        return True

    def _test(self, samples: Dataset) -> None:
        """Runs after the last save, so that a fault here costs no training: the next start tests again."""
        loss = self._evaluate(samples, self._recipe.evaluation.test_batches, "test")
        self._metrics.add_test_loss(self._state.step, loss)
        self._metrics.flush()
        self._progress.report(self._state, test_loss=loss)

    def _evaluate(
        self, samples: Dataset, count: int, split: str, interruptible: bool = False
    ) -> float | None:
        self._progress.begin(Activity.EVALUATING)
        should_stop = (lambda: self._channel.stop_requested) if interruptible else None
        loss = _held_out_loss(self._recipe, self._comm, self._engine, samples, count, should_stop)
        self._nonfinite.check_loss(loss, f"the {split} loss after step {self._state.step}")
        return finite_or_none(loss)

    def _is_among_best(self) -> bool:
        settings = self._recipe.checkpoint
        if not settings.keep_best or settings.monitor != "validationLoss":
            return False
        self._finish_saving()  # the save in progress competes too
        return self._comm.decide_on_rank_0(partial(self._saver.would_be_among_best, self._state))

    def _log(self, metrics: StepMetrics) -> None:
        self._metrics.write(metrics)
        self._progress.report(self._state)

    def _save(self, *, wait: bool) -> None:
        self._progress.begin(Activity.SAVING)
        self._finish_saving()
        self._keeper.wait()  # the volume may have room for only one more
        self._engine.gather_weights()
        self._metrics.flush()  # a run that resumes from here never writes these lines again
        self._saver.begin(self._state)
        if wait:
            self._finish_saving()

    def _finish_saving(self) -> None:
        if (step := self._saver.pending_step) is not None:
            self._progress.begin(Activity.SAVING)
            self._saver.wait_and_commit()
            self._keeper.prune(step, self._state)

    def _update_state(self, **changes: object) -> None:
        self._state = self._state.model_copy(update=changes)

    def _fail(self, message: str, cause: Cause = Cause.NON_FINITE_LOSS) -> NoReturn:
        # Before the commit, so that no kill leaves the last step to be taken for a finished run's.
        self._keeper.note_divergence(self._state, message)
        self._finish_saving()
        self._metrics.wait()
        outlook = self._keeper.settle_failure(self._state)
        self._comm.barrier()  # or another rank's error could end rank 0 before it has committed
        raise TrainingError(cause, f"{message}; {outlook}")


class _EvaluationStoppedError(Exception):
    """A request to stop has interrupted a long evaluation. All ranks raise it at once."""


def _held_out_loss(
    recipe: Recipe,
    comm: Communicator,
    engine: Engine,
    samples: Dataset,
    count: int,
    should_stop: Callable[[], bool] | None,
) -> float:
    """The mean loss of the first `count` global batches."""
    size, began = recipe.training.global_batch_size, time.monotonic()
    loader = open_loader(samples, recipe, comm.device)
    is_stopped = False

    def until_stopped() -> Iterator[list[MicroBatch]]:
        nonlocal is_stopped
        for index in range(count):
            if should_stop and index:
                is_asked = time.monotonic() - began >= SHORT_EVALUATION_SECONDS and should_stop()
                if is_stopped := comm.sum(StepFlags(stop_requests=is_asked)).stop_requests > 0:
                    return
            yield loader.starting_at(index * size)

    loss = engine.evaluate(until_stopped())
    if is_stopped:
        raise _EvaluationStoppedError
    return reduce_loss(comm, loss)


def _is_due(step: int, every_steps: int) -> bool:
    return every_steps > 0 and step % every_steps == 0
