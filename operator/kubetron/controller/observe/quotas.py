"""Works out what a run counts for in its namespace's ResourceQuotas."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from kubetron.controller.kube.cache import Cache
from kubetron.controller.kube.client import Api
from kubetron.manifests import kinds, names
from kubetron.manifests.backends.registry import BACKENDS
from kubetron.manifests.limit_ranges import fit_limit_ranges
from kubetron.manifests.placers.base import PlacerContext
from kubetron.manifests.render import pod_spec, render
from kubetron.objects.quota import BY_STORAGE_CLASS, PRIORITY_CLASS, Quota, QuotaCharge, object_charge
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Launch
from kubetron.recipe.pod_template import map_at

DEFAULT_CLASS_ANNOTATION = "storageclass.kubernetes.io/is-default-class"


async def charge_of(api: Api, cache: Cache, launch: Launch, *, with_objects: bool) -> QuotaCharge:
    """The run's charge. It is worked out here, since a quota that is used up refuses a dry run too."""
    namespace = launch.owner.namespace
    quotas, ranges = cache.quotas.in_namespace(namespace), cache.limit_ranges.in_namespace(namespace)
    pod = fit_limit_ranges(pod_spec(launch), launch.recipe, ranges)
    if runtime := pod.get("runtimeClassName"):
        found = await api.get(kinds.RUNTIME_CLASS, None, runtime)
        pod["overhead"] = map_at(found, "overhead", "podFixed")
    has_class_scope = any(scope.name == PRIORITY_CLASS for quota in quotas for scope in quota.scopes)
    if has_class_scope and not pod.get("priorityClassName"):
        async for item in api.list(kinds.PRIORITY_CLASS):
            if item.get("globalDefault"):
                pod["priorityClassName"] = item["metadata"]["name"]
    charge = QuotaCharge.of(pod, launch.recipe.resources.nodes, ranges)
    return replace(charge, objects=await _objects_to_make(api, launch, quotas)) if with_objects else charge


async def _objects_to_make(api: Api, launch: Launch, quotas: Sequence[Quota]) -> Counter[str]:
    """The charge of the run's objects that some quota counts, and that do not exist yet."""
    owner, counted = launch.owner, {name for quota in quotas for name in quota.hard}
    children = BACKENDS[launch.backend].children(names.base_name(owner))
    if launch.recipe.scheduling.is_placed_by_kubetron:
        children.append((kinds.CONFIG_MAP, names.reservation_name(owner)))
    total = Counter[str]()
    for body in [
        *render(launch, PlacerContext(), None),
        *(kind.new({"name": name}) for kind, name in children),
    ]:
        kind = kinds.Kind.of(body)
        if kind == kinds.PVC and any(BY_STORAGE_CLASS in name for name in counted):
            body["spec"].setdefault("storageClassName", await _default_storage_class(api))
        charge = object_charge(body)
        if charge.keys() & counted and await api.get(kind, owner.namespace, body["metadata"]["name"]) is None:
            total += charge
    return total


async def _default_storage_class(api: Api) -> str | None:
    """Of several, Kubernetes takes the newest."""
    found: list[Json] = [
        item["metadata"]
        async for item in api.list(kinds.STORAGE_CLASS)
        if map_at(item, "metadata", "annotations").get(DEFAULT_CLASS_ANNOTATION) == "true"
    ]
    return max(found, key=lambda metadata: metadata["creationTimestamp"])["name"] if found else None
