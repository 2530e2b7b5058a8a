"""`initFrom.recipe`: what a recipe inherits from its parent, and where the two must agree.

A `Parent` is kept in the child's `Basis`, so the child needs its parent only until it has been launched. The
resolved recipe has an ordinary `initFrom.checkpoint`, with the step, and a mount for it in `volumes`.
"""

from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Self

from pydantic import ConfigDict

from kubetron.huggingface.comparison import has_shorter_reach, rope_as_yaml, rope_changes, stage_mismatches
from kubetron.huggingface.hub import is_path
from kubetron.planning.chains.links import PARENT, Links
from kubetron.planning.chains.sources import (
    CLAIMS_MOUNT,
    NO_KNOWN_CLAIMS,
    KnownClaims,
    location,
    path_on_own_claim,
    source_claim,
    with_plain_source,
)
from kubetron.recipe import presets
from kubetron.recipe.base import Json, Section
from kubetron.recipe.continuation import recorded_spec
from kubetron.recipe.defaults import AMAX_HISTORY, NO_HISTORY, History
from kubetron.recipe.launch import Owner
from kubetron.recipe.limits import check_size
from kubetron.recipe.merge import merge
from kubetron.recipe.parsing import refuse_stray_nulls
from kubetron.recipe.pod_contract import EXPORT_FOLDER, STORAGE_MOUNT
from kubetron.recipe.pod_template import map_at
from kubetron.recipe.problems import Problem, RecipeError
from kubetron.recipe.resolve import Basis, find_basis, resolve
from kubetron.recipe.schema.runtime import normal_path
from kubetron.recipe.schema.spec import Recipe
from kubetron.recipe.schema.urls import is_url

# They stand in for a preset, if the child has none.
_SETTINGS = ("parallelism", "communication", "training", "optimizer", "megatron")
_NOT_INHERITED = {"training": ("steps", "epochs", "tokens"), "megatron": ("dataset",)}
# A derived default would replace these, were they beneath the spec.
_DERIVED = ("norm", "activation", "tiedEmbeddings", "qkNorm")


class Parent(Section):
    """The run that a recipe's `initFrom.recipe` names, as far as that recipe depends on it."""

    model_config = ConfigDict(validate_by_name=True)

    name: str
    claim: str
    recipe: Recipe
    """Without `env`, the pod and the data's sources."""
    origin: str | None = None
    """The Hugging Face model that its chain began from, whose tokenizer each run hands on in its folder."""
    step: int = 0
    """That of its last checkpoint, once it has succeeded."""
    is_shared: bool = True
    """False if its claim is known to mount on only one node."""

    @classmethod
    def of(cls, name: str, recipe: Recipe, basis: Basis, claim: str) -> Self:
        whole, data = recipe.to_json(), {"format": recipe.data.format, "tokenizer": recipe.data.tokenizer}
        kept = {
            key: whole[key] for key in ("storage", "volumes", "huggingface", "objectStore") if key in whole
        }
        earlier = cls.kept_in(basis) if recipe.init_from.checkpoint else None
        return cls(
            name=name,
            claim=claim,
            recipe=Recipe.model_validate(recorded_spec(recipe) | kept | {"data": data}),
            origin=earlier.origin if earlier else recipe.init_from.huggingface,
            is_shared=recipe.storage.access_mode != "ReadWriteOnce",
        )

    @classmethod
    def kept_in(cls, basis: Basis) -> Self | None:
        return cls.model_validate(basis.variants[PARENT]) if PARENT in basis.variants else None

    def keep_in(self, basis: Basis) -> Basis:
        """Among the variants, whose names are free: a trainer refuses a launch with a field new to it."""
        return basis.model_copy(update={"variants": basis.variants | {PARENT: self.to_json()}})

    @property
    def folder(self) -> PurePosixPath:
        return PurePosixPath(self.recipe.storage.path or "")

    @property
    def location(self) -> str:
        return location(self.claim, self.folder)


def with_start(
    owner: Owner,
    spec: Json,
    basis: Basis,
    history: History = NO_HISTORY,
    claims: KnownClaims = NO_KNOWN_CLAIMS,
) -> tuple[Json, Basis]:
    """What to resolve in place of a spec that starts from another run. Raises RecipeError."""
    parent, links = Parent.kept_in(basis), Links.of(spec)
    if not (parent or spec.get("initFrom")):
        return spec, basis
    check_size(spec)
    refuse_stray_nulls(Recipe, spec)
    if links.parent:
        spec = _with_checkpoint(spec, parent, links.parent)
    spec = with_plain_source(owner.namespace, spec, basis, history, claims, is_a_run=bool(links.parent))
    return _inherited(parent, spec, basis, history) if parent else (spec, basis)


def unlaunched_parent(
    owner: Owner, spec: Json, profile: Json, its_parent: Parent | None, new_claim: str
) -> Parent:
    """A recipe as a parent, from its spec. `new_claim` is the one made for it. Raises RecipeError."""
    basis = find_basis(spec, profile)
    basis = its_parent.keep_in(basis) if its_parent else basis
    recipe = resolve(*with_start(owner, spec, basis), folder=owner.default_folder)
    return Parent.of(owner.name, recipe, basis, recipe.storage.claim_name or new_claim)


