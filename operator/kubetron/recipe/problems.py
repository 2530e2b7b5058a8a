"""How Kubetron says that a recipe is wrong: the field, the arithmetic and a fix."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import islice

# Together they keep a refusal within what a condition's message may hold, whatever the recipe was.
MAX_PROBLEMS = 30
MAX_PROBLEM_LENGTH = 1000
MAX_NAME_LENGTH = 100


@dataclass(frozen=True)
class Problem:
    """An error or a warning about one field of a recipe, with a way to fix it."""

    field: str
    message: str
    fix: str
    is_warning: bool = False

    def __str__(self) -> str:
        return one_line(f"spec{'.' if self.field else ''}{self.field}: {self.message}; {self.fix}")


class RecipeError(Exception):
    """Everything that is wrong with a recipe, at once."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = list(islice(problems, MAX_PROBLEMS + 1))
        if len(self.problems) > MAX_PROBLEMS:
            self.problems[-1] = Problem("", "there are more problems", "mend these first")
        super().__init__("\n".join(map(str, self.problems)))


def one_line(text: str) -> str:
    """Shortens a message that quotes a user, and spells out its invisible characters."""
    if len(text) > MAX_PROBLEM_LENGTH:
        text = f"{text[: MAX_PROBLEM_LENGTH // 2]} ... {text[-MAX_PROBLEM_LENGTH // 2 :]}"
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def either(choices: Iterable[object]) -> str:
    """Joins choices as in `1, 2 or 4`."""
    *most, last = map(str, choices)
    return f"{', '.join(most)} or {last}" if most else last


def normalize_name(name: str) -> str:
    """A name without case or separators: the same for hiddenSize, hidden_size and Hidden-Size."""
    return re.sub(r"[-_.\s]", "", name[:MAX_NAME_LENGTH].lower())


def closest(word: str, known: Iterable[str]) -> str | None:
    """The known name that `word` is most likely a misspelling of."""
    by_folded = {normalize_name(name): name for name in known}
    close = get_close_matches(normalize_name(word), by_folded, n=1, cutoff=0.7)
    return by_folded[close[0]] if close else None


def suggest(word: str, known: Iterable[str]) -> str:
    """A fix for a name that does not exist."""
    names = list(dict.fromkeys(known))
    guess = closest(word, names)
    return f"did you mean {guess}?" if guess else f"use {either(names)}"
