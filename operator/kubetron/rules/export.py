"""Rules for `export`: it must have somewhere to go, and transformers must have such a model."""

from kubetron.huggingface.config import why_not_exportable
from kubetron.recipe.problems import Problem
from kubetron.recipe.schema.finetune import Export
from kubetron.recipe.schema.spec import Recipe
from kubetron.rules import model, moe
from kubetron.rules.base import Problems, rule, rules_in


@rule
def export_options_suit_the_run(recipe: Recipe) -> Problems:
    export = recipe.export
    if export.format == "none":
        return
    if export.lora != Export().lora and not recipe.peft.is_on:
        yield Problem("export.lora", "this run trains no adapter", "remove it, or set peft.method to lora")
    if export.source == "best" and not recipe.checkpoint.keep_best:
        yield Problem(
            "export.from", "the best checkpoint is not kept", "set checkpoint.keepBest, or use last"
        )


@rule
def model_is_exportable(recipe: Recipe) -> Problems:
    if recipe.export.format == "none" or not recipe.model.traits.supports_huggingface:
        return
    if any(any(other(recipe)) for other in rules_in(model, moe)):
        return
    if reason := why_not_exportable(recipe):
        yield Problem("export.format", reason, "change that, or set export.format to none")
