"""A run's dealings with its placer: its ticket, what its workload must say, and what came of it."""

import asyncio
from dataclasses import dataclass, replace

from kubetron.controller.kube.cache import Cache
from kubetron.controller.kube.client import Api
from kubetron.controller.observe.diagnostics import survey_volumes
from kubetron.controller.policy.observation import Observation
from kubetron.controller.queue.capacity import Capacity
from kubetron.controller.queue.scheduler import GangScheduler
from kubetron.controller.queue.types import QueueEntry
from kubetron.manifests import kinds
from kubetron.manifests.pod import require_one_of
from kubetron.manifests.render import pod_spec
from kubetron.objects.status import Reason, StatusReason
from kubetron.placement.demand import Demand
from kubetron.placement.score import Achieved, assess
from kubetron.placement.solver import find_shortage
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Launch, digest


@dataclass(frozen=True)
class Needs:
    pod_digest: str
    launch_hash: str
    demand: Demand
    priority: int


class Placing:
    def __init__(self, api: Api, cache: Cache, dispatcher: GangScheduler) -> None:
        self._api, self._cache, self._dispatcher = api, cache, dispatcher
        self._needs: dict[str, Needs] = {}
        self._achieved: dict[str, tuple[object, Achieved]] = {}

    async def join_queue(self, seen: Observation, launch: Launch) -> Observation:
        uid, status = launch.owner.uid, seen.resource.status
        needs = self._needs.get(uid)
        is_bound = seen.workload is not None and all(pod.node for pod in seen.gang)
        if not (needs and needs.launch_hash == launch.hash and is_bound):
            volumes = await survey_volumes(self._api, launch)
            if volumes.is_blocking and seen.workload is None:
                self.leave_queue(uid, is_vacated=True)
                return replace(seen, obstacle=StatusReason(Reason.CLAIM_UNBOUND, volumes.unbound or ""))
            needs = self._needs[uid] = await self._needs_of(launch, volumes.reach, needs)
        release = status.tenure.release
        ticket = QueueEntry(
            launch.owner,
            launch.hash,
            needs.demand,
            needs.pod_digest,
            needs.priority,
            since=(release and release.queued_time) or seen.resource.created,
            has_workload=seen.workload is not None,
            shunned=frozenset(entry.name for entry in status.avoided_nodes),
            suspects=frozenset(entry.name for entry in status.avoided_nodes if entry.is_suspect),
        )
        return replace(seen, verdict=self._dispatcher.post(ticket))

    def leave_queue(self, uid: str, *, is_vacated: bool) -> None:
        self._dispatcher.withdraw(uid, is_vacated=is_vacated)
        self._needs.pop(uid, None)
        if is_vacated:
            self._achieved.pop(uid, None)

    async def left_out(self, seen: Observation, launch: Launch) -> tuple[str, ...]:
        """Another placer can only be forbidden a node, so it is only while there is room elsewhere."""
        suspects = tuple(entry.name for entry in seen.resource.status.avoided_nodes if entry.is_suspect)
        matters = seen.workload is None or any(pod.node in suspects for pod in seen.live_pods)
        if not (suspects and matters) or seen.uses_operator_queue:
            return ()
        uid, nodes, tenants = launch.owner.uid, [*self._cache.nodes.values()], [*self._cache.tenants.values()]

        def has_room() -> bool:
            cluster = Capacity(nodes, tenants, {uid}).as_if_on(uid, [], {})
            return not find_shortage(
                Demand.of(launch.recipe, pod_spec(launch), launch.levels), cluster, avoid=suspects
            )

        return suspects if await asyncio.to_thread(has_room) else ()

    async def achieved(self, seen: Observation, launch: Launch) -> Achieved | None:
        """From where the pods are, whoever put them there."""
        nodes = [node for pod in seen.gang if (node := self._cache.nodes.get(pod.node or ""))]
        if not len(nodes) == len(seen.gang) == launch.recipe.resources.nodes:
            return None
        key, known = (launch.hash, nodes), self._achieved.get(launch.owner.uid)
        if known is None or known[0] != key:
            known = key, await asyncio.to_thread(assess, launch.recipe, launch.levels, nodes)
            self._achieved[launch.owner.uid] = known
        return known[1]

    async def _needs_of(self, launch: Launch, reach: list[list[Json]], known: Needs | None) -> Needs:
        spec = pod_spec(launch)
        for terms in reach:
            require_one_of(spec, terms)
        if known and (known.launch_hash, known.pod_digest) == (launch.hash, digest(spec)):
            return known
        priority = await self._priority(spec.get("priorityClassName"))
        return Needs(digest(spec), launch.hash, Demand.of(launch.recipe, spec, launch.levels), priority)

    async def _priority(self, class_name: str | None) -> int:
        async for item in self._api.list(kinds.PRIORITY_CLASS):
            if item["metadata"]["name"] == class_name or (not class_name and item.get("globalDefault")):
                return int(item["value"])
        return 0
