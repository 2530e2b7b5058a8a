"""The closest values that would work, in words, for a rule's fix."""

from collections.abc import Iterable
from math import isqrt

from kubetron.recipe.problems import either


def divisors(number: int) -> list[int]:
    small = [candidate for candidate in range(1, isqrt(number) + 1) if number % candidate == 0]
    return sorted({*small, *(number // divisor for divisor in small)})


def nearest(candidates: Iterable[int], given: int) -> str:
    """The candidates on either side of `given`, which must be sorted."""
    options = list(candidates)
    return either([c for c in options if c < given][-1:] + [c for c in options if c > given][:1])


def nearest_divisors(number: int, given: int) -> str:
    return nearest(divisors(number), given)


def nearest_multiples(unit: int, given: int) -> str:
    below = given // unit * unit
    return either(multiple for multiple in (below, below + unit) if multiple)
