"""Limits on groups, for a scheduler that knows only runs of consecutive pods."""

from collections.abc import Sequence
from itertools import pairwise

from kubetron.parallelism.groups import enclosing_span, pod_groups
from kubetron.recipe.schema.runtime import Level, level_names
from kubetron.recipe.schema.spec import Recipe

MOST_LAYERS = 3  # that Kueue takes

type Limit = tuple[str, int]
"""A field of keepWithin, and a depth."""


def kept_within(recipe: Recipe, levels: Sequence[Level]) -> list[Limit]:
    names = level_names(levels)
    return [(axis, names.index(level)) for axis, level in recipe.scheduling.keep_within.limits.items()]


def slice_sizes(recipe: Recipe, levels: Sequence[Level], limits: Sequence[Limit]) -> tuple[int, ...]:
    """For each depth, how many consecutive pods share a domain. Each size divides the one before."""
    pods = recipe.resources.nodes
    sizes = [pods] + [
        enclosing_span(
            pods, (group for axis, at in limits if at >= depth for group in pod_groups(recipe, axis))
        )
        for depth in range(1, len(levels) + 2)
    ]
    while len(depths := [depth for depth, size in layers(sizes) if size < pods]) > MOST_LAYERS:
        wide, narrow = depths[:2]  # the wide slices then keep to the narrow level, which is only stricter
        sizes[wide : narrow + 1] = [sizes[wide]] * (narrow + 1 - wide)
    return tuple(sizes)


def layers(sizes: Sequence[int]) -> list[tuple[int, int]]:
    """The depths and sizes that imply the rest, widest first."""
    steps = enumerate(pairwise([*sizes, 1]))
    return [(depth, size) for depth, (size, inner) in steps if depth and size > inner]
