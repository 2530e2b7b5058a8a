"""Rehearses one of a run's pods as a dry run, and reads back what the cluster's admission does to it.

A workload's dry run says nothing of this, since LimitRanges, quotas and Pod Security act only on pods.
"""

import re
from dataclasses import dataclass

from kubetron.controller.kube.client import Api, ApiError
from kubetron.manifests import kinds
from kubetron.manifests.claim_pod import small_resources
from kubetron.manifests.limit_ranges import fit_limit_ranges, pod_limits, suitable_bounds
from kubetron.manifests.render import lone_pod
from kubetron.planning.host import host_needs, shortfalls
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Launch
from kubetron.recipe.pod_contract import CONTAINER
from kubetron.recipe.pod_template import items_at, map_at
from kubetron.recipe.problems import Problem
from kubetron.recipe.quantities import quantity_text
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
    plain, recipe = lone_pod(launch, has_user_ranges=await has_user_ranges(api)), launch.recipe
    (spec, error), ranges, problems = await _admit(api, plain), dict[str, Json](), []
    if LIMIT_RANGE.search(error) or QUOTA_WANTS_AMOUNTS.search(error):
        ranges = await _limit_ranges(api, launch)
    if LIMIT_RANGE.search(error):  # `render` does the same
        fitted = fit_limit_ranges(plain["spec"], recipe, list(ranges.values()))
        if ours := _added_limits(plain["spec"], fitted):
            message = (
                f"the trainer gets the limits {_flow(ours)}, or {_names(ranges)} would refuse it ({error})"
            )
            problems.append(Problem("podTemplate", message, f"to choose others, {_advice(recipe, ranges)}"))
        spec, error = await _admit(api, plain | {"spec": fitted})
    if low := shortfalls(recipe, _added_limits(plain["spec"], spec)):
        ranges = ranges or await _limit_ranges(api, launch)
        message = f"under {_names(ranges)}, {', and '.join(low.values())}"
        problems.append(Problem("podTemplate", message, _advice(recipe, ranges)))
    absent = NOT_FOUND.search(error)
    return RehearsedPod(
        spec, _refusal(recipe, ranges, error), tuple(map(str, problems)), absent and absent[0]
    )


async def has_user_ranges(api: Api) -> bool:
    """Whether this is OpenShift, which refuses a pod whose user is not of its namespace's range."""
    return await api.serves(kinds.SECURITY_CONTEXT_CONSTRAINTS)


async def small_resources_in(api: Api, namespace: str) -> Json:
    """The `resources` of a helper's container, which the namespace will let in."""
    ranges = [item async for item in api.list(kinds.LIMIT_RANGE, namespace)]
    return small_resources(ranges, [item async for item in api.list(kinds.RESOURCE_QUOTA, namespace)])


async def _admit(api: Api, body: Json) -> tuple[Json, str]:
    """The spec that admission makes of the pod; or its own, with the API server's objection."""
    try:
        return (await api.create(body, dry_run=True))["spec"], ""
    except ApiError as error:
        return body["spec"], re.sub(r'^.*?"rehearsal-\S+" is (forbidden|invalid): ', "", str(error))


def _advice(recipe: Recipe, ranges: dict[str, Json]) -> str:
    """The trainer's `resources` that suit both its needs and those LimitRanges, as a podTemplate."""
    needs, requests, limits = host_needs(recipe).as_quantities(), {}, {}
    for name, need in needs.items():
        if (bounds := suitable_bounds(recipe, list(ranges.values()), name)) is None:
            return (
                f"the trainer needs {need} of {name}, so have the LimitRange's max raised, or spread the run"
                " over more pods with resources.nodes and devicesPerNode; if it is known to need less, give"
                " it that limit in podTemplate"
            )
        requests[name], limits[name] = map(quantity_text, bounds)
    resources = f"{{requests: {_flow(requests)}, limits: {_flow(limits)}}}"
    return f"set podTemplate: {{spec: {{containers: [{{name: {CONTAINER}, resources: {resources}}}]}}}}"


def _refusal(recipe: Recipe, ranges: dict[str, Json], error: str) -> str | None:
    if POD_SECURITY.search(error):
        fix = "take that out of podTemplate, or use a namespace whose Pod Security level allows it"
        return str(Problem("podTemplate", f"the pod {error}", fix))
    is_limit_range = LIMIT_RANGE.search(error)
    if not (is_limit_range or QUOTA_WANTS_AMOUNTS.search(error)):
        return None
    where = f"under {_names(ranges)}" if is_limit_range and ranges else "in this namespace"
    fix, pod = _advice(recipe, ranges), map_at(recipe.pod_template, "spec")
    containers = items_at(pod, "containers") + items_at(pod, "initContainers")
    if any(each.get("name") != CONTAINER for each in containers):
        fix += ", and give the pod's other containers resources too"
    return str(Problem("podTemplate", f"no pod can be made {where} ({error})", fix))


async def _limit_ranges(api: Api, launch: Launch) -> dict[str, Json]:
    """The specs of those that bound pods, by name. Not from the cache: one may come in the recipe's file."""
    found = api.list(kinds.LIMIT_RANGE, launch.owner.namespace)
    return {item["metadata"]["name"]: item["spec"] async for item in found if pod_limits(item["spec"])}


def _names(ranges: dict[str, Json]) -> str:
    return " and ".join(f"LimitRange {name}" for name in ranges) or "the cluster"


def _added_limits(before: Json, after: Json) -> Json:
    """The trainer's limits that one pod spec has, and an earlier one had not."""
    trainers = (
        next(each for each in pod["containers"] if each["name"] == CONTAINER) for pod in (before, after)
    )
    had, has = (map_at(trainer, "resources", "limits") for trainer in trainers)
    return {name: limit for name, limit in has.items() if name not in had}


def _flow(quantities: dict[str, str]) -> str:
    return "{" + ", ".join(f"{name}: {quantity}" for name, quantity in quantities.items()) + "}"
