"""What may not change once a run has launched."""

from kubetron.recipe.problems import Problem
from kubetron.recipe.section import Json, differences
from kubetron.recipe.spec import Recipe
from kubetron.rules.rule import Problems

FIXED_FIELDS = ("preset", "model", "data.tokenizer", "storage", "scheduling.backend")


def forbidden_edits(launched: Recipe, edited: Recipe) -> Problems:
    for path, before, after in differences(_comparable(launched), _comparable(edited)):
        if any(path == field or path.startswith(f"{field}.") for field in FIXED_FIELDS):
            yield Problem(
                path,
                f"it cannot change after launch, from {before} to {after}",
                "undo the edit, or apply it under a new name",
            )


def _comparable(recipe: Recipe) -> Json:
    return recipe.to_json() | {"model": recipe.model.fingerprint()}
