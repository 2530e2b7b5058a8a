"""The training loop. Every branch in it depends only on values that all ranks share."""

import math
import time

from kubetron.report import Activity, Cause
from kubetron_trainer import generations
from kubetron_trainer.assignment import Assignment, Link, TrainingError
from kubetron_trainer.checkpoints.catalog import Position
from kubetron_trainer.checkpoints.saver import Saver
from kubetron_trainer.data.batches import Batches
from kubetron_trainer.data.samples import Splits
from kubetron_trainer.training.engine import Engine
from kubetron_trainer.training.herald import Herald
from kubetron_trainer.training.metrics import MetricsLog, StepMetrics
from kubetron_trainer.training.world import Tally, World


class Loop:
    def __init__(
        self,
        assignment: Assignment,
        link: Link,
        world: World,
        herald: Herald,
        engine: Engine,
        splits: Splits,
        position: Position,
    ) -> None:
        self._assignment, self._link, self._world, self._herald = assignment, link, world, herald
        self._engine, self._position = engine, position
        self._recipe = recipe = assignment.recipe
        self._batches = Batches(splits.train, recipe, world.device)
        self._validation = Batches(splits.validation, recipe, world.device) if splits.validation else None
        self._saver = Saver(assignment, link, engine.chunks, engine.optimizer)
        self._log = MetricsLog(recipe, assignment.folder, position.step + 1) if world.is_rank_0 else None

    def run(self) -> bool:
        """Whether it reached the last step."""
        recipe = self._recipe
        while True:
            metrics, tally = self._step()
            step, is_last = metrics.step, metrics.step == recipe.training.steps
            is_stopping = tally.stop_requests > 0 and not is_last
            evaluates = recipe.evaluation.every_steps > 0 and (
                is_last or _falls_on(step, recipe.evaluation.every_steps)
            )
            if is_stopping and evaluates:  # the grace period may be too short for both
                self._save(wait=True)
            if evaluates:
                metrics = metrics.model_copy(update={"validation_loss": self._evaluate()})
            if evaluates or is_last or _falls_on(step, recipe.logging.every_steps):
                self._record(metrics)
            if is_last or is_stopping:
                break
            if tally.overdue_clocks or _falls_on(step, recipe.checkpoint.every_steps):
                self._save(wait=not recipe.checkpoint.async_)
            elif not tally.busy_writers:
                self._saver.finish()

        self._herald.reached(self._position)
        if not (is_stopping and evaluates):
            self._save(wait=True)
        if self._log:
            self._log.close()
        return is_last

    def _step(self) -> tuple[StepMetrics, Tally]:
        self._herald.now_doing(Activity.TRAINING)
        started, step, samples = time.perf_counter(), self._position.step + 1, self._position.samples
        update = self._engine.train(step, self._batches.starting_at(samples))
        # Added to the loss, a gradient norm that is not finite on one rank is not finite on any.
        tally = self._world.sum(
            Tally(
                loss=update.loss.total + 0 * update.grad_norm,
                tokens=update.loss.tokens,
                stop_requests=self._link.stop_requested,
                overdue_clocks=self._saver.is_overdue,
                busy_writers=self._saver.is_writing,
            )
        )
        self._ensure_finite(tally.mean_loss, f"the loss or the gradient norm of step {step}")
        seconds = time.perf_counter() - started
        samples += self._recipe.training.global_batch_size
        self._advance(step=step, samples=samples, loss=tally.mean_loss)
        self._herald.stepped(self._position, seconds)
        metrics = StepMetrics(
            step=step, loss=tally.mean_loss, grad_norm=update.grad_norm, lr=update.lr, step_seconds=seconds
        )
        return metrics, tally

    def _evaluate(self) -> float:
        assert self._validation
        self._herald.now_doing(Activity.EVALUATING)
        size = self._recipe.training.global_batch_size
        starts = range(0, self._recipe.evaluation.batches * size, size)
        mine = self._engine.evaluate(map(self._validation.starting_at, starts))
        loss = self._world.sum(Tally(mine.total, mine.tokens)).mean_loss
        self._ensure_finite(loss, f"the validation loss after step {self._position.step}")
        self._advance(validation_loss=loss)
        return loss

    def _record(self, metrics: StepMetrics) -> None:
        if self._log:
            generations.ensure_newest(self._assignment.folder, self._assignment.generation)
            self._log.write(metrics)
        self._herald.reached(self._position)

    def _save(self, *, wait: bool) -> None:
        self._herald.now_doing(Activity.SAVING)
        self._engine.gather_weights()
        self._saver.begin(self._position)
        if wait:
            self._saver.finish()

    def _advance(self, **changes: float) -> None:
        self._position = self._position.model_copy(update=changes)

    def _ensure_finite(self, value: float, subject: str) -> None:
        if math.isfinite(value):
            return
        self._saver.finish()  # what is being written is an earlier step, and good
        self._world.sum(Tally())  # or another rank's error could end rank 0 before it has committed
        raise TrainingError(
            Cause.NON_FINITE_LOSS,
            f"{subject} is not finite; lower optimizer.lr, raise schedule.warmupSteps, "
            "or look at the data and the devices",
        )


def _falls_on(step: int, every_steps: int) -> bool:
    return every_steps > 0 and step % every_steps == 0
