"""The `@rule` marker."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType

from kubetron.recipe.problems import Problem
from kubetron.recipe.schema.spec import Recipe

type Problems = Iterator[Problem]


@dataclass(frozen=True)
class Rule:
    """A rule cannot count on any other having passed, and stays silent where another has the cause."""

    check: Callable[[Recipe], Problems]

    def __call__(self, recipe: Recipe) -> Problems:
        return self.check(recipe)


rule = Rule


def rules_in(*modules: ModuleType) -> list[Rule]:
    return [value for module in modules for value in vars(module).values() if isinstance(value, Rule)]
