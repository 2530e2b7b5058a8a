"""Ready-made recipes. Each YAML file in this folder is one, named by its stem.

A file has a `description` and a `spec`. It may name a preset that it `extends`, and `variants` to lay over
its spec.
"""

from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from kubetron.recipe import yaml_io
from kubetron.recipe.merge import merge
from kubetron.recipe.section import Json


@dataclass(frozen=True)
class Preset:
    description: str
    spec: Json
    variants: dict[str, Json]


@cache
def names() -> tuple[str, ...]:
    entries = (entry.name for entry in files(__name__).iterdir())
    return tuple(sorted(entry.removesuffix(".yaml") for entry in entries if entry.endswith(".yaml")))


def load(name: str) -> Preset:
    (document,) = yaml_io.load_all(files(__name__).joinpath(f"{name}.yaml").read_bytes())
    base = load(document["extends"]) if "extends" in document else Preset("", {}, {})
    # A preset that lists variants has those alone.
    variants = document.get("variants", base.variants)
    return Preset(document["description"], merge(base.spec, document["spec"]), variants)
