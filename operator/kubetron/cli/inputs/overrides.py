"""Reads `--set path=value`."""

import re
from typing import Any

import yaml

from kubetron.cli.options import UsageError
from kubetron.recipe import yaml_io
from kubetron.recipe.base import Json
from kubetron.recipe.limits import MAX_SPEC_DEPTH, check_size
from kubetron.recipe.parsing import refuse_stray_nulls
from kubetron.recipe.problems import RecipeError, one_line
from kubetron.recipe.schema.spec import Recipe

MAPS_OF_TEXT = {"annotations", "labels", "nodeSelector"}
MAPS_WITH_DOTTED_KEYS = MAPS_OF_TEXT | {"limits", "overhead", "requests"}


def combine_overrides(overrides: list[str]) -> Json:
    """All overrides as one set of values, so that their order cannot make one undo another."""
    combined: Json = {}
    for text in overrides:
        try:
            _lay_over(combined, _values(text))
        except (RecipeError, ValueError) as error:
            shown = re.sub(r"(?s)(\benv\b).+", r"\1...", text)  # a value of it may be a token
            raise UsageError(one_line(f"--set {shown}: {error}")) from None
    return combined


def _values(text: str) -> Json:
    path, has_value, written = text.partition("=")
    names = _names(path.strip().removeprefix("spec."))
    try:
        documents = yaml_io.load_all(written)
    except yaml.YAMLError as error:
        raise ValueError(yaml_io.explain(error)) from None
    if has_value and not documents:
        raise ValueError("--set cannot unset a field; give a value, or take the field out of the file")
    if not all(names) or len(documents) != 1:
        raise ValueError("it is not path=value; write it as training.steps=100, in YAML")
    if "[" in path:
        raise ValueError("a list is set whole; write it as env=[{name: A, value: b}]")
    values: Any = documents[0]
    if isinstance(values, bool | int | float) and MAPS_OF_TEXT.intersection(names[-2:-1]):
        values = written.strip()
    for name in reversed(names):
        values = {name: values}
    check_size(values)
    refuse_stray_nulls(Recipe, values)
    return dict(values)


def _names(path: str) -> list[str]:
    names = path.split(".", MAX_SPEC_DEPTH)
    for depth, name in enumerate(names[:-1], 1):
        if name in MAPS_WITH_DOTTED_KEYS and names[0] == "podTemplate":
            return [*names[:depth], ".".join(names[depth:])]
    return names


def _lay_over(section: Json, values: Json) -> None:
    for name, value in values.items():
        if not isinstance(value, dict):
            section[name] = value
            continue
        if not isinstance(section.get(name), dict):
            section[name] = {}
        _lay_over(section[name], value)
