"""The `@rule` marker, and the nearest valid values that a rule's fix offers."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from math import isqrt
from types import ModuleType

from kubetron.recipe.problems import Problem, either
from kubetron.recipe.schema.spec import Recipe

type Problems = Iterator[Problem]


@dataclass(frozen=True)
class Rule:
    """One check of a recipe, which yields its problems.

    A rule cannot count on any other having passed, and stays silent where another reports the cause.
    """

    check: Callable[[Recipe], Problems]

    def __call__(self, recipe: Recipe) -> Problems:
        return self.check(recipe)


rule = Rule


def rules_in(*modules: ModuleType) -> list[Rule]:
    """The rules of these modules, in the order that they are defined, which is that of their problems."""
    return [value for module in modules for value in vars(module).values() if isinstance(value, Rule)]


def divisors(number: int) -> list[int]:
    small = [candidate for candidate in range(1, isqrt(number) + 1) if number % candidate == 0]
    return sorted({*small, *(number // divisor for divisor in small)})


def nearest(candidates: Iterable[int], given: int) -> str:
    """The candidates on either side of `given`, in words. `candidates` must be sorted."""
    options = list(candidates)
    return either([c for c in options if c < given][-1:] + [c for c in options if c > given][:1])


def nearest_divisors(number: int, given: int) -> str:
    return nearest(divisors(number), given)


def nearest_multiples(unit: int, given: int) -> str:
    below = given // unit * unit
    return either(multiple for multiple in (below, below + unit) if multiple)
