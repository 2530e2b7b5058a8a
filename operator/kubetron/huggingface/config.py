"""Reads a config.json as a recipe's `model`, and writes one from it.

What differs between model types is in `architectures`.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass

from kubetron.huggingface.architectures.registry import ARCHITECTURES, architecture_for
from kubetron.huggingface.comparison import mismatches
from kubetron.recipe.base import Json
from kubetron.recipe.parsing import parse_section
from kubetron.recipe.problems import RecipeError, either
from kubetron.recipe.schema.model import Model
from kubetron.recipe.schema.spec import Recipe


class ConfigError(Exception):
    """A config.json cannot be read. The message is the rest of a sentence that begins with the file."""


@dataclass(frozen=True)
class HfConfig:
    """What a config.json says, in a recipe's terms."""

    model: Model
    unsupported: list[str]
    """The settings by which transformers would compute something other than `model` does."""


def parse_config(text: bytes) -> Json:
    """The JSON object in a config.json."""
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"is not JSON ({error})") from None
    if not isinstance(config, dict):
        raise ConfigError("is not a JSON object")
    return config


def read_config(config: Json) -> HfConfig:
    """The model that a config.json of transformers 4 or 5 describes."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in ARCHITECTURES:
        raise ConfigError(f"has model_type {model_type!r}, and Kubetron reads {either(ARCHITECTURES)}")
    architecture = ARCHITECTURES[model_type]
    config = architecture.defaults | config
    try:
        model = parse_section(Model, architecture.read_config(config))
        return HfConfig(model, list(architecture.unsupported(config)))
    except KeyError as error:
        raise ConfigError(f"has no {error.args[0]}") from None
    except RecipeError as error:
        problem = error.problems[0]
        raise ConfigError(f"has a bad value for model.{problem.field} ({problem.message})") from None
    except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise ConfigError(f"has a value of the wrong type ({error})") from None


def write_config(model: Model, context: int) -> Json:
    """The config.json of `model`. `context` is the longest sequence that it is known to be trained on."""
    return architecture_for(model).write_config(model, context)


def export_blockers(recipe: Recipe) -> Iterator[str]:
    """What an export would get wrong, found by writing its config and reading that back."""
    model = architecture_for(recipe.model).exported(recipe.model)
    read_back = read_config(write_config(model, recipe.training.sequence_length))
    yield from read_back.unsupported
    for path, there, here in mismatches(read_back.model, model):
        yield f"model.{path}: {here} (it has {there})"
    for name in recipe.megatron.architecture():
        yield f"megatron.transformer.{name}"


def why_not_exportable(recipe: Recipe) -> str | None:
    """The `export_blockers` in one sentence, or None if there are none."""
    if found := list(export_blockers(recipe)):
        return f"transformers' {architecture_for(recipe.model).model_type} cannot hold {', '.join(found)}"
    return None
