"""A run needs one length, and the phases of its schedule must fit in it."""

from kubetron.recipe.problems import Problem
from kubetron.recipe.schema.spec import Recipe
from kubetron.rules.rule import Problems, rule


@rule
def length_is_given_once(recipe: Recipe) -> Problems:
    training = recipe.training
    if not (training.steps or training.epochs):
        yield Problem("training.steps", "it is required", "set it or training.epochs, or name a preset")
    elif training.steps and training.epochs:
        yield Problem("training.epochs", "training.steps gives the run's length too", "keep one of them")
    elif training.epochs and recipe.data.format == "mock":
        yield Problem("training.epochs", "mock data has no end", "use training.steps")


@rule
def schedule_phases_fit(recipe: Recipe) -> Problems:
    schedule, steps = recipe.schedule, recipe.training.steps
    after_warmup = schedule.decay_steps - schedule.warmup_steps
    is_known = schedule.decay_steps > 0  # or it follows from epochs, and the trainer makes it long enough
    if is_known and after_warmup <= 0:
        yield Problem(
            "schedule.decaySteps",
            f"step {schedule.decay_steps} is within the {schedule.warmup_steps} warm-up steps",
            f"raise it above {schedule.warmup_steps}, or lower schedule.warmupSteps",
        )
    elif is_known and schedule.cooldown_steps > after_warmup:
        yield Problem(
            "schedule.cooldownSteps",
            f"{schedule.cooldown_steps} is more than decaySteps - warmupSteps"
            f" = {schedule.decay_steps} - {schedule.warmup_steps} = {after_warmup}",
            f"use at most {after_warmup}",
        )
    if schedule.cooldown_steps and schedule.type != "wsd":
        yield Problem(
            "schedule.cooldownSteps",
            f"a {schedule.type} schedule has no cooldown",
            "remove it, or use type wsd",
        )
    if schedule.warmup_steps > steps > 0:
        yield Problem(
            "schedule.warmupSteps",
            f"the run ends at step {steps} of a {schedule.warmup_steps}-step warm-up, below the peak rate",
            "lower it, unless this is a trial",
            is_warning=True,
        )
