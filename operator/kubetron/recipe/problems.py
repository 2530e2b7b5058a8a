"""How Kubetron says that a recipe is wrong: the field, the arithmetic and a fix."""

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches


@dataclass(frozen=True)
class Problem:
    field: str
    message: str
    fix: str
    is_warning: bool = False

    def __str__(self) -> str:
        return f"spec{'.' if self.field else ''}{self.field}: {self.message}; {self.fix}"


class RecipeError(Exception):
    """Everything that is wrong with a recipe, at once."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = list(problems)
        super().__init__("\n".join(map(str, self.problems)))


def either(choices: Iterable[object]) -> str:
    """`1, 2 or 4`."""
    *most, last = map(str, choices)
    return f"{', '.join(most)} or {last}" if most else last


def suggest(word: str, known: Iterable[str]) -> str:
    """A fix for a name that does not exist."""
    by_lowercase = {name.lower(): name for name in known}
    if close := get_close_matches(word.lower(), by_lowercase, n=1, cutoff=0.7):
        return f"did you mean {by_lowercase[close[0]]}?"
    return f"use {either(by_lowercase.values())}"