def parent_problems(recipe: Recipe, spec: Json, basis: Basis, history: History) -> Iterator[Problem]:
    """Where the recipe and its parent disagree: what the trainer would refuse, as far as specs can tell."""
    parent = Parent.kept_in(basis)
    if parent is None or history.trained or not Links.of(spec).parent:
        return
    if parent.recipe.peft.is_on:
        export = f"{parent.location}/{EXPORT_FOLDER}"
        fix = f"have it export merged, and use after: {parent.name} with initFrom.checkpoint: {export}"
        yield Problem(PARENT, f"the checkpoints of {parent.name} hold only an adapter", fix)
        return
    yield from _model_problems(recipe, parent)
    yield from _tokenizer_problems(recipe, parent)
    yield from _step_problems(recipe, parent)
    if recipe.resources.nodes > 1 and not parent.is_shared and source_claim(recipe):
        message = (
            f"claim {parent.claim}, which holds the checkpoints of {parent.name}, can be mounted on one node,"
            f" and this run has {recipe.resources.nodes}"
        )
        yield Problem(PARENT, message, _to_share(parent))


def _with_checkpoint(spec: Json, parent: Parent | None, name: str) -> Json:
    origin = merge({}, spec["initFrom"])
    if other := next((key for key in ("huggingface", "checkpoint") if key in origin), None):
        raise RecipeError([Problem("initFrom", f"it names both recipe and {other}", "remove one")])
    if parent is None:
        raise RecipeError([Problem(PARENT, f"recipe {name} is not known here", "add it to the file")])
    del origin["recipe"]
    pinned = {"checkpoint": parent.location, "step": origin.get("step") or parent.step}
    return spec | {"initFrom": origin | pinned}


def _inherited(parent: Parent, spec: Json, basis: Basis, history: History) -> tuple[Json, Basis]:
    """Most goes beneath the profile, as a preset does. The devices go above it, as the parent chose."""
    theirs, name = parent.recipe.to_json(), spec.get("preset")
    firm: Json = {}
    if spec.get("objectStore") is None:  # whole or not at all, so that no keys go to another's endpoint
        firm["objectStore"] = theirs.get("objectStore")
    if name is None and spec.get("task") == "finetune" and presets.has_fine_tuning(str(theirs.get("preset"))):
        name = firm["preset"] = theirs["preset"]
        tuning = find_basis(firm | spec, basis.profile)
        basis = basis.model_copy(update={"preset": tuning.preset, "variants": tuning.variants})
    if name is None:
        beneath, firm["resources"] = _settings(theirs), theirs["resources"]
    else:
        beneath = basis.preset
        firm["resources"] = {key: value for key, value in theirs["resources"].items() if key == "device"}
        firm["resources"] |= {"resourceName": parent.recipe.resources.resource_name}
    if name in (None, theirs.get("preset")):
        plain = presets.load(name).spec["model"] if name in presets.names() else {}
        model = merge(theirs["model"], _changed(plain, beneath.get("model", {})), "model")
        architecture = {"transformer": parent.recipe.megatron.architecture()}
        beneath = merge(beneath, {"megatron": architecture}) | {"model": model}
        if not map_at(spec, "model").keys() & {"family", "mla"}:
            firm["model"] = {key: model[key] for key in _DERIVED}
    beneath = merge(beneath, {"huggingface": theirs["huggingface"]} | _tokenizer(parent, spec, history))
    if (
        parent.recipe.data.format == "mock"
        and not spec.get("data")
        and "format" not in beneath.get("data", {})
    ):
        firm["data"] = {"format": "mock"}  # which can spoil no weights that were trained on it
    return merge(merge({}, firm), spec), basis.model_copy(update={"preset": beneath})


def _settings(theirs: Json) -> Json:
    settings = {
        section: {
            key: value for key, value in theirs[section].items() if key not in _NOT_INHERITED.get(section, ())
        }
        for section in _SETTINGS
    }
    passed = settings["megatron"]["transformer"]  # these come with the precision, which the child may change
    settings["megatron"]["transformer"] = {key: passed[key] for key in passed if key not in AMAX_HISTORY}
    return settings


def _changed(before: Json, after: Json) -> Json:
    """The part of `after` that differs."""
    return {
        key: _changed(before.get(key, {}), value) if isinstance(value, dict) else value
        for key, value in after.items()
        if value != before.get(key)
    }


