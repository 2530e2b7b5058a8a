"""Observes a run's placement: its entry in the queue, the nodes to exclude, and the score of where it is."""

import asyncio
import time
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Self

from kubetron.controller.kube.cache import Cache
from kubetron.controller.kube.client import Api
from kubetron.controller.observe.diagnostics import survey_volumes
from kubetron.controller.observe.edit_check import kubelet_obstacle
from kubetron.controller.observe.edits import edit_obstacle
from kubetron.controller.observe.quotas import charge_of
from kubetron.controller.observe.rehearsal import rehearse_pod
from kubetron.controller.policy.observation import Observation
from kubetron.controller.policy.provisioning import awaited_nodes
from kubetron.controller.policy.queueing import restart_seconds, timing_of
from kubetron.controller.queue.capacity import Capacity
from kubetron.controller.queue.quotas import quota_refusal
from kubetron.controller.queue.scheduler import GangScheduler
from kubetron.controller.queue.types import QueueEntry
from kubetron.manifests import kinds
from kubetron.manifests.compute_domain import lacks_channel
from kubetron.manifests.placers.registry import placer_for
from kubetron.manifests.pod import require_one_of
from kubetron.manifests.render import pod_spec
from kubetron.objects.pod import node_fields
from kubetron.objects.quota import QuotaCharge
from kubetron.objects.recipe import RecipeResource
from kubetron.objects.status import Reason, StatusReason
from kubetron.placement.cluster import IMEX_CHANNEL, Amounts, pod_requests
from kubetron.placement.demand import Demand
from kubetron.placement.score import PlacementScore, assess
from kubetron.placement.solver import find_shortage
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Launch, digest

BOUND_CLAIM_SECONDS = 300  # before the claims of a run that waits are read again

FREE_NODES_ARE_KEPT = StatusReason(Reason.WAITING_IN_LINE, "the free nodes are kept for runs ahead of it")


@dataclass(frozen=True)
class _Admitted:
    """What the cluster's admission makes of a run's pods, as far as it bears on their nodes."""

    requests: Amounts | None = None
    node_fields: Json = field(default_factory=dict)
    is_rehearsed: bool = False

    @classmethod
    def of(cls, spec: Json) -> Self:
        return cls(pod_requests(spec), node_fields(spec), is_rehearsed=True)


@dataclass(frozen=True)
class _Needs:
    """The parts of a queue entry that take API calls or time to work out."""

    pod_digest: str
    launch_hash: str
    demand: Demand
    priority: int
    may_preempt: bool
    restart_seconds: float
    admitted: _Admitted


