"""Runs pydantic, and says what it found in the words that the rules use."""

import re
import reprlib
from collections.abc import Iterator
from functools import cache
from itertools import groupby
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from kubetron.recipe.base import Json, Section
from kubetron.recipe.limits import MAXIMA, above_limit
from kubetron.recipe.problems import Problem, RecipeError, closest, either, normalize_name, suggest

MISSING = "it is required"

type Location = tuple[int | str, ...]


def parse_section[S: Section](schema: type[S], values: Json) -> S:
    """Parses `values` as that section. Raises RecipeError."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        raise RecipeError(_problems(schema, error.errors(include_url=False))) from None


def refuse_stray_nulls(schema: type[Section], values: Json) -> None:
    """Raises RecipeError for an unknown field whose value is null, which merging would drop unseen.

    YAML reads `{steps:100}` and `{steps: 1,000}` as keys with such a value.
    """
    if (error := RecipeError(_stray_nulls(schema, schema, values, ()))).problems:
        raise error


def _stray_nulls(root: type[Section], owner: type[Section], values: Any, path: Location) -> Iterator[Problem]:
    if isinstance(values, list):
        for index, item in enumerate(values):
            yield from _stray_nulls(root, owner, item, (*path, index))
    elif isinstance(values, dict):
        fields = _fields(owner)
        for name, value in values.items():
            if value is None and name not in fields:
                yield _unknown_field(root, owner, (*path, name))
            elif section := fields.get(name):
                yield from _stray_nulls(root, section, value, (*path, name))


def _problems(schema: type[Section], errors: list[ErrorDetails]) -> Iterator[Problem]:
    # A derived default is not computed once a neighbor has failed; only the neighbor is worth a word.
    errors = [error for error in errors if error["type"] != "default_factory_not_called"]
    for (path, owner), group in groupby(errors, key=lambda error: _locate(schema, error["loc"])):
        found = list(group)
        if found[0]["type"] in ("extra_forbidden", "invalid_key"):
            yield _unknown_field(schema, owner, path)
        elif found[0]["type"] == "less_than_equal" and (most := MAXIMA.get((_dotted(path),))):
            # The schema's own bound is wider, for what is stored.
            yield above_limit(_dotted(path), f"{found[0]['input']:,}", most, most)
        else:
            yield Problem(_dotted(path), *_wrong_value(path, found))


def _locate(schema: type[Section], location: Location) -> tuple[Location, type[Section]]:
    """The path without the union members that pydantic appends, and the section that holds its end."""
    owner = schema
    section: type[Section] | None = schema
    for depth, part in enumerate(location):
        if isinstance(part, str):
            if section is None:
                return location[:depth], owner
            owner, section = section, _fields(section).get(part)
    return location, owner


@cache
def _fields(section: type[Section]) -> dict[str, type[Section] | None]:
    """By the names that users write, each with the section that it holds, alone or in a list."""
    return {str(field.alias): _section_in(field.annotation) for field in section.model_fields.values()}


def _section_in(annotation: Any) -> type[Section] | None:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(_section_in, get_args(annotation))), None)


def _paths(section: type[Section]) -> Iterator[tuple[str, ...]]:
    for name, inner in _fields(section).items():
        yield (name,)
        yield from ((name, *path) for path in (_paths(inner) if inner else ()))


def _dotted(path: Location) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).removeprefix(".")


def _unknown_field(root: type[Section], owner: type[Section], path: Location) -> Problem:
    name, known = str(path[-1]), _fields(owner)
    if _is_in_env(path[:-1]) and not (name.isalpha() and closest(name, known)):  # as in {name: A, value:text}
        fix = "write it as {name: NAME, value: 'VALUE'}, with a space after each colon"
        return Problem(_dotted(path[:-1]), f"it has a field that is not {either(known)}", fix)
    wanted = normalize_name(name)
    homes = [
        home for home in _paths(root) if wanted in (normalize_name(home[-1]), normalize_name("".join(home)))
    ]
    if ":" in name or "=" in name:
        fix = "write it as name: value, with a space after the colon"
    elif name[:1].isdigit():
        fix = "write numbers with no comma, as in 1000 or 0.5"
    elif 0 < len(homes) <= 3 and wanted not in map(normalize_name, known):
        fix = f"did you mean {either('.'.join(('spec', *home)) for home in homes)}?"
    else:
        fix = suggest(name, known)
    return Problem(_dotted(path), "there is no such field", fix)


def _wrong_value(path: Location, errors: list[ErrorDetails]) -> tuple[str, str]:
    kind, given = errors[0]["type"], errors[0]["input"]
    if kind == "missing":
        presets_give_it = path[0] in ("model", "training")
        return MISSING, "set it, or name a preset" if presets_give_it else "set it"
    shown = "the value" if _is_in_env(path) or "objectStore" in path else reprlib.repr(given)
    if kind == "string_type" and isinstance(given, int | float):
        return f"{shown} is not read as text", "put it in quotes"
    message = f"{shown} is not allowed"
    listed = " ".join(error["msg"] for error in errors if error["type"] == "literal_error")
    if isinstance(given, str) and (guess := closest(given, re.findall(r"'([^']*)'", listed))):
        return message, f"did you mean {guess}?"
    return message, f"it should {' or '.join(map(_expectation, errors))}"


def _is_in_env(path: Location) -> bool:
    """Whatever is there may be a token, so no message repeats it."""
    return path[:1] == ("env",) or path[:2] == ("defaults", "env")


def _expectation(error: ErrorDetails) -> str:
    if error["type"] in ("model_type", "dict_type"):
        return "be a map of fields"
    return re.sub(r"^\w+ should | after validation", "", error["msg"])
