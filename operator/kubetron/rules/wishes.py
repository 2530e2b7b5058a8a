"""Warnings for what a user would expect and does not get, that depend on who set a field."""

from kubetron.recipe.base import Json
from kubetron.recipe.defaults import is_set
from kubetron.recipe.problems import Problem
from kubetron.recipe.resolve import Basis
from kubetron.recipe.schema.spec import Recipe
from kubetron.rules.rule import Problems


def unmet_wishes(recipe: Recipe, spec: Json, basis: Basis) -> Problems:
    if recipe.variant != "default" and recipe.variant not in basis.variants:
        message = f"{recipe.preset or 'a recipe with no preset'} has no {recipe.variant} settings"
        message += " for fine-tuning" * (recipe.task == "finetune")
        yield Problem("variant", message, "it runs as the default does", is_warning=True)
    ranks_by_validation = recipe.checkpoint.monitor == "validationLoss"
    if is_set(spec, "checkpoint.keepBest") and ranks_by_validation and not recipe.evaluation.every_steps:
        message = "with evaluation off, no new checkpoint ranks among the best"
        yield Problem(
            "checkpoint.keepBest", message, "set evaluation.everySteps, or monitor", is_warning=True
        )
    field = "optimizer.precisionAware"
    is_dropped = not (recipe.optimizer.precision_aware or is_set(spec, field))
    if is_dropped and basis.preset.get("optimizer", {}).get("precisionAware"):
        message = "the preset's cannot run with these kernels, precision or optimizer, so it is dropped"
        yield Problem(field, message, "the optimizer's state is fp32, and larger", is_warning=True)