class SchedulerClient:
    """The reconciler's link to the gang scheduler and the solver, with what it remembers of each run."""

    def __init__(self, api: Api, cache: Cache, scheduler: GangScheduler) -> None:
        self._api, self._cache, self._scheduler = api, cache, scheduler
        self._needs: dict[str, _Needs] = {}
        self._claims_trusted_until: dict[str, float] = {}
        self._charges: dict[str, tuple[object, QuotaCharge]] = {}
        self._scores: dict[str, tuple[object, PlacementScore]] = {}

    async def join_queue(self, seen: Observation, launch: Launch) -> Observation:
        """Submits the run's entry. Returns the observation with the queue's result, or an obstacle."""
        uid, status = launch.owner.uid, seen.resource.status
        needs = self._needs.get(uid)
        needs = needs if needs and needs.launch_hash == launch.hash else None
        admitted = await self._admitted(seen, launch, needs)
        if isinstance(admitted, StatusReason):
            self.leave_queue(uid, is_vacated=True)
            return replace(seen, start_blocker=admitted)
        is_bound = seen.workload is not None and all(pod.node for pod in seen.gang)
        is_recent = time.monotonic() < self._claims_trusted_until.get(uid, 0)
        if not (needs and needs.admitted == admitted and (is_bound or is_recent)):
            is_recent = False
            volumes = await survey_volumes(self._api, launch)
            if volumes.is_blocking and seen.workload is None:
                self.leave_queue(uid, is_vacated=True)
                return replace(seen, start_blocker=volumes.blocker)
            needs = self._needs[uid] = await _needs_of(
                self._api, self._cache, launch, admitted, volumes.node_terms, needs
            )
            if not (volumes.unbound or volumes.blocker):
                self._claims_trusted_until[uid] = time.monotonic() + BOUND_CLAIM_SECONDS
        release = status.tenure.release
        entry = QueueEntry(
            launch.owner,
            launch.hash,
            needs.demand,
            needs.pod_digest,
            needs.priority,
            since=(release and release.queued_time) or seen.resource.created,
            has_workload=seen.workload is not None,
            awaited=awaited_nodes(self._cache.request_of(launch.owner), seen.now),
            avoided=frozenset(node.name for node in status.avoided_nodes),
            suspects=frozenset(node.name for node in status.avoided_nodes if node.is_suspect),
            charge=await self._charge(launch, has_workload=seen.workload is not None),
            are_pods_refused=bool(seen.diagnostics.workload_event)
            and not any(pod.node for pod in seen.live_pods),
            may_preempt=needs.may_preempt,
            timing=timing_of(seen, launch, needs.restart_seconds),
        )
        result = self._scheduler.submit(entry)
        if is_recent and result and result.nodes and seen.workload is None:  # no pod is made on old news
            del self._claims_trusted_until[uid]
            return await self.join_queue(seen, launch)
        return self._with_move_into_racks(replace(seen, schedule_result=result), launch)

    def _with_move_into_racks(self, seen: Observation, launch: Launch) -> Observation:
        """Rules out the nodes of pods that will need an IMEX channel, so that the workload is renewed."""
        reserved = seen.schedule_result.nodes if seen.schedule_result else ()
        leaving = {pod.node for pod in seen.live_pods if pod.node}.difference(reserved)
        if not (reserved and leaving):
            return seen
        old, new = ([seen.nodes[name] for name in each if name in seen.nodes] for each in (leaving, reserved))
        spec = pod_spec(launch)
        is_needed = lacks_channel(launch.recipe, spec, new) and not lacks_channel(launch.recipe, spec, old)
        return replace(seen, excluded_nodes=tuple(leaving)) if old and is_needed else seen

    def is_queued(self, uid: str) -> bool:
        return uid in self._needs

    def quota_allows(self, uid: str, others: Collection[str]) -> bool:
        return self._scheduler.quota_allows(uid, others)

    async def admit_edit(
        self, resource: RecipeResource, frozen: Launch, wanted: Launch
    ) -> StatusReason | None:
        """Why a live run may not yet stop for `wanted`, or None."""
        needs = await _needs_of_edit(self._api, self._cache, resource, frozen, wanted)
        if isinstance(needs, StatusReason):
            return needs
        pods = self._cache.pods_of(wanted.owner.uid) if resource.status.may_have_trained else ()
        if obstacle := await kubelet_obstacle(self._api, frozen, wanted, pods):
            return obstacle
        if not placer_for(wanted, resource.labels).uses_operator_queue:
            return None
        entry = QueueEntry(
            wanted.owner,
            wanted.hash,
            needs.demand,
            needs.pod_digest,
            needs.priority,
            since=resource.created,
            avoided=frozenset(node.name for node in resource.status.avoided_nodes),
            may_preempt=False,
        )
        return None if await self._scheduler.reserve_for_edit(entry) else FREE_NODES_ARE_KEPT

    def leave_queue(self, uid: str, *, is_vacated: bool) -> None:
        self._scheduler.withdraw(uid, is_vacated=is_vacated)
        self._needs.pop(uid, None)
        self._claims_trusted_until.pop(uid, None)
        self._charges.pop(uid, None)
        if is_vacated:
            self._scores.pop(uid, None)

    async def quota_refusal(self, seen: Observation, launch: Launch) -> StatusReason | None:
        """For other placers. One with a queue of its own may yet free the quota, by preemption."""
        quotas = self._cache.quotas.in_namespace(launch.owner.namespace)
        if not quotas:
            return None
        charge = await charge_of(self._api, self._cache, launch, with_objects=True)
        return quota_refusal(quotas, charge, counts_use=launch.recipe.scheduling.placer == "scheduler")

    async def excluded_nodes(self, seen: Observation, launch: Launch) -> tuple[str, ...]:
        """The nodes that keep faulting, if the run fits without them.

        Only for other placers, which take a ban and not a preference.
        """
        suspects = tuple(node.name for node in seen.resource.status.avoided_nodes if node.is_suspect)
        matters = seen.workload is None or any(pod.node in suspects for pod in seen.live_pods)
        if not (suspects and matters) or seen.uses_operator_queue:
            return ()
        uid = launch.owner.uid
        nodes, pod_usage = list(self._cache.nodes.values()), list(self._cache.pod_usage.values())

        def has_room() -> bool:
            cluster = Capacity(nodes, pod_usage).without({uid})
            return not find_shortage(
                Demand.of(launch.recipe, pod_spec(launch), launch.levels), cluster, avoid=suspects
            )

        return suspects if await asyncio.to_thread(has_room) else ()

    async def score(self, seen: Observation, launch: Launch) -> PlacementScore | None:
        """The score of the nodes that the pods are on, whoever put them there."""
        nodes = [node for pod in seen.gang if (node := self._cache.nodes.get(pod.node or ""))]
        if not len(nodes) == len(seen.gang) == launch.recipe.resources.nodes:
            return None
        key, known = (launch.hash, nodes), self._scores.get(launch.owner.uid)
        if known is None or known[0] != key:
            known = key, await asyncio.to_thread(assess, launch.recipe, launch.levels, nodes)
            self._scores[launch.owner.uid] = known
        return known[1]

    async def _charge(self, launch: Launch, *, has_workload: bool) -> QuotaCharge | None:
        uid, namespace = launch.owner.uid, launch.owner.namespace
        subjects = {quota.subject for quota in self._cache.quotas.in_namespace(namespace)}
        if not subjects:
            return None
        key = launch.hash, has_workload, subjects, self._cache.limit_ranges.in_namespace(namespace)
        if uid not in self._charges or self._charges[uid][0] != key:
            self._charges[uid] = (
                key,
                await charge_of(self._api, self._cache, launch, with_objects=not has_workload),
            )
        return self._charges[uid][1]

    async def _admitted(
        self, seen: Observation, launch: Launch, known: _Needs | None
    ) -> _Admitted | StatusReason:
        """From a rehearsed pod, and then from the real ones, which an earlier release may have rendered."""
        if seen.workload and seen.gang:
            newest = max(seen.gang, key=lambda pod: pod.created)
            return _Admitted(newest.requests, newest.node_fields)
        if known or seen.workload:
            return known.admitted if known else _Admitted()
        pod = await rehearse_pod(self._api, launch)
        return StatusReason(Reason.CREATE_FAILED, pod.refusal) if pod.refusal else _Admitted.of(pod.spec)


