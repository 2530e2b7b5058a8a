"""Feeds the cache and the queue: by kopf's watches, and by a periodic list in case they miss something."""

import asyncio
import logging
from typing import Any

import kopf

from kubetron.controller.api import PAGE_SIZE, Api
from kubetron.controller.cache import Cache
from kubetron.controller.gangs.dispatcher import Dispatcher
from kubetron.controller.leaders import Leaders
from kubetron.controller.pod_records import Pod, Tenant
from kubetron.controller.records import RecipeResource
from kubetron.controller.work_queue import WorkQueue
from kubetron.manifests import kinds, names
from kubetron.placement.cluster import Node
from kubetron.recipe.section import Json
from kubetron.recipe.spec import GROUP, VERSION

RELIST_SECONDS = 120

logger = logging.getLogger(__name__)


class Watches:
    def __init__(
        self, api: Api, cache: Cache, queue: WorkQueue, leaders: Leaders, dispatcher: Dispatcher
    ) -> None:
        self._api, self._cache, self._queue = api, cache, queue
        self._leaders, self._dispatcher = leaders, dispatcher

    def register(self, registry: kopf.OperatorRegistry, settings: kopf.OperatorSettings) -> None:
        """Only `on.event`: kopf's other handlers add finalizers, or copy each object into an annotation."""
        settings.watching.chunk_size = PAGE_SIZE
        kopf.on.event(GROUP, VERSION, kinds.RECIPE.plural, registry=registry)(self._on_recipe)
        kopf.on.event(GROUP, VERSION, kinds.PROFILE.plural, registry=registry)(self._on_profile)
        kopf.on.event("v1", kinds.POD.plural, registry=registry)(self._on_pod)
        kopf.on.event("v1", kinds.NODE.plural, registry=registry)(self._on_node)

    async def relist(self) -> None:
        with self._cache.listing() as listed:
            async for body in self._api.list(kinds.RECIPE):
                listed.recipes[body["metadata"]["uid"]] = RecipeResource.of(body)
            async for body in self._api.list(kinds.POD):
                if _is_ours(body):
                    listed.pods[body["metadata"]["uid"]] = Pod.of(body)
                if tenant := Tenant.of(body):
                    listed.tenants[body["metadata"]["uid"]] = tenant
            async for body in self._api.list(kinds.NODE):
                listed.nodes[body["metadata"]["name"]] = Node.of(body)
            known = set(self._cache.recipes)
        self._dispatcher.stir()
        for uid in known | self._cache.recipes.keys():
            self._queue.add(uid)

    async def relist_forever(self) -> None:
        while True:
            await asyncio.sleep(RELIST_SECONDS)
            try:
                await self.relist()
            except Exception:
                logger.exception("Listing the cluster failed; the watches go on")

    async def _on_recipe(self, event: Any, **_: Any) -> None:
        resource = RecipeResource.of(event["object"])
        if event["type"] == "DELETED":
            self._cache.drop_recipe(resource.owner.uid)
        else:
            self._cache.put_recipe(resource)
        self._queue.add(resource.owner.uid)

    async def _on_profile(self, event: Any, **_: Any) -> None:
        for uid, resource in self._cache.recipes.items():
            if resource.profile == event["object"]["metadata"]["name"] and not resource.status.holds(
                "Validated"
            ):
                self._queue.add(uid)

    async def _on_pod(self, event: Any, **_: Any) -> None:
        body, is_gone = event["object"], event["type"] == "DELETED"
        if self._cache.set_tenant(body["metadata"]["uid"], None if is_gone else Tenant.of(body)):
            self._dispatcher.stir()
        if not _is_ours(body):
            return
        pod = Pod.of(body)
        if is_gone:
            self._cache.drop_pod(pod)
            self._leaders.forget(pod)
        else:
            self._cache.put_pod(pod)
        self._dispatcher.stir()
        self._queue.add(pod.recipe_uid)

    async def _on_node(self, event: Any, **_: Any) -> None:
        name = event["object"]["metadata"]["name"]
        node = None if event["type"] == "DELETED" else Node.of(event["object"])
        if self._cache.set_node(name, node):
            self._dispatcher.stir()
            for uid in self._cache.recipes_on(name):
                self._queue.add(uid)


def _is_ours(pod: Json) -> bool:
    return names.UID_LABEL in pod["metadata"].get("labels", {})
