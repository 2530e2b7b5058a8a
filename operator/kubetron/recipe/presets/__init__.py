"""Ready-made recipes. Each YAML file in this folder is one, named by its stem."""

from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from kubetron.recipe import yaml_io
from kubetron.recipe.section import Json


@dataclass(frozen=True)
class Preset:
    description: str
    spec: Json


@cache
def names() -> tuple[str, ...]:
    entries = (entry.name for entry in files(__name__).iterdir())
    return tuple(sorted(entry.removesuffix(".yaml") for entry in entries if entry.endswith(".yaml")))


def load(name: str) -> Preset:
    (document,) = yaml_io.load_all(files(__name__).joinpath(f"{name}.yaml").read_bytes())
    return Preset(**document)
