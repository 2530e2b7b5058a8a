"""A resolved recipe, frozen for one launch, and the copy of it in a run's folder.

The operator stores a launch in a ConfigMap, and the launchers read it from there.
"""

import json
from hashlib import sha256
from pathlib import Path
from typing import Literal, Self

import yaml
from pydantic import ConfigDict, Field

from kubetron.recipe import yaml_io
from kubetron.recipe.base import Json, Section
from kubetron.recipe.env import without_env_values
from kubetron.recipe.pod_contract import RECIPE_FILE
from kubetron.recipe.resolve import Basis
from kubetron.recipe.schema.model import LLAMA3_CONTEXT, YARN_CONTEXT
from kubetron.recipe.schema.runtime import BackendName, Level
from kubetron.recipe.schema.spec import API_VERSION, RECIPE_KIND, Recipe
from kubetron.report import Identity

LAUNCH_FILE = "launch.json"
_SETS_DECAY = "-d"
_NO_PART_OF_A_LAUNCH = ("suspend", "ttlSecondsAfterFinished", "stages")


def digest(value: object) -> str:
    """A short hash of a JSON value, whatever the order of its keys."""
    return sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def spec_digest(spec: Json) -> str:
    """A hash that changes with every edit but those of the fields that only the operator reads."""
    return digest({key: value for key, value in spec.items() if key not in _NO_PART_OF_A_LAUNCH})


def launch_hash(recipe: Recipe, *, sets_decay: bool) -> str:
    """What tells a recipe's launches apart.

    A decay that the user has set replaces a checkpoint's, and an equal one that was derived does not. The
    hash carries that, since a run keeps its trainer, and that one would refuse a field that is new to it.
    """
    return digest(_in_format_1(recipe.to_json(), recipe)) + (_SETS_DECAY if sets_decay else "")


class Owner(Section):
    """The TrainingRecipe that a launch belongs to."""

    name: str
    namespace: str
    uid: str

    @property
    def default_folder(self) -> str:
        return f"{self.namespace}/{self.name}"


class Launch(Section):
    """A recipe that is resolved and checked, with all that it was resolved from."""

    model_config = ConfigDict(validate_by_name=True)

    format_version: Literal[1] = 1
    owner: Owner
    hash: str
    """Stored and not computed, so that a field added by an upgrade restarts nothing."""
    backend: BackendName
    recipe: Recipe
    basis: Basis
    spec_digest: str
    warnings: list[str] = Field([])
    runners_up: list[Recipe] = Field([], exclude=True)
    """With parallelism.auto: the recipe in the next fastest layouts. They are not stored."""

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls.model_validate_json(text)

    @classmethod
    def as_given(cls, recipe: Recipe, uid: str = "") -> Self:
        """A resolved recipe's launch with no check made, for a program that starts the workers itself."""
        return cls(
            owner=Owner(name="unnamed", namespace="default", uid=uid),
            hash=launch_hash(recipe, sets_decay=True),
            backend="job",
            recipe=recipe,
            basis=Basis(preset={}, profile={}),
            spec_digest="",
        )

    @property
    def identity(self) -> Identity:
        return Identity(uid=self.owner.uid, hash=self.hash, attempt=self.recipe.attempt)

    @property
    def sets_decay(self) -> bool:
        """Whether `schedule.decaySteps` is the user's own, and not derived from the steps."""
        return self.hash.endswith(_SETS_DECAY)

    @property
    def public_hash(self) -> str:
        """A hash of the recipe less `env`'s values, since a weak one could be guessed from a hash of it."""
        return digest(without_env_values(_in_format_1(self.recipe.to_json(), self.recipe), secret=""))

    def with_hash(self, stem: str) -> Self:
        """The same launch under another hash, which still tells whether it sets the decay."""
        return self.model_copy(update={"hash": stem + (_SETS_DECAY if self.sets_decay else "")})

    @property
    def levels(self) -> list[Level]:
        return self.basis.levels

    def serialize(self, stored_before: "Launch | None" = None) -> str:
        """The text of launch.json, without the defaults that an upgrade added since `stored_before`.

        A run keeps its image through an upgrade, and a trainer refuses fields that it does not know.
        """
        values = self.to_json()
        if stored_before and stored_before.recipe.image == self.recipe.image:
            _drop_new_defaults(values["recipe"], self.recipe, stored_before.recipe)
        values["recipe"] = _in_format_1(values["recipe"], self.recipe)
        return json.dumps(values, indent=1, ensure_ascii=False)

    def as_resource(self) -> Json:
        """A TrainingRecipe that repeats this launch whatever the presets become, less `env`'s values."""
        return {
            "apiVersion": API_VERSION,
            "kind": RECIPE_KIND,
            "metadata": {"name": self.owner.name},
            "spec": self.to_public_json()["recipe"],
        }

    def to_public_json(self) -> Json:
        """The launch as it may lie in a run's folder: `env` takes its values from a Secret, or the shell."""
        values = self.to_json() | {"specDigest": ""}  # it covers them too
        return dict(without_env_values(values, secret=f"{self.owner.name}-env"))


def _in_format_1(values: Json, recipe: Recipe) -> Json:
    """`values` with Llama 3.1's scaling as 0.1.0 stored it, on which its trainers and hashes rely."""
    scaling = recipe.model.rope.scaling
    if (scaling.type, scaling.original_context) == ("llama3", LLAMA3_CONTEXT):
        stored = scaling.to_json() | {"originalContext": YARN_CONTEXT, "mscale": scaling.mscale}
        values["model"]["rope"]["scaling"] = stored
    return values


def _drop_new_defaults(values: Json, section: Section, before: Section) -> None:
    for name, field in type(section).model_fields.items():
        key, value, earlier = field.alias or name, getattr(section, name), getattr(before, name)
        if name not in before.model_fields_set and value == earlier:
            values.pop(key, None)
        elif isinstance(value, Section) and isinstance(earlier, Section):
            _drop_new_defaults(values[key], value, earlier)


def spec_in(run_folder: Path) -> Json:
    """The spec in a run's recipe.yaml. Raises OSError, or ValueError if the file is not a recipe."""
    path = run_folder / RECIPE_FILE
    return spec_of(path.read_bytes(), str(path))


def spec_of(source: str | bytes, origin: str = RECIPE_FILE) -> Json:
    """The spec in the text of a recipe.yaml. Raises ValueError, which names `origin`."""
    try:
        (resource,) = yaml_io.load_all(source)
        return dict(resource["spec"])
    except (yaml.YAMLError, LookupError, TypeError) as error:
        raise ValueError(f"{origin} is not a recipe") from error
