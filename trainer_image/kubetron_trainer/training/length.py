"""How many steps `training.epochs` comes to, which only the data can say."""

from collections.abc import Iterator
from dataclasses import replace
from math import ceil

from kubetron.recipe.defaults import History, with_steps
from kubetron.recipe.schema.spec import Recipe
from kubetron.report import Activity
from kubetron_trainer.contract import Assignment, Link, OnRankZero
from kubetron_trainer.data.formats import open_splits
from kubetron_trainer.data.types import samples_in
from kubetron_trainer.storage.checkpoint_store import Checkpoint, Position
from kubetron_trainer.training.herald import Herald


def settle(assignment: Assignment, link: Link, on_rank_0: OnRankZero, own: Checkpoint | None) -> Assignment:
    """Fills in the recipe's steps and its schedule. All ranks call it."""
    recipe, training = assignment.recipe, assignment.recipe.training
    if not training.epochs:
        return assignment
    herald = Herald(assignment, link)
    herald.now_doing(Activity.PREPARING_DATA)
    samples = samples_in(training.epochs, open_splits(assignment, on_rank_0).samples_per_epoch)
    # From where the run is, since earlier steps may have had batches of another size.
    done = own.marker.position if own else Position()
    steps = done.step + max(0, ceil((samples - done.samples) / training.global_batch_size))
    recipe = with_steps(recipe, steps, History(decay_steps=done.decay_steps))
    for message in _schedule_warnings(
        recipe, 0 if assignment.recipe.schedule.decay_steps else done.decay_steps
    ):
        herald.warn(message)
    return replace(assignment, recipe=recipe)


def _schedule_warnings(recipe: Recipe, kept_decay: int) -> Iterator[str]:
    """As the rules do where they know the steps."""
    training, schedule = recipe.training, recipe.schedule
    length, end = f"training.epochs comes to {training.steps} steps", training.steps - schedule.constant_steps
    if schedule.warmup_steps > training.steps:
        yield (
            f"{length}, which ends within the {schedule.warmup_steps}-step warm-up, below the peak rate; "
            "lower schedule.warmupSteps or training.globalBatchSize"
        )
    elif kept_decay == schedule.decay_steps < end:
        yield (
            f"{length}, and the run is at its lowest rate from step {schedule.decay_steps}; "
            f"set schedule.decaySteps to {end} to stretch the decay"
        )