def _tokenizer(parent: Parent, spec: Json, history: History) -> Json:
    """The parent's tokenizer, and the mount of its files. The checkpoint has the tokens around a document."""
    tokenizer = parent.recipe.data.tokenizer
    if tokenizer.type == "none":
        return {}
    values, name = (
        {"type": tokenizer.type, "path": tokenizer.path, "lowercase": tokenizer.lowercase},
        tokenizer.path,
    )
    inherited: Json = {"data": {"tokenizer": values}}
    is_in_a_folder = name and not is_url(name) and (is_path(name) or name.count("/") > 1)
    if not (name and is_in_a_folder) or name == parent.origin:
        return inherited
    if path := path_on_own_claim(name):
        mounted = str(map_at(spec, "initFrom").get("checkpoint")).startswith(CLAIMS_MOUNT)
        if history.launched and history.trained:  # `initFrom` may have been removed since
            mounted = (history.launched.data.tokenizer.path or "").startswith(CLAIMS_MOUNT)
        if not mounted:
            return inherited
        mount = f"{CLAIMS_MOUNT}/{parent.claim}"
        values["path"] = f"{mount}/{path}"
        return inherited | {"volumes": [{"claimName": parent.claim, "mountPath": mount, "readOnly": True}]}
    where = normal_path(STORAGE_MOUNT, name)
    holding = (item for item in parent.recipe.volumes if where.is_relative_to(normal_path(item.mount_path)))
    return inherited | {"volumes": [volume.to_json() | {"readOnly": True} for volume in holding]}


def _model_problems(recipe: Recipe, parent: Parent) -> Iterator[Problem]:
    theirs, ours, is_lenient = parent.recipe.model, recipe.model, not recipe.init_from.strict
    if changes := stage_mismatches(theirs, parent.recipe.megatron.architecture(), recipe):
        fix = "leave `model` and `preset` out to inherit it, or set initFrom.strict to false"
        if is_lenient:
            fix = "only the weights whose names and shapes match are loaded"
        yield Problem("model", f"{parent.name} trains another model: {changes}", fix, is_warning=is_lenient)
    has_rope = not (theirs.traits.has_learned_positions or ours.traits.has_learned_positions)
    if has_rope and has_shorter_reach(theirs.rope, ours.rope):
        message = f"{parent.name} trains for a longer context: {', '.join(rope_changes(theirs, ours))}"
        yield Problem("model.rope", message, f"set it to {rope_as_yaml(theirs.rope)}", is_warning=is_lenient)
    if is_lenient and recipe.peft.is_on and ours.vocab_size > theirs.vocab_size:
        message = f"{parent.name} has {theirs.vocab_size} tokens, and LoRA would leave the rest untrained"
        yield Problem("model.vocabSize", message, "leave it out, or set peft.method to none")


def _tokenizer_problems(recipe: Recipe, parent: Parent) -> Iterator[Problem]:
    theirs, ours = parent.recipe.data.tokenizer, recipe.data.tokenizer
    if "none" in (theirs.type, ours.type) or not (parent.recipe.data.traits.has_sources or parent.origin):
        return
    if theirs.has_files != ours.has_files:
        message = f"{parent.name} trains with type {theirs.type}, and {ours.type} has another vocabulary"
        fix = "leave it out to inherit it" + (
            ", or set initFrom.strict to false" if recipe.init_from.strict else ""
        )
        yield Problem("data.tokenizer", message, fix, is_warning=not recipe.init_from.strict)
    elif ours.path not in (
        theirs.path,
        f"{CLAIMS_MOUNT}/{parent.claim}/{path_on_own_claim(theirs.path or '')}",
    ):
        message = f"{parent.name} trains with {theirs.path}, and only a pod can compare the two vocabularies"
        fix = "leave it out to inherit it, unless this one has the same tokens and adds some"
        yield Problem("data.tokenizer.path", message, fix, is_warning=True)


def _step_problems(recipe: Recipe, parent: Parent) -> Iterator[Problem]:
    last, saves = parent.step or parent.recipe.training.given_steps, parent.recipe.checkpoint
    step = recipe.init_from.step or last
    if step and last and step > last:
        yield Problem("initFrom.step", f"{parent.name} ends at step {last}", "lower it, or remove it")
    elif step and last and step < last:
        later = (last - 1) // saves.every_steps - step // saves.every_steps + 1 if saves.every_steps else 0
        is_saved = saves.every_steps and step % saves.every_steps == 0
        if not (is_saved and (saves.keep_last == "all" or later < saves.keep_last)):
            message = f"{parent.name} may have no checkpoint of step {step} once it has ended"
            fix = "give it a checkpoint.everySteps that divides this step, and keepLast: all"
            yield Problem("initFrom.step", message, fix, is_warning=True)
    steps = recipe.training.given_steps
    if recipe.init_from.load == "all" and step and steps is not None and steps <= step:
        message = f"initFrom.load is all, which goes on after step {step} of {parent.name}"
        yield Problem(f"training.{recipe.training.length_field}", message, "raise it, or load the weights")


def _to_share(parent: Parent) -> str:
    if parent.step:  # the folder of a run that has ended does not move
        return (
            f"copy {parent.location} to a ReadWriteMany claim with `kubetron cp`, and give that as"
            " initFrom.checkpoint: pvc/CLAIM:PATH"
        )
    return (
        f"give {parent.name} storage.accessMode: ReadWriteMany or, if it has been applied, set its"
        " storage.claimName to a ReadWriteMany claim, which moves its folder there"
    )
