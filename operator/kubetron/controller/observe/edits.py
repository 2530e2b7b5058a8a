"""Finds what would keep an edited run from starting again, before its pods are stopped for that edit."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from kubetron.controller.kube.cache import Cache
from kubetron.controller.kube.client import Api
from kubetron.controller.observe.quotas import charge_of
from kubetron.controller.observe.rehearsal import RehearsedPod
from kubetron.controller.queue.capacity import Capacity
from kubetron.controller.queue.quotas import quota_refusal
from kubetron.manifests import kinds
from kubetron.manifests.render import pod_spec
from kubetron.objects.status import Reason, StatusReason
from kubetron.placement.demand import Demand
from kubetron.placement.solver import find_shortage
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Launch
from kubetron.recipe.pod_contract import LAUNCH_VOLUME
from kubetron.recipe.pod_template import items_at, map_at


async def edit_obstacle(
    api: Api,
    cache: Cache,
    frozen: Launch,
    wanted: Launch,
    pod: RehearsedPod,
    demand: Demand,
    *,
    is_queued: bool,
) -> StatusReason | None:
    """Why the pods of `wanted` could not start if those of `frozen` left now. It changes nothing.

    `pod` and `demand` are of `wanted`, and `is_queued` says that Kubetron's queue places it.
    """
    if missing := await _missing_config_map(api, wanted.owner.namespace, demand.pod_spec) or pod.missing:
        return StatusReason(Reason.OBJECT_MISSING, f"{missing}; create it, or correct its name")
    if refusal := await _quota_refusal(api, cache, frozen, wanted):
        return refusal
    nodes, usage = list(cache.nodes.values()), list(cache.pod_usage.values())

    def shortage() -> StatusReason | None:
        capacity = Capacity(nodes, usage)
        vacated = capacity.without({wanted.owner.uid})
        if not (now := find_shortage(demand, vacated)):
            return None
        # Another scheduler may know of room that is not seen here. It does, if the run is in such room.
        if not is_queued and find_shortage(
            Demand.of(frozen.recipe, pod_spec(frozen, nodes), frozen.levels), vacated
        ):
            return None
        if lasting := find_shortage(demand, capacity.once_runs_end()):
            return StatusReason(Reason.CANNOT_FIT, f"even with no other run here it {lasting.message}")
        return StatusReason(Reason.WAITING_FOR_NODES, f"counting the run's own nodes, it {now.message}")

    return await asyncio.to_thread(shortage)


async def _quota_refusal(api: Api, cache: Cache, frozen: Launch, wanted: Launch) -> StatusReason | None:
    """What a ResourceQuota would say once the run's pods have gone."""
    if not (quotas := cache.quotas.in_namespace(wanted.owner.namespace)):
        return None
    old, new = [await charge_of(api, cache, launch, with_objects=False) for launch in (frozen, wanted)]
    pods = sum(not pod.has_ended for pod in cache.pods_of(wanted.owner.uid))
    vacated = [replace(quota, used=Counter(quota.used) - quota.cost(old, pods)) for quota in quotas]
    return quota_refusal(vacated, new, counts_use=True)


async def _missing_config_map(api: Api, namespace: str, pod: Json) -> str | None:
    """Describes a ConfigMap or a key that the pod needs and lacks. The operator may read no Secret."""
    for name, key in dict.fromkeys(_config_map_references(pod)):
        found = await api.get(kinds.CONFIG_MAP, namespace, name)
        if found is None:
            return f"there is no ConfigMap {name} in namespace {namespace}"
        if key and key not in map_at(found, "data") | map_at(found, "binaryData"):
            return f"ConfigMap {name} has no key {key}"
    return None


def _config_map_references(pod: Json) -> Iterator[tuple[str, str | None]]:
    """Each ConfigMap that `env` or `podTemplate` requires, alone and with each key that is taken from it."""
    volumes = [volume for volume in items_at(pod, "volumes") if volume.get("name") != LAUNCH_VOLUME]
    projected = [source for volume in volumes for source in items_at(volume, "projected", "sources")]
    references = [map_at(source, "configMap") for source in (*volumes, *projected)]
    for container in (*items_at(pod, "initContainers"), *items_at(pod, "containers")):
        references += (map_at(item, "configMapRef") for item in items_at(container, "envFrom"))
        references += (map_at(item, "valueFrom", "configMapKeyRef") for item in items_at(container, "env"))
    for reference in references:
        if reference.get("name") and not reference.get("optional"):
            for item in (reference, *items_at(reference, "items")):
                yield reference["name"], item.get("key")
