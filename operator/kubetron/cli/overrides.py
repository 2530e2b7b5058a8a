"""Reads `--set path=value`."""

from typing import Any

import yaml

from kubetron.cli.errors import UsageError
from kubetron.recipe import yaml_io
from kubetron.recipe.section import Json


def combine_overrides(overrides: list[str]) -> Json:
    """As one set of values, so that their order cannot make one undo another."""
    combined: Json = {}
    for text in overrides:
        path, is_assignment, written = text.partition("=")
        try:
            values = yaml_io.load_all(written)
        except (yaml.YAMLError, ValueError):
            values = []
        if not (is_assignment and path and len(values) == 1):
            raise UsageError(f"--set {text}: it is not path=value; write it as training.steps=100, in YAML")
        _assign(combined, path.removeprefix("spec.").split("."), values[0])
    return combined


def _assign(section: Json, path: list[str], value: Any) -> None:
    name, *rest = path
    if not rest and not isinstance(value, dict):
        section[name] = value
        return
    if not isinstance(section.get(name), dict):
        section[name] = {}
    for inner, item in [(rest, value)] if rest else (([key], item) for key, item in value.items()):
        _assign(section[name], inner, item)
