"""Feeds the cache and the queue: by kopf's watches, and by a periodic list in case they miss something."""

import asyncio
import logging
from typing import Any

import kopf

from kubetron.controller.api import PAGE_SIZE, Api
from kubetron.controller.cache import Cache
from kubetron.controller.leaders import Leaders
from kubetron.controller.records import Pod, RecipeResource
from kubetron.controller.work_queue import WorkQueue
from kubetron.manifests import kinds, names
from kubetron.recipe.spec import GROUP, VERSION

RELIST_SECONDS = 120

logger = logging.getLogger(__name__)


class Watches:
    def __init__(self, api: Api, cache: Cache, queue: WorkQueue, leaders: Leaders) -> None:
        self._api, self._cache, self._queue, self._leaders = api, cache, queue, leaders

    def register(self, registry: kopf.OperatorRegistry, settings: kopf.OperatorSettings) -> None:
        """Only `on.event`: kopf's other handlers add finalizers, or copy each object into an annotation."""
        settings.watching.label_selectors["v1", kinds.POD.plural] = names.UID_LABEL
        settings.watching.chunk_size = PAGE_SIZE
        kopf.on.event(GROUP, VERSION, kinds.RECIPE.plural, registry=registry)(self._on_recipe)
        kopf.on.event(GROUP, VERSION, kinds.PROFILE.plural, registry=registry)(self._on_profile)
        kopf.on.event("v1", kinds.POD.plural, registry=registry)(self._on_pod)

    async def relist(self) -> None:
        with self._cache.listing():
            recipes = [RecipeResource.of(body) async for body in self._api.list(kinds.RECIPE)]
            pods = [Pod.of(body) async for body in self._api.list(kinds.POD, labelSelector=names.UID_LABEL)]
            known = set(self._cache.recipes)
            self._cache.replace(recipes, pods)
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
        pod = Pod.of(event["object"])
        if event["type"] == "DELETED":
            self._cache.drop_pod(pod)
            self._leaders.forget(pod)
        else:
            self._cache.put_pod(pod)
        self._queue.add(pod.recipe_uid)
