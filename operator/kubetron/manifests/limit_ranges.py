"""The trainer's requests and limits under a namespace's LimitRanges, each given as its spec."""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

from kubetron.planning.host import MEMORY_HEADROOM, MIB, host_needs, host_requests, least_limits
from kubetron.recipe.base import Json
from kubetron.recipe.pod_contract import CONTAINER
from kubetron.recipe.pod_template import items_at, map_at, strategic_merge
from kubetron.recipe.quantities import ONE, quantity_text, thousandths
from kubetron.recipe.schema.spec import Recipe


class ResourceBounds(NamedTuple):
    """A container's request and limit of one resource, in thousandths."""

    request: int
    limit: int


def fit_limit_ranges(pod: Json, recipe: Recipe, ranges: Sequence[Json]) -> Json:
    """The pod spec, changed only where the ranges would refuse what Kubetron requests for the trainer."""
    if not ranges:
        return pod
    ours: Json = {"requests": {}, "limits": {}}
    for name, needed in host_requests(recipe).items():
        request = max([thousandths(needed), *given_bounds(ranges, "min", name)])
        ours["requests"][name] = quantity_text(request)
        if _wants_a_limit(ranges, name, request) and (bounds := suitable_bounds(recipe, ranges, name)):
            ours["requests"][name], ours["limits"][name] = map(quantity_text, bounds)
    resources = {bound: amounts for bound, amounts in ours.items() if amounts}
    return strategic_merge(pod, {"containers": [{"name": CONTAINER, "resources": resources}]})


def suitable_bounds(recipe: Recipe, ranges: Sequence[Json], name: str) -> ResourceBounds | None:
    """What suits both the trainer and the ranges, or None if they allow less memory than it needs."""
    need, harmless = host_needs(recipe).as_amounts()[name], least_limits(recipe)
    roomy = harmless._replace(bytes=ceil(harmless.bytes * MEMORY_HEADROOM / MIB) * MIB).as_amounts()[name]
    return bounds_within(ranges, name, need, roomy)


def bounds_within(ranges: Sequence[Json], name: str, need: int, roomy: int) -> ResourceBounds | None:
    """The request and limit nearest to `need` and `roomy`. None if the ranges allow too little memory."""
    least = max(given_bounds(ranges, "min", name), default=0)
    limit = min([max(roomy, least), *given_bounds(ranges, "max", name)])
    if name == "memory" and limit < need:
        return None
    unit = MIB * ONE if name == "memory" else 1
    ratios = given_bounds(ranges, "maxLimitRequestRatio", name)
    by_ratio = (ceil(limit * ONE / ratio / unit) * unit for ratio in ratios)
    return ResourceBounds(min(limit, max(need, least, *by_ratio)), limit)


def pod_limits(limit_range: Json) -> list[Json]:
    """Its items that bound pods or containers."""
    return [item for item in items_at(limit_range, "limits") if item["type"] in ("Container", "Pod")]


def _wants_a_limit(ranges: Sequence[Json], name: str, request: int) -> bool:
    """Whether a container with that request, and no limit of its own, would be refused."""
    maxima, ratios = given_bounds(ranges, "max", name), given_bounds(ranges, "maxLimitRequestRatio", name)
    if not (defaults := given_bounds(ranges, "default", name)):
        return bool(maxima or ratios)
    ceilings = [*maxima, *(request * ratio // ONE for ratio in ratios)]
    return min(defaults) < request or any(max(defaults) > ceiling for ceiling in ceilings)


def given_bounds(ranges: Sequence[Json], bound: str, resource: str) -> list[int]:
    """Each `min`, `max`, `default` or ratio that they give for the resource, in thousandths."""
    given = (map_at(item, bound).get(resource) for each in ranges for item in pod_limits(each))
    return [thousandths(quantity) for quantity in given if quantity]