async def obstacle_to_edit(
    api: Api, cache: Cache, resource: RecipeResource, frozen: Launch, wanted: Launch
) -> StatusReason | None:
    """What `admit_edit` would say, as far as that is known with nothing made or reserved."""
    found = await _needs_of_edit(api, cache, resource, frozen, wanted)
    return found if isinstance(found, StatusReason) else None


async def _needs_of_edit(
    api: Api, cache: Cache, resource: RecipeResource, frozen: Launch, wanted: Launch
) -> _Needs | StatusReason:
    volumes = await survey_volumes(api, wanted, needs_own_claim=resource.status.may_have_trained)
    if volumes.blocker:
        return volumes.blocker
    pod = await rehearse_pod(api, wanted)
    needs = await _needs_of(api, cache, wanted, _Admitted.of(pod.spec), volumes.node_terms, None)
    is_queued = placer_for(wanted, resource.labels).uses_operator_queue
    return await edit_obstacle(api, cache, frozen, wanted, pod, needs.demand, is_queued=is_queued) or needs


async def _needs_of(
    api: Api,
    cache: Cache,
    launch: Launch,
    admitted: _Admitted,
    node_terms: list[list[Json]],
    known: _Needs | None,
) -> _Needs:
    spec = pod_spec(launch, list(cache.nodes.values())) | admitted.node_fields
    for terms in node_terms:
        require_one_of(spec, terms)
    requests = admitted.requests or pod_requests(spec)
    if admitted.is_rehearsed and (channel := pod_requests(spec).get(IMEX_CHANNEL)):
        requests = {**requests, IMEX_CHANNEL: channel}  # a rehearsed pod has no ComputeDomain
    pod_digest = digest([spec, requests])
    if known and known.pod_digest == pod_digest:
        return replace(known, admitted=admitted)
    found = await _priority_class(api, spec.get("priorityClassName"))
    return _Needs(
        pod_digest,
        launch.hash,
        replace(Demand.of(launch.recipe, spec, launch.levels), requests=requests),
        priority=int(found.get("value", 0)),
        may_preempt=found.get("preemptionPolicy") != "Never",
        restart_seconds=restart_seconds(launch.recipe),
        admitted=admitted,
    )


async def _priority_class(api: Api, name: str | None) -> Json:
    async for item in api.list(kinds.PRIORITY_CLASS):
        if item["metadata"]["name"] == name or (not name and item.get("globalDefault")):
            return item
    return {}
