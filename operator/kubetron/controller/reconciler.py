"""One pass over one recipe: observe, decide, act."""

import logging
from dataclasses import replace
from http import HTTPStatus

from kubetron.controller.api import Api, ApiError
from kubetron.controller.cache import Cache
from kubetron.controller.clues import gather_clues
from kubetron.controller.decide import Decision, Event, decide
from kubetron.controller.launches import Launches
from kubetron.controller.leaders import Leaders
from kubetron.controller.observation import Observation
from kubetron.controller.reasons import RefusedError
from kubetron.controller.records import RecipeResource, Workload
from kubetron.controller.state import Action
from kubetron.manifests import kinds, names
from kubetron.manifests.workload import WORKLOAD_TYPES
from kubetron.recipe.launch import Owner
from kubetron.report import now

STALE_RETRY_SECONDS = 0.5
MAX_EVENT_LENGTH = 1024

logger = logging.getLogger(__name__)


class StaleError(Exception):
    """The recipe has changed since the cache saw it."""


class Reconciler:
    def __init__(self, api: Api, cache: Cache, launches: Launches, leaders: Leaders) -> None:
        self._api, self._cache, self._launches, self._leaders = api, cache, launches, leaders

    async def __call__(self, uid: str) -> float | None:
        resource = self._cache.recipes.get(uid)
        if resource is None or resource.is_deleting:
            self._launches.forget(uid)
            return None
        try:
            return await self._reconcile(resource)
        except StaleError:
            await self._refresh(resource)
            return STALE_RETRY_SECONDS

    async def _reconcile(self, resource: RecipeResource) -> float | None:
        seen = await self._observe(resource)
        decision = decide(seen)
        if decision.status.launch != resource.status.launch:
            # Nothing is started or stopped for a launch until the status has recorded it.
            await self._publish(resource, decision)
            return 0
        if decision.action is Action.START:
            decision = await self._start(seen) or decision
        resource = await self._publish(resource, decision)
        # After the status, which must outlive the pods that it was read from.
        if decision.action is Action.STOP and seen.workload and not seen.workload.is_deleting:
            await self._confirm(resource)
            kind, name = _workload_of(resource)
            await self._api.delete(kind, resource.owner.namespace, name, seen.workload.uid)
        return decision.look_again_seconds

    async def _observe(self, resource: RecipeResource) -> Observation:
        uid = resource.owner.uid
        admission = await self._launches.admission(resource)
        workload = await self._workload(resource)
        pods = self._cache.pods_of(uid)
        leader = max((pod for pod in pods if pod.index == 0), key=lambda pod: pod.created, default=None)
        departed = self._cache.departed.get(uid)
        seen = Observation(resource, admission, now(), workload, pods, departed)
        if resource.status.has_ended:
            return seen
        seen = replace(seen, leader_report=await self._leaders.report(leader) if leader else None)
        if admission.in_force and workload and seen.has_current_workload:
            seen = replace(seen, clues=await gather_clues(self._api, admission.in_force, workload, seen.gang))
        return seen

    async def _workload(self, resource: RecipeResource) -> Workload | None:
        if resource.status.workload is None:
            return None
        kind, name = _workload_of(resource)
        body = await self._api.get(kind, resource.owner.namespace, name)
        workload = Workload.of(body) if body else None
        return workload if workload and workload.recipe_uid == resource.owner.uid else None

    async def _start(self, seen: Observation) -> Decision | None:
        """Returns another decision if the cluster refuses."""
        assert seen.admission.in_force is not None
        await self._confirm(seen.resource)
        self._cache.departed.pop(seen.resource.owner.uid, None)
        try:
            await self._launches.start(
                seen.admission.in_force, has_checkpoint=bool(seen.resource.status.checkpoint)
            )
        except RefusedError as error:
            return decide(replace(seen, obstacle=error.why))
        return None

    async def _publish(self, resource: RecipeResource, decision: Decision) -> RecipeResource:
        if decision.status == resource.status:
            return resource
        owner = resource.owner
        metadata = {"name": owner.name, "namespace": owner.namespace, "resourceVersion": resource.version}
        try:
            written = await self._api.replace_status(
                kinds.RECIPE.new(metadata, status=decision.status.to_json())
            )
        except ApiError as error:
            if error.status in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
                raise StaleError from None
            raise
        updated = RecipeResource.of(written)
        if self._cache.recipes.get(owner.uid) is resource:  # unless the watch has been quicker
            self._cache.put_recipe(updated)
        for event in decision.events:
            await self._record(owner, event)
        return updated

    async def _record(self, owner: Owner, event: Event) -> None:
        logger.info("%s/%s %s: %s", owner.namespace, owner.name, event.reason, event.message)
        time = now().isoformat()
        body = kinds.EVENT.new(
            {"generateName": f"{names.base_name(owner)}-", "namespace": owner.namespace},
            involvedObject={
                "apiVersion": kinds.RECIPE.api_version,
                "kind": kinds.RECIPE.name,
                **owner.to_json(),
            },
            type="Warning" if event.is_warning else "Normal",
            reason=event.reason,
            message=event.message[:MAX_EVENT_LENGTH],
            source={"component": "kubetron"},
            firstTimestamp=time,
            lastTimestamp=time,
            count=1,
        )
        try:
            await self._api.create(body)
        except ApiError as error:  # the status says the same
            logger.warning("Cannot record an event for %s/%s: %s", owner.namespace, owner.name, error)

    async def _confirm(self, resource: RecipeResource) -> None:
        """Pods are never started or stopped on the word of the cache alone."""
        body = await self._api.get(kinds.RECIPE, resource.owner.namespace, resource.owner.name)
        if body is None or body["metadata"]["resourceVersion"] != resource.version:
            raise StaleError

    async def _refresh(self, resource: RecipeResource) -> None:
        uid, known = resource.owner.uid, self._cache.recipes.get(resource.owner.uid)
        body = await self._api.get(kinds.RECIPE, resource.owner.namespace, resource.owner.name)
        if body is None or body["metadata"]["uid"] != uid:
            self._cache.drop_recipe(uid)
        elif self._cache.recipes.get(uid) is known:
            self._cache.put_recipe(RecipeResource.of(body))


def _workload_of(resource: RecipeResource) -> tuple[kinds.Kind, str]:
    reference = resource.status.workload
    assert reference is not None
    return next(
        chosen.kind for chosen in WORKLOAD_TYPES.values() if chosen.kind.name == reference.kind
    ), reference.name
