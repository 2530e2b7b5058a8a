"""Training options must agree with each other."""

from kubetron.recipe.problems import Problem
from kubetron.recipe.spec import Recipe
from kubetron.rules.rule import Problems, rule


@rule
def kernels_suit_the_device(recipe: Recipe) -> Problems:
    if recipe.training.kernels == "transformerEngine" and not recipe.resources.on_gpu:
        yield Problem(
            "training.kernels",
            "Transformer Engine needs a GPU, and resources.device is cpu",
            "use torch or auto",
        )


@rule
def recompute_options_suit_its_granularity(recipe: Recipe) -> Problems:
    recompute = recipe.training.recompute
    for option, granularity in (("modules", "selective"), ("method", "full"), ("layers", "full")):
        if getattr(recompute, option) is not None and recompute.granularity != granularity:
            yield Problem(
                f"training.recompute.{option}",
                f"it has no effect with granularity {recompute.granularity}",
                f"remove it, or set granularity to {granularity}",
            )


@rule
def overlapped_gather_has_what_it_needs(recipe: Recipe) -> Problems:
    needs = {
        "communication.overlapGradReduce": recipe.communication.overlap_grad_reduce,
        "optimizer.distributed": recipe.optimizer.distributed,
    }
    for field, is_on in needs.items():
        if recipe.communication.overlap_param_gather and not is_on:
            yield Problem(
                "communication.overlapParamGather",
                f"it needs {field}",
                f"set it to false, or {field} to true",
            )


@rule
def schedule_phases_fit(recipe: Recipe) -> Problems:
    schedule, steps = recipe.schedule, recipe.training.steps
    after_warmup = schedule.decay_steps - schedule.warmup_steps
    if after_warmup <= 0:
        yield Problem(
            "schedule.decaySteps",
            f"step {schedule.decay_steps} is within the {schedule.warmup_steps} warm-up steps",
            f"raise it above {schedule.warmup_steps}, or lower schedule.warmupSteps",
        )
    elif schedule.cooldown_steps > after_warmup:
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
    if schedule.warmup_steps > steps:
        yield Problem(
            "schedule.warmupSteps",
            f"the run ends at step {steps} of a {schedule.warmup_steps}-step warm-up, below the peak rate",
            "lower it, unless this is a trial",
            is_warning=True,
        )
