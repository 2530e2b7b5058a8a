"""Asks the cluster what the watches do not tell.

That is why pods have not started (from their events, their claims and their placer), on which nodes their
volumes can be mounted, and when a node fell silent.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from kubetron.controller.kube.client import Api
from kubetron.controller.kube.events import WarningIndex, last_event
from kubetron.controller.policy import claims
from kubetron.controller.policy.observation import Diagnostics
from kubetron.manifests import kinds, names
from kubetron.manifests.backends.registry import BACKENDS
from kubetron.manifests.claim_pod import is_for_one_node
from kubetron.manifests.placers.base import Placer, WaitQuery
from kubetron.manifests.placers.pod_group import PodGroupPlacer, pod_group_name
from kubetron.manifests.placers.registry import PLACERS
from kubetron.manifests.render import pod_spec
from kubetron.objects.pod import Pod, PodIssue
from kubetron.objects.recipe import Workload
from kubetron.objects.status import Reason, StatusReason
from kubetron.placement.cluster import LONG_AGO
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Launch
from kubetron.recipe.pod_template import items_at, map_at
from kubetron.report import now

KUBELET_GRACE = timedelta(seconds=20)  # its first try at a new claim or ConfigMap often fails
CONTROLLER_GRACE = timedelta(seconds=2)  # for a new Job to make its pods
ONE_TICK = timedelta(seconds=1)  # of the times in events and conditions
NODE_LEASES = "kube-node-lease"


@dataclass(frozen=True)
class ClaimStatus:
    """What a run's claims mean for its pods: whether they can start at all, and on which nodes."""

    node_terms: list[list[Json]]
    """For each volume that is zonal or local, the node selector terms of which a node must meet one."""
    unbound: str | None = None
    """Describes a claim that is not bound."""
    blocker: StatusReason | None = None
    """Why not all pods could start. None if a claim only awaits its first pod, or is not made yet."""
    awaits_volume: bool = False
    """Whether the blocker is only a claim whose volume is still to be made."""
    awaits_first_pod: bool = False
    """Whether some claim gets its volume where its first pod is."""
    is_for_one_node: bool = False
    is_for_one_pod: bool = False

    @property
    def is_blocking(self) -> bool:
        return self.blocker is not None

    @property
    def is_unsuitable(self) -> bool:
        return self.blocker is not None and self.blocker.reason is Reason.CLAIM_UNSUITABLE


async def gather_diagnostics(
    api: Api, warnings: WarningIndex, launch: Launch, placer: Placer, workload: Workload, gang: list[Pod]
) -> Diagnostics:
    """Why the workload's pods have not all started. It asks nothing while all of them run."""
    namespace = launch.owner.namespace
    if workload.is_suspended:
        if placer.wait_query is None:
            return Diagnostics()
        return Diagnostics(placer_message=await _ask_placer(api, placer.wait_query, namespace, workload.uid))
    if any(pod.is_deleting for pod in gang):
        body = await api.get(kinds.NAMESPACE, None, namespace)
        if body is None or "deletionTimestamp" in body["metadata"]:
            return Diagnostics(is_namespace_ending=True)
    workload_event = pod_event = unbound_claim = None
    if len(gang) < launch.recipe.resources.nodes:
        workload_event = await _workload_warning(api, warnings, launch, workload)
    idle = [pod for pod in gang if not pod.running_since]
    if any(not pod.node and not pod.is_gated for pod in idle):
        unbound_claim = (await survey_volumes(api, launch)).unbound
    elif idle and not idle[0].issue and now() - idle[0].created > KUBELET_GRACE:
        pod_event = await _pod_warning(api, warnings, namespace, idle[0])
    found = Diagnostics(workload_event, pod_event, unbound_claim)
    if isinstance(placer, PodGroupPlacer) and any(not pod.node for pod in idle):
        if (group := await api.get(placer.kind, namespace, pod_group_name(launch))) is None:
            return replace(found, is_pod_group_lost=True)
        return replace(
            found,
            placer_message=await _ask_pod_group(api, placer, group),
            has_lost_pod_to_scheduler=await _was_evicted_from(api, group, gang),
        )
    return found


