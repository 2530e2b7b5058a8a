"""What may not change once a run has launched, and what does not."""

from kubetron.recipe.base import Json, differences
from kubetron.recipe.defaults import History, is_set
from kubetron.recipe.problems import Problem
from kubetron.recipe.schema.spec import Recipe
from kubetron.rules.rule import Problems

FIXED_FIELDS = (
    "preset",
    "task",
    "model",
    "peft",
    "megatron.transformer",
    "data.tokenizer",
    "storage",
    "scheduling.backend",
)


def forbidden_edits(launched: Recipe, edited: Recipe) -> Problems:
    for path, before, after in differences(_comparable(launched), _comparable(edited)):
        if path.startswith("peft.") and "unset" in (before, after):
            continue  # peft.method has changed, which says it all
        if any(path == field or path.startswith(f"{field}.") for field in FIXED_FIELDS):
            yield Problem(
                path,
                f"it cannot change after launch, from {before} to {after}",
                "undo the edit, or apply it under a new name",
            )


def decay_kept_from_before(recipe: Recipe, spec: Json, history: History) -> Problems:
    schedule = recipe.schedule
    end = recipe.training.steps - schedule.constant_steps
    if history.decay_steps == schedule.decay_steps < end and not is_set(spec, "schedule.decaySteps"):
        yield Problem(
            "schedule.decaySteps",
            f"the run keeps its first decay, and is at its lowest rate from step {schedule.decay_steps}",
            f"set it to {end} to stretch the decay",
            is_warning=True,
        )


def _comparable(recipe: Recipe) -> Json:
    passed_through = {"transformer": recipe.megatron.architecture()}
    fingerprints = {"model": recipe.model.fingerprint(), "peft": recipe.peft.fingerprint()}
    return recipe.to_json() | fingerprints | {"megatron": passed_through}
