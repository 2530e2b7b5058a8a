"""Tells a loss that has diverged from one that is noisy, or that spikes and comes back.

A run's *level* is the lowest running mean of its loss, and its *ceiling* lies well above that, on the way to
the loss of a uniform guess. Steps above the ceiling raise a suspicion, steps beneath it lower that, and one
step near the level ends it: a model that has diverged never does as well as before.

A step's loss is that of the weights before its update, so it vouches for the checkpoint of the step before.
The detector reads only the loss that every rank has already, and all its state is in the `TrainState`.
"""

import hashlib
import json
import math

from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.storage.train_state import LossTrend

PATIENCE_STEPS = 100  # the suspicion at which a run fails before its end
RELIEF_STEPS = 5  # what a step beneath the ceiling takes off it
MEAN_STEPS = 32  # of the running mean
LEAST_MARGIN = 1.0  # of the ceiling over the mean, in nats
FORGOTTEN_SHARE = 1 / 3  # of what the model has learned, at the ceiling
NEAR_SHARE = 1 / 4  # of the way from the level to the ceiling
# A run that ends under suspicion has no time to recover, and is judged by either of these.
CHANCE = 1e-6  # that its own noise gives so many high losses
EXCESS = 4.0  # the product of their ratios to the worst loss that a healthy model could give


class DivergenceDetector:
    """Follows one recipe's training loss, from step to step."""

    def __init__(self, recipe: Recipe, data_order: str) -> None:
        training = recipe.training
        self._uniform = math.log(recipe.model.vocab_size)
        self._batch_size = training.global_batch_size
        self._starts_at_random = not (recipe.init_from.checkpoint or recipe.init_from.huggingface)
        # Each can move the loss for good, or change its noise.
        sections = [section.to_json() for section in (recipe.model, recipe.megatron)]
        causes = [data_order, self._batch_size, training.precision, *sections]
        self._task = hashlib.sha256(json.dumps(causes, sort_keys=True).encode()).hexdigest()[:16]

    def after_step(self, trend: LossTrend | None, step: int, loss: float | None) -> LossTrend | None:
        """The trend once `step` has given `loss`, which is None if it was not finite."""
        if trend is None or (trend.task != self._task and not trend.has_exploded):
            return trend if loss is None else self._first(step, loss)
        if loss is None or loss > trend.ceiling:
            return self._after_high(trend, step, loss)
        is_near = loss <= trend.level + NEAR_SHARE * (trend.ceiling - trend.level)
        if trend.suspicion > RELIEF_STEPS and not is_near:
            relieved = {"suspicion": trend.suspicion - RELIEF_STEPS, "last": loss}
            return trend.model_copy(update=relieved)
        return self._after_usual(trend, step, loss, is_healthy=is_near or loss <= trend.mean)

    def _first(self, step: int, loss: float) -> LossTrend:
        # Random weights do as badly on one sample as on any other.
        ceiling = self._ceiling(loss, math.inf if step == 1 and self._starts_at_random else 1)
        return LossTrend(
            task=self._task, healthy_step=step - 1, mean=loss, level=loss, ceiling=ceiling, last=loss
        )

    def _after_high(self, trend: LossTrend, step: int, loss: float | None) -> LossTrend:
        # A small batch may hold nothing but hard samples, whatever the run has seen so far.
        worst = max(self._uniform * (1 + 1 / self._batch_size), trend.peak, LEAST_MARGIN)
        rate = max(trend.spikes / trend.steps, 1 / (self._batch_size + 2))
        ratio = math.sqrt(EXCESS) if loss is None else loss / worst
        suspicion, excess = trend.suspicion + 1, min(EXCESS, trend.excess * max(1, ratio))
        is_unlikely = suspicion > 1 and rate**suspicion < CHANCE
        changes = {
            "suspicion": suspicion,
            "suspect_step": trend.suspect_step or step,
            "excess": excess,
            "has_exploded": trend.has_exploded or is_unlikely or excess >= EXCESS,
            "last": trend.last if loss is None else loss,
        }
        return trend.model_copy(update=changes)

    def _after_usual(self, trend: LossTrend, step: int, loss: float, *, is_healthy: bool) -> LossTrend:
        steps = trend.steps + 1
        mean = trend.mean + (loss - trend.mean) / min(steps, MEAN_STEPS)
        ceiling = self._ceiling(mean, min(steps, MEAN_STEPS))
        # It never rises, or it would follow a slow divergence.
        level, ceiling = (mean, ceiling) if ceiling < trend.ceiling else (trend.level, trend.ceiling)
        return LossTrend(
            task=trend.task,
            healthy_step=step - 1 if is_healthy else trend.healthy_step,
            mean=mean,
            level=level,
            ceiling=ceiling,
            last=loss,
            steps=steps,
            spikes=trend.spikes + bool(trend.suspicion),
            peak=max(trend.peak, trend.last),
        )

    def _ceiling(self, mean: float, steps: float) -> float:
        doubt = self._uniform / math.sqrt(steps * self._batch_size)  # of a mean of so few samples
        return mean + max(LEAST_MARGIN, FORGOTTEN_SHARE * (self._uniform - mean)) + doubt


def has_diverged(trend: LossTrend, *, is_last_step: bool) -> bool:
    """Whether the loss has been high for too long, or has exploded with no step left to come back."""
    return trend.suspicion >= PATIENCE_STEPS or (is_last_step and trend.has_exploded)
