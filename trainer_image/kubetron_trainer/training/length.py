"""The last step and the end of the decay, where only the data or a checkpoint can say."""

from collections.abc import Iterator
from math import ceil

from kubetron.recipe.defaults import History, with_steps
from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.data.types import samples_in
from kubetron_trainer.storage.history import kept_decay
from kubetron_trainer.storage.train_state import TrainState


def with_epochs_counted(recipe: Recipe, samples_per_epoch: int, done: TrainState) -> Recipe:
    """Fills in the steps and the schedule that `training.epochs` comes to. `done` is what it goes on from."""
    training = recipe.training
    # From where the run is, since earlier steps may have had batches of another size.
    left = samples_in(training.epochs, samples_per_epoch) - done.samples
    steps = max(1, done.step + ceil(left / training.global_batch_size))
    return with_steps(recipe, steps, History(decay_steps=kept_decay(done)))


def schedule_warnings(asked: Recipe, settled: Recipe, done: TrainState) -> Iterator[str]:
    """The warnings that validation gives where it knows the steps and the checkpoint."""
    training, schedule = settled.training, settled.schedule
    length = f"training.epochs comes to {training.steps} steps" if training.epochs else None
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


def tokens_done(done: TrainState) -> int:
    """The tokens trained so far. Of a checkpoint that has no count, every sequence is taken as full."""
    if done.tokens is None and done.samples:
        return done.samples * int(done.recipe["training"]["sequenceLength"])
    return done.tokens or 0