async def stage_diagnostics(
    api: Api, warnings: WarningIndex, launch: Launch, job: Workload, pods: list[Pod]
) -> Diagnostics:
    """Why a stage's pod 0 does not run. `pods` has it, if it exists."""
    namespace, query = launch.owner.namespace, PLACERS["kueue"].wait_query
    if job.is_suspended and query:
        return Diagnostics(placer_message=await _ask_placer(api, query, namespace, job.uid))
    if not pods:
        if now() - job.created < CONTROLLER_GRACE:
            return Diagnostics()
        return Diagnostics(await last_event(api, namespace, f"involvedObject.uid={job.uid},type=Warning"))
    if pods[0].issue or now() - pods[0].created <= KUBELET_GRACE:
        is_unplaced = pods[0].issue and not pods[0].node
        return Diagnostics(unbound_claim=(await survey_volumes(api, launch)).unbound if is_unplaced else None)
    return Diagnostics(pod_event=await _pod_warning(api, warnings, namespace, pods[0]))


async def unready_since(api: Api, node_names: Iterable[str]) -> dict[str, datetime]:
    """Since when each of those nodes has been unready or gone.

    It asks the API server and not the cache, since pods are deleted by force on this answer.
    """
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


async def survey_volumes(
    api: Api, launch: Launch, *, needs_own_claim: bool = False, is_new: bool = False
) -> ClaimStatus:
    """Reads each claim that the pods mount, and its volume. `is_new` is for a recipe not yet stored."""
    volumes = items_at(pod_spec(launch), "volumes")
    sources = [source for item in volumes if (source := item.get("persistentVolumeClaim"))]
    found = [await _survey_claim(api, launch, source, needs_own_claim, is_new) for source in sources]
    # First what no waiting will mend.
    worst = max(
        found,
        key=lambda one: (one.is_unsuitable, one.is_blocking, bool(one.unbound), not one.awaits_volume),
        default=ClaimStatus([]),
    )
    return replace(
        worst,
        node_terms=[terms for one in found for terms in one.node_terms],
        awaits_first_pod=any(one.awaits_first_pod for one in found),
        is_for_one_node=any(one.is_for_one_node for one in found),
        is_for_one_pod=any(one.is_for_one_pod for one in found),
    )


async def storage_class_of(api: Api, claim: Json) -> Json | None:
    name = claim["spec"].get("storageClassName")
    return await api.get(kinds.STORAGE_CLASS, None, name) if name else None


async def _survey_claim(
    api: Api, launch: Launch, source: Json, needs_own_claim: bool, is_new: bool
) -> ClaimStatus:
    namespace, name = launch.owner.namespace, source["claimName"]
    claim, is_own = await api.get(kinds.PVC, namespace, name), claims.is_made_for(launch, name)
    if claim is None:
        missing = f"there is no PersistentVolumeClaim {name} in namespace {namespace}; create it"
        return ClaimStatus([], missing) if is_own and not needs_own_claim else _blocked(missing)
    if "deletionTimestamp" in map_at(claim, "metadata"):
        return _blocked(f"claim {name} is being deleted")
    problem = claims.mode_problem(
        launch, name, claim, is_read_only=source.get("readOnly", False), is_new=is_new
    )
    unsuitable = StatusReason(Reason.CLAIM_UNSUITABLE, str(problem)) if problem else None
    is_for_one_pod = "ReadWriteOncePod" in claim["spec"]["accessModes"]
    if is_for_one_pod and not unsuitable and (user := await _other_pod_with(api, launch, name)):
        message = (
            f"claim {name} is ReadWriteOncePod, and pod {user} has it; end that pod, or use another claim"
        )
        return _blocked(message, Reason.CLAIM_UNSUITABLE)
    found = ClaimStatus([], is_for_one_node=is_for_one_node(claim), is_for_one_pod=is_for_one_pod)
    if claims.is_bound(claim):
        volume = await api.get(kinds.VOLUME, None, claim["spec"]["volumeName"])
        terms = items_at(volume, "spec", "nodeAffinity", "required", "nodeSelectorTerms")
        return replace(found, node_terms=[terms] if terms else [], blocker=unsuitable)
    unbound, storage_class = await _describe_unbound(api, claim), await storage_class_of(api, claim)
    if is_own and claims.is_outdated(launch, claim, storage_class):
        message = (
            f"{unbound}. It was made for other settings than spec.storage has, and holds nothing:"
            f" run `kubectl delete pvc {name} -n {namespace}`, and it is made afresh"
        )
        return _blocked(message, Reason.CLAIM_UNSUITABLE)
    if unsuitable:
        return ClaimStatus([], blocker=unsuitable)
    if claims.waits_for_a_pod(storage_class):
        return replace(found, unbound=unbound, awaits_first_pod=True)
    return replace(
        found, unbound=unbound, blocker=StatusReason(Reason.CLAIM_UNBOUND, unbound), awaits_volume=True
    )


