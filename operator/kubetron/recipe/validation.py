"""Runs pydantic, and says what it found in the words that the rules use."""

import re
import reprlib
from collections.abc import Iterator
from itertools import groupby
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from kubetron.recipe.problems import Problem, RecipeError, suggest
from kubetron.recipe.section import Json, Section

type Location = tuple[int | str, ...]


def validate[S: Section](schema: type[S], values: Json) -> S:
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        raise RecipeError(_problems(schema, error.errors())) from None


def _problems(schema: type[Section], errors: list[ErrorDetails]) -> Iterator[Problem]:
    # A derived default is not computed once a neighbor has failed; only the neighbor is worth a word.
    errors = [error for error in errors if error["type"] != "default_factory_not_called"]
    for location, group in groupby(errors, key=lambda error: _locate(schema, error["loc"])):
        path, owner = location
        yield from _explain(path, owner, list(group))


def _locate(schema: type[Section], location: Location) -> tuple[Location, type[Section]]:
    """The path without the union members that pydantic appends, and the section that holds its end."""
    owner = schema
    section: type[Section] | None = schema
    for depth, part in enumerate(location):
        if isinstance(part, str):
            if section is None:
                return location[:depth], owner
            owner, section = section, _subsection(section, part)
    return location, owner


def _subsection(section: type[Section], alias: str) -> type[Section] | None:
    pending: list[Any] = [field.annotation for field in section.model_fields.values() if field.alias == alias]
    while pending:
        annotation = pending.pop()
        if isinstance(annotation, type) and issubclass(annotation, Section):
            return annotation
        pending += get_args(annotation)
    return None


def _explain(path: Location, owner: type[Section], errors: list[ErrorDetails]) -> Iterator[Problem]:
    field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).lstrip(".")
    kind, given = errors[0]["type"], errors[0]["input"]
    if kind in ("extra_forbidden", "invalid_key"):
        known = [str(info.alias) for info in owner.model_fields.values()]
        yield Problem(field, "there is no such field", suggest(str(path[-1]), known))
    elif kind == "missing":
        presets_give_it = path[0] in ("model", "training")
        yield Problem(field, "it is required", "set it, or name a preset" if presets_give_it else "set it")
    elif kind == "string_type" and isinstance(given, int | float):
        yield Problem(field, f"{given} is not read as text", "put it in quotes")
    else:
        wanted = " or ".join(map(_expectation, errors))
        yield Problem(field, f"{reprlib.repr(given)} is not allowed", f"it should {wanted}")


def _expectation(error: ErrorDetails) -> str:
    if error["type"] in ("model_type", "dict_type"):
        return "be a map of fields"
    return re.sub(r"^\w+ should | after validation", "", error["msg"])
