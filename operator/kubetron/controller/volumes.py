"""What a run's claims mean for its pods: whether they can start at all, and on which nodes."""

from dataclasses import dataclass

from kubetron.controller.api import Api
from kubetron.controller.events import last_event
from kubetron.manifests import kinds, names
from kubetron.manifests.backends.registry import pod_spec
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Launch
from kubetron.recipe.pod_template import items_at


@dataclass(frozen=True)
class Volumes:
    reach: list[list[Json]]
    """For each volume that is zonal or local, the node selector terms of which a node must meet one."""
    unbound: str | None = None
    """Describes a claim that is not bound."""
    is_blocking: bool = False
    """No pod could be scheduled; as against a claim that binds to its first pod, or is yet to be made."""


async def survey_volumes(api: Api, launch: Launch) -> Volumes:
    namespace, reach, unbound = launch.owner.namespace, [], None
    volumes = items_at(pod_spec(launch), "volumes")
    for name in [source["claimName"] for item in volumes if (source := item.get("persistentVolumeClaim"))]:
        claim = await api.get(kinds.CLAIM, namespace, name)
        if claim is None:
            unbound = f"there is no PersistentVolumeClaim {name} in namespace {namespace}; create it"
            if launch.recipe.storage.claim_name or name != names.claim_name(launch):
                return Volumes([], unbound, is_blocking=True)
        elif claim.get("status", {}).get("phase") != "Bound":
            unbound = await _describe_unbound(api, claim)
            if not await _waits_for_a_pod(api, claim):
                return Volumes([], unbound, is_blocking=True)
        else:
            volume = await api.get(kinds.VOLUME, None, claim["spec"]["volumeName"])
            reach.append(items_at(volume, "spec", "nodeAffinity", "required", "nodeSelectorTerms"))
    return Volumes([terms for terms in reach if terms], unbound)


async def _describe_unbound(api: Api, claim: Json) -> str:
    metadata, spec = claim["metadata"], claim["spec"]
    wish = f"{spec['resources']['requests']['storage']}, {', '.join(spec['accessModes'])}"
    # The binder files some of its complaints as Normal events.
    event = await last_event(api, metadata["namespace"], f"involvedObject.uid={metadata['uid']}")
    return f"claim {metadata['name']} ({wish}) is not bound" + (f": {event.message}" if event else "")


async def _waits_for_a_pod(api: Api, claim: Json) -> bool:
    name = claim["spec"].get("storageClassName")
    storage_class = await api.get(kinds.STORAGE_CLASS, None, name) if name else None
    return storage_class is not None and storage_class.get("volumeBindingMode") == "WaitForFirstConsumer"
