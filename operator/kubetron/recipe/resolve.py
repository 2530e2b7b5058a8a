"""From what a user wrote to a recipe with every value filled in."""

from dataclasses import replace
from math import ceil

from pydantic import Field

from kubetron.recipe import presets
from kubetron.recipe.base import Json, Section
from kubetron.recipe.defaults import NO_HISTORY, History, apply_defaults, is_set
from kubetron.recipe.limits import check_numbers, check_size
from kubetron.recipe.merge import merge
from kubetron.recipe.parsing import parse_section, refuse_stray_nulls
from kubetron.recipe.pod_template import map_at, system_priority_problems
from kubetron.recipe.problems import Problem, RecipeError, suggest
from kubetron.recipe.schema.runtime import Level, level_problems
from kubetron.recipe.schema.spec import Platform, Profile, Recipe
from kubetron.recipe.schema.stages import StageSettings


class Basis(Section):
    """The preset and the profile that a recipe is laid over.

    A run keeps its first ones, so that no upgrade or edit of the profile changes it.
    """

    preset: Json
    variants: dict[str, Json] = Field({})
    profile: Json

    @property
    def parsed_profile(self) -> Profile:
        return Profile.model_validate(merge({}, self.profile))

    @property
    def levels(self) -> list[Level]:
        return self.parsed_profile.topology


def validate_profile(profile: Json) -> None:
    """Raises RecipeError if this is no usable spec of a TrainingProfile."""
    check_size(profile)
    refuse_stray_nulls(Profile, profile)
    checked = parse_section(Profile, merge({}, profile))
    priority = system_priority_problems(checked.defaults.pod_template, "defaults.podTemplate")
    if problems := [*level_problems(checked.topology), *priority]:
        raise RecipeError(problems)
    if checked.defaults.storage.path:
        message = "every run would share that folder, and one another's checkpoints"
        raise RecipeError([Problem("defaults.storage.path", message, "set it in each recipe, or not at all")])


def without_limits(profile: Json) -> Json:
    """What a launch keeps of a profile. The rest is read afresh, and an earlier trainer would refuse it."""
    kept = {key: value for key, value in profile.items() if key not in ("namespaces", "allowed")}
    if "stages" in (defaults := map_at(profile, "defaults")):
        kept["defaults"] = {key: value for key, value in defaults.items() if key != "stages"}
    return kept


def stage_settings(spec: Json, profile: Json) -> StageSettings:
    """A recipe's `stages` over its profile's. Raises RecipeError."""
    given = merge(merge({}, map_at(profile, "defaults", "stages")), map_at(spec, "stages"))
    return (given and parse_section(Platform, {"stages": given}).stages) or StageSettings()


def find_basis(spec: Json, profile: Json) -> Basis:
    """The preset that `spec` names, with the spec of its TrainingProfile."""
    check_size(spec)
    try:
        validate_profile(profile)
    except RecipeError as error:
        raise RecipeError(
            replace(problem, field="profile", message=f"in its {problem.field or 'spec'}, {problem.message}")
            for problem in error.problems
        ) from None
    profile = without_limits(profile)
    name = spec.get("preset")
    if not isinstance(name, str):  # absent, or for the schema to refuse
        return Basis(preset={}, profile=profile)
    if name not in presets.names():
        raise RecipeError([Problem("preset", f"there is no preset {name!r}", suggest(name, presets.names()))])
    preset = _fine_tuning(name, spec) if spec.get("task") == "finetune" else presets.load(name)
    return Basis(preset=preset.spec, variants=preset.variants, profile=profile)


def _fine_tuning(name: str, spec: Json) -> presets.Preset:
    """Neither the task nor the method can be edited after launch, so a run's basis needs no other."""
    if not presets.has_fine_tuning(name):
        fix = "remove it: initFrom alone starts the preset from trained weights"
        raise RecipeError([Problem("task", f"{name} has no fine-tuning settings", fix)])
    peft = spec.get("peft")
    is_full = isinstance(peft, dict) and peft.get("method") == "none"
    return presets.load_fine_tuning(name, "none" if is_full else "lora")


def resolve(spec: Json, basis: Basis, *, folder: str, history: History = NO_HISTORY) -> Recipe:
    """Merges the preset, the profile and `spec`, and fills in the defaults. Raises RecipeError.

    `folder` is the default of storage.path.
    """
    check_size(spec)
    refuse_stray_nulls(Recipe, spec)
    spec = merge({}, spec)
    defaults = merge({}, basis.profile).get("defaults", {})
    preset = merge(basis.preset, basis.variants.get(str(spec.get("variant")), {}))
    recipe = parse_section(Recipe, merge(merge(_rescale(preset, defaults, spec), defaults), spec))
    recipe = apply_defaults(recipe, spec, folder=folder, history=history)
    check_numbers(recipe)
    return recipe


def _rescale(preset: Json, defaults: Json, spec: Json) -> Json:
    """Keeps a preset's GPU count on a cluster whose nodes have another number of GPUs."""
    if "resources" not in preset or not is_set(defaults, "resources.devicesPerNode"):
        return preset
    resources = merge(defaults, spec)["resources"]
    per_node = resources["devicesPerNode"] if isinstance(resources, dict) else None
    if not isinstance(per_node, int) or per_node < 1:  # for the schema to refuse
        return preset
    devices = preset["resources"]["nodes"] * preset["resources"]["devicesPerNode"]
    return merge(preset, {"resources": {"nodes": ceil(devices / per_node)}})
