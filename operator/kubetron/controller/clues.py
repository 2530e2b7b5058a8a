"""Asks the cluster why pods have not started. Only events and claims can tell."""

from datetime import datetime, timedelta

from kubetron.controller.api import Api
from kubetron.controller.observation import Clues
from kubetron.controller.records import Pod, Trouble, Workload
from kubetron.manifests import jobset, kinds, names
from kubetron.recipe.launch import Launch
from kubetron.recipe.section import Json
from kubetron.report import now

KUBELET_PATIENCE = timedelta(seconds=20)  # its first try at a new claim or ConfigMap often fails


async def gather_clues(api: Api, launch: Launch, workload: Workload, gang: list[Pod]) -> Clues:
    namespace, name = launch.owner.namespace, names.base_name(launch.owner)
    if any(pod.is_deleting for pod in gang):
        home = await api.get(kinds.NAMESPACE, None, namespace)
        if home is None or "deletionTimestamp" in home["metadata"]:
            return Clues(is_namespace_ending=True)
    workload_event = pod_event = unbound_claim = None
    if len(gang) < launch.recipe.resources.nodes:
        workload_event = await _last_warning(api, namespace, f"uid={workload.uid}")
        if launch.backend == "jobset" and not workload_event:
            workload_event = await _last_warning(
                api, namespace, f"name={jobset.job_name(name)}", workload.created
            )
    idle = [pod for pod in gang if not pod.running_since]
    if any(not pod.node for pod in idle):
        unbound_claim = await _unbound_claim(api, launch)
    elif idle and not idle[0].trouble and now() - idle[0].created > KUBELET_PATIENCE:
        pod_event = await _last_event(
            api, namespace, f"involvedObject.uid={idle[0].uid},reason!=FailedScheduling"
        )
        pod_event = (
            pod_event if pod_event and pod_event.reason.startswith("Failed") else None
        )  # not `Pulling`
    return Clues(workload_event, pod_event, unbound_claim)


async def _unbound_claim(api: Api, launch: Launch) -> str | None:
    namespace = launch.owner.namespace
    for name in dict.fromkeys(
        [names.claim_name(launch), *(volume.claim_name for volume in launch.recipe.volumes)]
    ):
        claim = await api.get(kinds.CLAIM, namespace, name)
        if claim is None:
            return f"there is no PersistentVolumeClaim {name} in namespace {namespace}; create it"
        if claim.get("status", {}).get("phase") != "Bound":
            spec = claim["spec"]
            wish = f"{spec['resources']['requests']['storage']}, {', '.join(spec['accessModes'])}"
            # The binder files some of its complaints as Normal events.
            event = await _last_event(api, namespace, f"involvedObject.uid={claim['metadata']['uid']}")
            return f"claim {name} ({wish}) is not bound" + (f": {event.message}" if event else "")
    return None


async def _last_warning(
    api: Api, namespace: str, subject: str, since: datetime | None = None
) -> Trouble | None:
    return await _last_event(api, namespace, f"involvedObject.{subject},type=Warning", since)


async def _last_event(
    api: Api, namespace: str, selector: str, since: datetime | None = None
) -> Trouble | None:
    events = [event async for event in api.list(kinds.EVENT, namespace, fieldSelector=selector)]
    last = max(events, key=_time, default=None)
    if last is None or (since and _time(last) < since):
        return None
    return Trouble(last.get("reason", ""), last.get("message", ""))


def _time(event: Json) -> datetime:
    return datetime.fromisoformat(event.get("lastTimestamp") or event["metadata"]["creationTimestamp"])
