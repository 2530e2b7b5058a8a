"""Rehearses one of a run's pods as a dry run, and reads back what the cluster's admission does to it.

A workload's dry run says nothing of this, since LimitRanges, quotas and Pod Security act only on pods.
"""

import re
from dataclasses import dataclass
from math import ceil

from kubetron.controller.kube.client import Api, ApiError
from kubetron.manifests import kinds
from kubetron.manifests.render import lone_pod
from kubetron.planning.host import MEMORY_HEADROOM, MIB, host_needs, least_limits, shortfalls
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Launch
from kubetron.recipe.pod_contract import CONTAINER
from kubetron.recipe.pod_template import items_at, map_at
from kubetron.recipe.problems import Problem
from kubetron.recipe.quantities import ONE, quantity_text, thousandths
from kubetron.recipe.schema.spec import Recipe

# In the API server's words. Any other refusal may pass, as a full quota's does, or be only of lone pods.
LIMIT_RANGE = re.compile(r"equal to \S+ limit|(maximum|minimum) \S+ usage per|max limit to request ratio")
QUOTA_WANTS_AMOUNTS = re.compile(r"failed quota: \S+ must specify")
NOT_FOUND = re.compile(r'(serviceaccount|RuntimeClass) "[^"]+" not found')
POD_SECURITY = re.compile(r"violates PodSecurity")


@dataclass(frozen=True)
class RehearsedPod:
    """What admission made of a pod."""

    spec: Json
    """With all that admission adds. As it was sent, if the pod was not admitted."""
    refusal: str | None = None
    """Why no such pod can be made until the recipe or the namespace is changed."""
    warnings: tuple[str, ...] = ()
    missing: str | None = None
    """Says that the pod names a ServiceAccount or a RuntimeClass which does not exist."""


async def rehearse_pod(api: Api, launch: Launch) -> RehearsedPod:
    """Nothing is created, and no quota is used."""
    body = lone_pod(launch, has_user_ranges=await has_user_ranges(api))
    try:
        admitted = await api.create(body, dry_run=True)
    except ApiError as error:
        absent = NOT_FOUND.search(str(error))
        refusal = await _refusal(api, launch, str(error))
        return RehearsedPod(body["spec"], refusal, missing=absent[0] if absent else None)
    added = {
        name: limit for name, limit in _limits(admitted["spec"]).items() if name not in _limits(body["spec"])
    }
    if not (low := shortfalls(launch.recipe, added)):
        return RehearsedPod(admitted["spec"])
    ranges = await _limit_ranges(api, launch)
    source = _names(ranges) if ranges else "the cluster"
    problem = Problem(
        "podTemplate", f"under {source}, {', and '.join(low.values())}", _advice(launch.recipe, ranges)
    )
    return RehearsedPod(admitted["spec"], warnings=(str(problem),))


async def has_user_ranges(api: Api) -> bool:
    """Whether this is OpenShift, which refuses a pod whose user is not of its namespace's range."""
    return await api.serves(kinds.SECURITY_CONTEXT_CONSTRAINTS)


def _advice(recipe: Recipe, ranges: list[Json]) -> str:
    """The trainer's `resources` that suit both its needs and those LimitRanges, as a podTemplate."""
    needs, harmless = host_needs(recipe).as_amounts(), least_limits(recipe)
    wanted = harmless._replace(bytes=ceil(harmless.bytes * MEMORY_HEADROOM / MIB) * MIB).as_amounts()
    requests, limits = {}, {}
    for name, need in needs.items():
        least = max(_bounds(ranges, "min", name), default=0)
        limit = min([max(wanted[name], least), *_bounds(ranges, "max", name)])
        if name == "memory" and limit < need:
            return (
                f"the trainer needs {quantity_text(need)} of memory, so have the LimitRange's max raised,"
                " or spread the run over more pods with resources.nodes and devicesPerNode"
            )
        unit = MIB * ONE if name == "memory" else 1
        by_ratio = (
            ceil(limit * ONE / ratio / unit) * unit for ratio in _bounds(ranges, "maxLimitRequestRatio", name)
        )
        requests[name], limits[name] = min(limit, max(need, least, *by_ratio)), limit
    resources = f"{{requests: {_flow(requests)}, limits: {_flow(limits)}}}"
    return f"set podTemplate: {{spec: {{containers: [{{name: {CONTAINER}, resources: {resources}}}]}}}}"


async def _refusal(api: Api, launch: Launch, error: str) -> str | None:
    detail = re.sub(r'^.*?"rehearsal-\S+" is (forbidden|invalid): ', "", error)
    if POD_SECURITY.search(detail):
        fix = "take that out of podTemplate, or use a namespace whose Pod Security level allows it"
        return str(Problem("podTemplate", f"the pod {detail}", fix))
    is_limit_range = LIMIT_RANGE.search(detail)
    if not (is_limit_range or QUOTA_WANTS_AMOUNTS.search(detail)):
        return None
    ranges = await _limit_ranges(api, launch)
    where = f"under {_names(ranges)}" if is_limit_range and ranges else "in this namespace"
    fix = _advice(launch.recipe, ranges)
    pod = map_at(launch.recipe.pod_template, "spec")
    if any(
        each.get("name") != CONTAINER
        for each in items_at(pod, "containers") + items_at(pod, "initContainers")
    ):
        fix += ", and give the pod's other containers resources too"
    return str(Problem("podTemplate", f"no pod can be made {where} ({detail})", fix))


async def _limit_ranges(api: Api, launch: Launch) -> list[Json]:
    """Those of the namespace that bound pods or containers."""
    return [item async for item in api.list(kinds.LIMIT_RANGE, launch.owner.namespace) if _pod_limits(item)]


def _pod_limits(limit_range: Json) -> list[Json]:
    return [item for item in items_at(limit_range, "spec", "limits") if item["type"] in ("Container", "Pod")]


def _bounds(ranges: list[Json], bound: str, resource: str) -> list[int]:
    given = (map_at(item, bound).get(resource) for each in ranges for item in _pod_limits(each))
    return [thousandths(quantity) for quantity in given if quantity]


def _names(ranges: list[Json]) -> str:
    return " and ".join(f"LimitRange {each['metadata']['name']}" for each in ranges)


def _limits(pod_spec: Json) -> Json:
    trainer = next(each for each in pod_spec["containers"] if each["name"] == CONTAINER)
    return map_at(trainer, "resources", "limits")


def _flow(amounts: dict[str, int]) -> str:
    return "{" + ", ".join(f"{name}: {quantity_text(amount)}" for name, amount in amounts.items()) + "}"
