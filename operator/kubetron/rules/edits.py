"""Rules that depend on who set a field and when: edits of a launched run, and settings with no effect."""

from kubetron.recipe.base import Json, differences
from kubetron.recipe.defaults import History, is_set
from kubetron.recipe.problems import Problem
from kubetron.recipe.resolve import Basis
from kubetron.recipe.schema.spec import Recipe
from kubetron.rules.base import Problems
from kubetron.rules.storage import MOVE_TO_A_SHARED_CLAIM

FIXED_FIELDS = (
    "preset",
    "task",
    "model",
    "peft",
    "megatron.transformer",
    "data.tokenizer",
    "scheduling.backend",
)


def forbidden_edits(launched: Recipe, edited: Recipe) -> Problems:
    """An error for each field that may not change after launch, and has."""
    for path, before, after in differences(_comparable(launched), _comparable(edited)):
        if path.startswith("peft.") and "unset" in (before, after):
            continue  # peft.method has changed, which says it all
        if any(path == field or path.startswith(f"{field}.") for field in FIXED_FIELDS):
            yield Problem(
                path,
                f"it cannot change after launch, from {before} to {after}",
                "undo the edit, or apply it under a new name",
            )


def forbidden_storage_edits(trained: Recipe, edited: Recipe) -> Problems:
    """An error for each part of `storage` that a run with steps cannot change. It may grow, or move."""
    fixes = {"path": "undo the edit, or apply it under a new name"}
    if trained.storage.claim_name == edited.storage.claim_name:
        fixes["storageClassName"] = (
            "make a claim of that class, and move the run there with storage.claimName"
        )
        if edited.resources.nodes == 1:  # for more, the operator goes by the claim's real modes
            fixes["accessMode"] = MOVE_TO_A_SHARED_CLAIM
    for name, before, after in differences(trained.storage.to_json(), edited.storage.to_json()):
        if name in fixes:
            message = f"it cannot change after the first step, from {before} to {after}"
            yield Problem(f"storage.{name}", message, fixes[name])


def decay_kept_from_before(recipe: Recipe, spec: Json, history: History) -> Problems:
    """A warning that an extended run keeps the decay that it began with."""
    schedule = recipe.schedule
    end = recipe.training.steps - schedule.constant_steps
    is_kept = history.decay_steps == schedule.decay_steps < end and not is_set(spec, "schedule.decaySteps")
    if is_kept and schedule.type != "constant":
        yield Problem(
            "schedule.decaySteps",
            f"the run keeps its first decay, and is at its lowest rate from step {schedule.decay_steps}",
            f"set it to {end} to stretch the decay",
            is_warning=True,
        )


def ineffective_settings(recipe: Recipe, spec: Json, basis: Basis) -> Problems:
    """Warnings for what a user chose or would expect of the preset, and does not get."""
    if recipe.variant != "default" and recipe.variant not in basis.variants:
        message = f"{recipe.preset or 'a recipe with no preset'} has no {recipe.variant} settings"
        if recipe.task == "finetune":
            message += " for fine-tuning"
        yield Problem("variant", message, "it runs as the default does", is_warning=True)
    ranks_by_validation = recipe.checkpoint.keep_best and recipe.checkpoint.monitor == "validationLoss"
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


def _comparable(recipe: Recipe) -> Json:
    passed_through = {"transformer": recipe.megatron.architecture()}
    fingerprints = {"model": recipe.model.fingerprint(), "peft": recipe.peft.fingerprint()}
    return recipe.to_json() | fingerprints | {"megatron": passed_through}
