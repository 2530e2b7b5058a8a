"""Asks the cluster what the watches do not tell: why pods have not started, and when a node fell silent."""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

from kubetron.controller.api import Api
from kubetron.controller.events import Warnings, last_event
from kubetron.controller.kueue import ask_kueue
from kubetron.controller.observation import Clues
from kubetron.controller.pod_records import Pod, Trouble
from kubetron.controller.records import Workload
from kubetron.controller.volumes import survey_volumes
from kubetron.manifests import kinds, names
from kubetron.manifests.backends import jobset
from kubetron.recipe.launch import Launch
from kubetron.recipe.pod_template import items_at
from kubetron.report import now

KUBELET_PATIENCE = timedelta(seconds=20)  # its first try at a new claim or ConfigMap often fails
NODE_LEASES = "kube-node-lease"
LONG_AGO = datetime.min.replace(tzinfo=UTC)


async def gather_clues(
    api: Api, warnings: Warnings, launch: Launch, workload: Workload, gang: list[Pod]
) -> Clues:
    namespace = launch.owner.namespace
    if workload.is_suspended:
        return Clues(held_by_kueue=await ask_kueue(api, namespace, workload.uid))
    if any(pod.is_deleting for pod in gang):
        home = await api.get(kinds.NAMESPACE, None, namespace)
        if home is None or "deletionTimestamp" in home["metadata"]:
            return Clues(is_namespace_ending=True)
    workload_event = pod_event = unbound_claim = None
    if len(gang) < launch.recipe.resources.nodes:
        workload_event = await _workload_warning(api, warnings, launch, workload)
    idle = [pod for pod in gang if not pod.running_since]
    if any(not pod.node and not pod.is_gated for pod in idle):
        unbound_claim = (await survey_volumes(api, launch)).unbound
    elif idle and not idle[0].trouble and now() - idle[0].created > KUBELET_PATIENCE:
        pod_event = await _pod_warning(api, warnings, namespace, idle[0])
    return Clues(workload_event, pod_event, unbound_claim)


async def _pod_warning(api: Api, warnings: Warnings, namespace: str, pod: Pod) -> Trouble | None:
    if not await warnings.concern(namespace, pod.uid):
        return None
    event = await last_event(api, namespace, f"involvedObject.uid={pod.uid},reason!=FailedScheduling")
    return event if event and event.reason.startswith("Failed") else None  # not `Pulling`


async def _workload_warning(
    api: Api, warnings: Warnings, launch: Launch, workload: Workload
) -> Trouble | None:
    namespace, job = launch.owner.namespace, jobset.job_name(names.base_name(launch.owner))
    if await warnings.concern(namespace, workload.uid):
        return await last_event(api, namespace, f"involvedObject.uid={workload.uid},type=Warning")
    if launch.backend == "jobset" and await warnings.concern(namespace, job):
        return await last_event(api, namespace, f"involvedObject.name={job},type=Warning", workload.created)
    return None


async def unready_since(api: Api, node_names: Iterable[str]) -> dict[str, datetime]:
    """From the API server and not the cache, since pods are deleted by force on this word."""
    found = {}
    for name in node_names:
        conditions = items_at(await api.get(kinds.NODE, None, name), "status", "conditions")
        ready = next((condition for condition in conditions if condition["type"] == "Ready"), {})
        if ready.get("status") == "True":
            continue
        since = ready.get("lastTransitionTime")
        # Kubernetes takes most of a minute to call a silent node Unknown; its lease has the true time.
        if ready.get("status") == "Unknown" and (lease := await api.get(kinds.LEASE, NODE_LEASES, name)):
            since = lease["spec"].get("renewTime") or since
        found[name] = datetime.fromisoformat(since) if since else LONG_AGO
    return found
