"""How Kubetron says that a recipe is wrong: the field, the arithmetic and a fix."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import islice

# Together they keep a refusal within what a condition's message may hold, whatever the recipe was.
MOST_PROBLEMS = 30
LONGEST_PROBLEM = 1000
LONGEST_NAME = 100


@dataclass(frozen=True)
class Problem:
    field: str
    message: str
    fix: str
    is_warning: bool = False

    def __str__(self) -> str:
        return one_line(f"spec{'.' if self.field else ''}{self.field}: {self.message}; {self.fix}")


class RecipeError(Exception):
    """Everything that is wrong with a recipe, at once."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = list(islice(problems, MOST_PROBLEMS + 1))
        if len(self.problems) > MOST_PROBLEMS:
            self.problems[-1] = Problem("", "there are more problems", "mend these first")
        super().__init__("\n".join(map(str, self.problems)))


def one_line(text: str) -> str:
    """For a message that quotes a user: short, and with invisible characters spelled out."""
    if len(text) > LONGEST_PROBLEM:
        text = f"{text[: LONGEST_PROBLEM // 2]} ... {text[-LONGEST_PROBLEM // 2 :]}"
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def either(choices: Iterable[object]) -> str:
    """`1, 2 or 4`."""
    *most, last = map(str, choices)
    return f"{', '.join(most)} or {last}" if most else last


def folded(name: str) -> str:
    """The same for hiddenSize, hidden_size and Hidden-Size."""
    return re.sub(r"[-_.\s]", "", name[:LONGEST_NAME].lower())


def closest(word: str, known: Iterable[str]) -> str | None:
    by_folded = {folded(name): name for name in known}
    close = get_close_matches(folded(word), by_folded, n=1, cutoff=0.7)
    return by_folded[close[0]] if close else None


def suggest(word: str, known: Iterable[str]) -> str:
    """A fix for a name that does not exist."""
    names = list(dict.fromkeys(known))
    guess = closest(word, names)
    return f"did you mean {guess}?" if guess else f"use {either(names)}"
