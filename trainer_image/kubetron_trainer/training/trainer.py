"""The training loop, and evaluation.

The training loop. Every branch in it depends only on values that all ranks share.

The loss on held-out samples.
"""

import gc
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NoReturn

from kubetron.recipe.schema.spec import Recipe
from kubetron.report import Activity, Cause
from kubetron_trainer.checkpoints.save import CheckpointSaver
from kubetron_trainer.contract import LauncherChannel, WorkerContext
from kubetron_trainer.data.loader import MicroBatch
from kubetron_trainer.data.types import Dataset, Splits
from kubetron_trainer.distributed import Communicator, StepFlags
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.families.registry import open_loader
from kubetron_trainer.storage.checkpoint_store import TrainState
from kubetron_trainer.training.engine import Engine
from kubetron_trainer.training.loggers import MetricsLog, StepMetrics
from kubetron_trainer.training.metrics import agree_on_loss, agree_on_step, gpu_name
from kubetron_trainer.training.nonfinite import NonFinitePolicy, finite
from kubetron_trainer.training.progress import ProgressReporter
from kubetron_trainer.training.stragglers import StragglerDetector

BRIEF_SECONDS = 10  # an evaluation that takes no longer is finished, whatever is asked


class Trainer:
    def __init__(
        self,
        ctx: WorkerContext,
        channel: LauncherChannel,
        comm: Communicator,
        progress: ProgressReporter,
        engine: Engine,
        splits: Splits,
        position: TrainState,
    ) -> None:
        self._channel, self._comm, self._progress = channel, comm, progress
        self._engine, self._splits, self._position = engine, splits, position
        self._recipe = recipe = ctx.recipe
        self._batches = open_loader(splits.train, recipe, comm.device)
        self._saver = CheckpointSaver(ctx, channel, engine.chunks, engine.optimizer)
        self._skips = NonFinitePolicy(recipe.training, progress.warn, self._fail)
        self._stragglers = StragglerDetector(comm, engine.chunks, channel.warn)
        self._gpu = gpu_name(comm)
        self._log = MetricsLog(ctx, position.step + 1)

    def run(self) -> bool:
        """Whether it reached the last step."""
        try:
            finished = self._position.step >= self._recipe.training.steps or self._train()
            if finished:
                self._skips.judge_run(self._position)
            if finished and self._splits.test and self._recipe.evaluation.test_batches:
                self._test(self._splits.test)
        finally:
            self._log.wait()
        self._log.close()
        return finished

    def _train(self) -> bool:
        recipe = self._recipe
        validation = self._splits.validation if recipe.evaluation.every_steps else None
        if recipe.training.gc_every_steps:
            gc.disable()  # a rank that collects on its own holds up all the others
        while True:
            metrics, tally = self._step()
            step, is_last = metrics.step, metrics.step == recipe.training.steps
            is_stopping = tally.stop_requests > 0 and not is_last
            evaluates = validation is not None and (is_last or _falls_on(step, recipe.evaluation.every_steps))
            if validation and evaluates:
                is_stopping = self._validate_or_stop(validation, metrics, is_stopping=is_stopping)
                loss = self._position.score("validationLoss")
                metrics = metrics.model_copy(update={"validation_loss": loss})
            if evaluates or is_last or metrics.skipped or _falls_on(step, recipe.logging.every_steps):
                self._record(metrics)
            if is_last or is_stopping:
                break
            is_due = tally.overdue_clocks or _falls_on(step, recipe.checkpoint.every_steps)
            if is_due or (evaluates and self._is_among_the_best()):
                self._save(wait=not recipe.checkpoint.async_)
            elif not tally.busy_writers:
                self._finish_saving()

        self._progress.reached(self._position)
        if not (is_stopping and evaluates):
            self._save(wait=True)
        return is_last

    def _step(self) -> tuple[StepMetrics, StepFlags]:
        self._log.check()
        self._saver.ensure_on_time()
        self._progress.now_doing(Activity.TRAINING)
        started, before, step = time.perf_counter(), self._position, self._position.step + 1
        update = self._engine.train(step, self._batches.starting_at(before.samples))
        mine = StepFlags(self._channel.stop_requested, self._saver.is_overdue, self._saver.is_writing)
        tally, measures = agree_on_step(self._comm, self._recipe, update, mine)
        loss = finite(measures.loss)
        self._skips.judge_step(step, update, is_finite=loss is not None and not measures.is_spoiled)
        if _falls_on(step, self._recipe.training.gc_every_steps):
            gc.collect()
        seconds = time.perf_counter() - started
        self._advance(
            step=step,
            skipped_steps=before.skipped_steps + update.is_skipped,
            samples=before.samples + self._recipe.training.global_batch_size,
            trained_seconds=before.trained_seconds + seconds,
            loss_scale=self._engine.scaler.state if self._engine.scaler else None,
            loss=loss,
        )
        self._progress.gauged(self._gpu, measures.peak_memory_gib)
        self._progress.stepped(self._position, seconds, self._batches.tokens_in(before.samples))
        self._stragglers.after_step(step)
        return StepMetrics.of(step, measures, update, seconds), tally

    def _validate_or_stop(self, samples: Dataset, metrics: StepMetrics, *, is_stopping: bool) -> bool:
        """Whether it has saved for a stop. That comes first: the grace period may be too short for both."""
        if not is_stopping and self._validate(samples, gives_way=True):
            return False
        self._record(metrics)
        self._save(wait=True)
        is_last = metrics.step == self._recipe.training.steps
        if is_stopping or is_last:  # or else it has just proved long, and is left out
            self._validate(samples, gives_way=not is_last)
        return True

    def _validate(self, samples: Dataset, *, gives_way: bool) -> bool:
        """False if it gave way to a request to stop."""
        try:
            loss = self._evaluate(samples, self._recipe.evaluation.batches, "validation", gives_way)
        except CutShortError:
            return False
        self._advance(validation_loss=loss, validated_step=self._position.step)
        return True

    def _test(self, samples: Dataset) -> None:
        """After the last save, so that a fault here costs no training: the next start tests again."""
        loss = self._evaluate(samples, self._recipe.evaluation.test_batches, "test")
        self._log.add_test_loss(self._position.step, loss)
        self._log.flush()
        self._progress.reached(self._position, test_loss=loss)

    def _evaluate(self, samples: Dataset, count: int, split: str, gives_way: bool = False) -> float | None:
        self._progress.now_doing(Activity.EVALUATING)
        is_asked = (lambda: self._channel.stop_requested) if gives_way else None
        loss = evaluate(self._recipe, self._comm, self._engine, samples, count, is_asked)
        return self._skips.judge_loss(loss, f"the {split} loss after step {self._position.step}")

    def _is_among_the_best(self) -> bool:
        settings = self._recipe.checkpoint
        if not settings.keep_best or settings.monitor != "validationLoss":
            return False
        self._finish_saving()  # it is one of the rivals
        return self._comm.decide_on_rank_0(partial(self._saver.would_be_among_best, self._position))

    def _record(self, metrics: StepMetrics) -> None:
        self._log.write(metrics)
        self._progress.reached(self._position)

    def _save(self, *, wait: bool) -> None:
        self._progress.now_doing(Activity.SAVING)
        self._engine.gather_weights()
        self._log.flush()  # a run that resumes from here never writes these lines again
        self._saver.begin(self._position)
        if wait:
            self._saver.wait_and_commit()

    def _finish_saving(self) -> None:
        if self._saver.is_pending:
            self._progress.now_doing(Activity.SAVING)
            self._saver.wait_and_commit()

    def _advance(self, **changes: object) -> None:
        self._position = self._position.model_copy(update=changes)

    def _fail(self, message: str) -> NoReturn:
        self._finish_saving()  # what is being written is an earlier step, and good
        self._log.wait()
        self._comm.sum(StepFlags())  # or another rank's error could end rank 0 before it has committed
        raise TrainingError(Cause.NON_FINITE_LOSS, message)


def _falls_on(step: int, every_steps: int) -> bool:
    return every_steps > 0 and step % every_steps == 0


class CutShortError(Exception):
    """Raised on all ranks at once."""


def evaluate(
    recipe: Recipe,
    comm: Communicator,
    engine: Engine,
    samples: Dataset,
    count: int,
    is_asked_to_stop: Callable[[], bool] | None,
) -> float:
    size, began = recipe.training.global_batch_size, time.monotonic()
    batches = open_loader(samples, recipe, comm.device)
    is_cut_short = False

    def until_asked_to_stop() -> Iterator[list[MicroBatch]]:
        nonlocal is_cut_short
        for index in range(count):
            if is_asked_to_stop and index:
                is_asked = time.monotonic() - began >= BRIEF_SECONDS and is_asked_to_stop()
                if is_cut_short := comm.sum(StepFlags(stop_requests=is_asked)).stop_requests > 0:
                    return
            yield batches.starting_at(index * size)

    mine = engine.evaluate(until_asked_to_stop())
    if is_cut_short:
        raise CutShortError
    return agree_on_loss(comm, mine)
