"""Kubernetes' strategic merge, for pod templates. The Python client has none, and it must work offline."""

import re
from collections.abc import Iterator
from typing import Any, TypeGuard

from kubetron.recipe.base import Json
from kubetron.recipe.problems import Problem

DIRECTIVE = "$patch"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
SYSTEM_CLASS_PREFIX = "system-"  # the API server keeps such names for its own priority classes
HIGHEST_USER_PRIORITY = 1_000_000_000
PRIORITY_LABELS = ("kueue.x-k8s.io/priority-class", "priorityClassName")  # Kueue's and KAI's
CHANNEL_WORDS = re.compile("imex|channel|compute-?domain|nvlink|mnnvl")

# The `patchMergeKey` of each list in core/v1's PodSpec and Container. Other lists replace.
MERGE_KEYS = {
    "containers": "name",
    "env": "name",
    "hostAliases": "ip",
    "imagePullSecrets": "name",
    "initContainers": "name",
    "ports": "containerPort",
    "resourceClaims": "name",
    "schedulingGates": "name",
    "topologySpreadConstraints": "topologyKey",
    "volumeDevices": "devicePath",
    "volumeMounts": "mountPath",
    "volumes": "name",
}
# An item of these has exactly one source, so two items cannot be mixed.
WHOLE_ITEMS = {"env", "volumeMounts", "volumes"}


def strategic_merge(base: Json, patch: Json, *, keep_directives: bool = False) -> Json:
    """Lays `patch` over `base`, and merges the items of a list by their key.

    `$patch: delete` removes a map or a list item, and `$patch: replace` replaces a map whole. With
    `keep_directives` the result is itself a patch, which does what both would do in turn.
    """
    merged = dict(base)
    if patch.get(DIRECTIVE) in ("replace", "delete"):
        merged = {}
    elif merged.get(DIRECTIVE) == "delete":
        merged[DIRECTIVE] = "replace"
    for key, value in patch.items():
        current = merged.get(key)
        if value is None or (key == DIRECTIVE and not keep_directives):
            continue
        if _is_deletion(value) and not keep_directives:
            merged.pop(key, None)
        elif isinstance(value, dict):
            current = current if isinstance(current, dict) else {}
            merged[key] = strategic_merge(current, value, keep_directives=keep_directives)
        elif key in MERGE_KEYS and isinstance(value, list):
            merged[key] = _merge_items(
                key, current if isinstance(current, list) else [], value, keep_directives
            )
        else:
            merged[key] = value
    return merged


def _merge_items(name: str, base: list[Any], patch: list[Any], keep_directives: bool) -> list[Any]:
    key, merged = MERGE_KEYS[name], dict(enumerate(base))
    places = {
        repr(item.get(key)): place for place, item in reversed(merged.items()) if isinstance(item, dict)
    }
    for end, item in enumerate(patch, len(base)):
        if not isinstance(item, dict) or key not in item:
            merged[end] = item  # for the rules, or the API server, to refuse
            continue
        place = places.setdefault(repr(item[key]), end)
        current = {} if name in WHOLE_ITEMS else merged.get(place, {})
        if _is_deletion(item) and not keep_directives:
            merged.pop(place, None)
        else:
            merged[place] = strategic_merge(current, item, keep_directives=keep_directives)
    return list(merged.values())


def _is_deletion(value: Any) -> bool:
    return isinstance(value, dict) and value.get(DIRECTIVE) == "delete"


def is_list_of_maps(value: object) -> TypeGuard[list[Json]]:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def map_at(values: object, *path: str) -> Json:
    """The map at `path` of a template, whose shape no one has checked yet."""
    found = _value_at(values, path)
    return found if isinstance(found, dict) else {}


def items_at(values: object, *path: str) -> list[Json]:
    """The maps in the list at `path` of such a template."""
    found = _value_at(values, path)
    return [item for item in found if isinstance(item, dict)] if isinstance(found, list) else []


def channel_claims(pod_spec: Json) -> list[Json]:
    """The pod's claims of an IMEX channel. Only their names tell, since what they hold is another object."""
    claims = items_at(pod_spec, "resourceClaims")
    return [claim for claim in claims if any(CHANNEL_WORDS.search(str(name)) for name in claim.values())]


def required_terms(pod: Json) -> list[Json]:
    """The nodeSelectorTerms of a pod's required node affinity."""
    return items_at(pod, "affinity", "nodeAffinity", REQUIRED, "nodeSelectorTerms")


def system_priority_problems(template: Json, field: str = "podTemplate") -> Iterator[Problem]:
    """A run with the priority of the cluster's own pods would pass every other run, and preempt them."""
    spec, labels = map_at(template, "spec"), map_at(template, "metadata", "labels")
    names = {f"metadata.labels.{key}": labels.get(key) for key in PRIORITY_LABELS}
    fix = "name a priority class that is meant for workloads, or leave it out"
    for path, name in ({"spec.priorityClassName": spec.get("priorityClassName")} | names).items():
        if isinstance(name, str) and name.startswith(SYSTEM_CLASS_PREFIX):
            yield Problem(f"{field}.{path}", f"{name} is for the cluster's own pods", fix)
    if isinstance(priority := spec.get("priority"), int | float) and priority > HIGHEST_USER_PRIORITY:
        yield Problem(f"{field}.spec.priority", f"{priority} is for the cluster's own pods", fix)


def _value_at(values: object, path: tuple[str, ...]) -> object:
    for key in path:
        values = values.get(key) if isinstance(values, dict) else None
    return values
