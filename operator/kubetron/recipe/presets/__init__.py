"""Ready-made recipes. Each YAML file in this folder is one, named by its stem.

A file has a `description` and a `spec`. It may name a preset that it `extends`, and `variants` to lay over
its spec.

The file of the same name in finetune/ takes the place of all but the preset's `model`. Beside each `spec` it
may have more for one peft.method, under `lora` and `none`.
"""

from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from kubetron.recipe import yaml_io
from kubetron.recipe.base import Json
from kubetron.recipe.merge import merge


@dataclass(frozen=True)
class Preset:
    """A preset's spec and its variants, with what it extends merged in."""

    description: str
    spec: Json
    variants: dict[str, Json]


@cache
def names() -> tuple[str, ...]:
    entries = (entry.name for entry in files(__name__).iterdir())
    return tuple(sorted(entry.removesuffix(".yaml") for entry in entries if entry.endswith(".yaml")))


def load(name: str) -> Preset:
    """The preset's pretraining settings."""
    document = _read(name)
    base = load(document["extends"]) if "extends" in document else Preset("", {}, {})
    # A preset that lists variants has those alone.
    variants = document.get("variants", base.variants)
    return Preset(document["description"], merge(base.spec, document["spec"]), variants)


def has_fine_tuning(name: str) -> bool:
    return files(__name__).joinpath("finetune", f"{name}.yaml").is_file()


def load_fine_tuning(name: str, method: str) -> Preset:
    """The preset's model, with its fine-tuning settings for that peft.method."""
    preset, (spec, variants) = load(name), _fine_tuning(name, method)
    # Named here, so that it stays when a recipe starts from a checkpoint.
    tokenizer = {"type": "huggingface", "path": spec["initFrom"]["huggingface"]}
    beneath = {"model": preset.spec["model"], "data": {"tokenizer": tokenizer}}
    return Preset(preset.description, merge(beneath, spec), variants)


def _fine_tuning(name: str, method: str) -> tuple[Json, dict[str, Json]]:
    def laid_over(base: Json, part: Json) -> Json:
        return merge(merge(base, part.get("spec", {})), part.get(method, {}))

    document = _read(f"finetune/{name}")
    spec, variants = _fine_tuning(document["extends"], method) if "extends" in document else ({}, {})
    if "variants" in document:  # it has those alone, each over the one of that name which it extends
        variants = {key: laid_over(variants.get(key, {}), part) for key, part in document["variants"].items()}
    return laid_over(spec, document), variants


def _read(name: str) -> Json:
    documents: list[Json] = yaml_io.load_all(files(__name__).joinpath(f"{name}.yaml").read_bytes())
    (document,) = documents
    return document