async def _other_pod_with(api: Api, launch: Launch, claim_name: str) -> str | None:
    """The name of a pod that has that claim, and is not the run's own."""
    on_a_node = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed"
    async for pod in api.list(kinds.POD, launch.owner.namespace, fieldSelector=on_a_node):
        mounted = (map_at(volume, "persistentVolumeClaim") for volume in items_at(pod, "spec", "volumes"))
        labels = map_at(pod, "metadata", "labels")
        is_own = launch.owner.uid in (labels.get(names.UID_LABEL), labels.get(names.STAGE_OF_LABEL))
        if not is_own and any(source.get("claimName") == claim_name for source in mounted):
            return str(pod["metadata"]["name"])
    return None


def _blocked(unbound: str, reason: Reason = Reason.CLAIM_UNBOUND) -> ClaimStatus:
    return ClaimStatus([], unbound, StatusReason(reason, unbound))


async def _ask_placer(api: Api, query: WaitQuery, namespace: str, workload_uid: str) -> str:
    for kind in query.kinds:
        if await api.serves(kind):
            selector = f"{query.uid_label}={workload_uid}"
            return query.explain([item async for item in api.list(kind, namespace, labelSelector=selector)])
    return query.not_installed


async def _was_evicted_from(api: Api, group: Json, gang: list[Pod]) -> bool:
    """The evicted pod may have gone unseen, but Volcano and KAI both leave an event on its PodGroup."""
    bound = [
        pod.bound_at or pod.created for pod in gang if pod.node and not (pod.is_deleting or pod.has_ended)
    ]
    metadata = group["metadata"]
    selector = f"involvedObject.uid={metadata['uid']},reason=Evict"
    return bool(bound and await last_event(api, metadata["namespace"], selector, since=max(bound) + ONE_TICK))


async def _ask_pod_group(api: Api, placer: PodGroupPlacer, body: Json) -> str:
    """Why the scheduler leaves the pods of that PodGroup pending."""
    namespace, name = body["metadata"]["namespace"], body["metadata"]["name"]
    message = placer.why_pending(body)
    if selector := placer.event_selector(body):
        event = await last_event(api, namespace, f"involvedObject.uid={body['metadata']['uid']},{selector}")
        message = event.message if event else message
    waiting = f"waiting for {placer.title} in its queue {body['spec'].get('queue')}"
    return (
        f"{waiting}: {message}" if message else f"{waiting}; it has given no reason for PodGroup {name} yet"
    )


async def _pod_warning(api: Api, warnings: WarningIndex, namespace: str, pod: Pod) -> PodIssue | None:
    if not await warnings.has_warning(namespace, pod.uid):
        return None
    event = await last_event(api, namespace, f"involvedObject.uid={pod.uid},reason!=FailedScheduling")
    return event if event and event.reason.startswith("Failed") else None  # not `Pulling`


async def _workload_warning(
    api: Api, warnings: WarningIndex, launch: Launch, workload: Workload
) -> PodIssue | None:
    namespace = launch.owner.namespace
    # From the bottom: once a child exists, its parent's failure to make it is over.
    for kind, name in reversed(BACKENDS[launch.backend].children(names.base_name(launch.owner))):
        selector = f"involvedObject.kind={kind.name},involvedObject.name={name},type=Warning"
        if await warnings.has_warning(namespace, name) and (
            event := await last_event(api, namespace, selector, workload.created)
        ):
            return event
    if await warnings.has_warning(namespace, workload.uid):
        return await last_event(api, namespace, f"involvedObject.uid={workload.uid},type=Warning")
    return None


async def _describe_unbound(api: Api, claim: Json) -> str:
    metadata, spec = claim["metadata"], claim["spec"]
    asked = f"{spec['resources']['requests']['storage']}, {', '.join(spec['accessModes'])}"
    # The binder files some of its complaints as Normal events.
    event = await last_event(api, metadata["namespace"], f"involvedObject.uid={metadata['uid']}")
    return f"claim {metadata['name']} ({asked}) is not bound" + (f": {event.message}" if event else "")
