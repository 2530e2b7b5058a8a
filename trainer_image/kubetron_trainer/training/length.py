"""The last step and the end of the decay, where only the data or a checkpoint can say."""

from collections.abc import Iterator
from math import ceil

from kubetron.recipe.continuation import changes_since, zero_rate_problems
from kubetron.recipe.defaults import History, with_steps
from kubetron.recipe.launch import Launch
from kubetron.recipe.schema.spec import Recipe
from kubetron.report import Cause
from kubetron_trainer.data.types import Splits
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.storage.history import kept_decay, recipe_after
from kubetron_trainer.storage.train_state import TrainState


def needs_the_data(recipe: Recipe) -> bool:
    """Whether the steps follow from the data: its size, or the mean length of its examples."""
    return bool(recipe.training.epochs or (recipe.training.tokens and recipe.data.is_sft))


def with_steps_counted(recipe: Recipe, splits: Splits | None, done: TrainState) -> Recipe:
    """Fills in the steps and the schedule that `epochs` or `tokens` come to. `done` is what it goes on from.

    It takes `splits` if it `needs_the_data`.
    """
    training = recipe.training
    # From where the run is, since earlier steps may have had batches of another size.
    if splits:
        left = splits.last_sample - done.samples
    else:
        left = -((done.trained_tokens - ceil(training.tokens or 0)) // training.sequence_length)
    steps = done.step + ceil(left / training.global_batch_size)
    if steps < done.step and _has_same_length(recipe, done):  # passed by a batch that was larger than this
        steps = done.step
    return with_steps(recipe, max(1, steps), History(decay_steps=kept_decay(done)))


def _has_same_length(recipe: Recipe, done: TrainState) -> bool:
    """Whether the steps so far were made for the same length."""
    field = recipe.training.length_field
    return bool(done.recipe and done.recipe["training"].get(field) == getattr(recipe.training, field))


def ensure_rate_is_left(settled: Recipe, done: TrainState, launch: Launch) -> None:
    """Refuses to go on from `done` at a rate of 0, where only the trainer knows the steps or the decay."""
    changes = changes_since(done.recipe, recipe_after(done, launch)) if done.recipe else []
    for problem in zero_rate_problems(changes, done.step, settled.schedule, settled.training.steps):
        raise TrainingError(Cause.BAD_CONFIGURATION, str(problem))


def schedule_warnings(asked: Recipe, settled: Recipe, done: TrainState) -> Iterator[str]:
    """The warnings that validation gives where it knows the steps and the checkpoint."""
    training, schedule = settled.training, settled.schedule
    length = (
        None if training.given_steps else f"training.{training.length_field} comes to {training.steps} steps"
    )
    end = training.steps - schedule.constant_steps
    is_kept = asked.schedule.decay_steps != schedule.decay_steps == kept_decay(done)
    if length and schedule.warmup_steps > training.steps:
        yield (
            f"{length}, which ends within the {schedule.warmup_steps}-step warm-up, below the peak rate; "
            "lower schedule.warmupSteps or training.globalBatchSize"
        )
    elif is_kept and schedule.type != "constant" and max(schedule.decay_steps, done.step) < end:
        yield (
            f"{length or 'the checkpoint keeps its decay'}, and the run is at its lowest rate from step "
            f"{schedule.decay_steps}; set schedule.decaySteps to {end} to stretch the decay"
        )
