"""Feeds the cache and the work queue: from kopf's watches, and from a periodic list in case they miss any."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from typing import Any

import kopf
from pydantic import ValidationError

from kubetron.controller.kube.cache import Cache
from kubetron.controller.kube.client import PAGE_SIZE, Api
from kubetron.controller.kube.workqueue import WorkQueue
from kubetron.controller.observe.reports import ReportClient
from kubetron.controller.queue.scheduler import GangScheduler
from kubetron.manifests import kinds, names
from kubetron.objects.pod import Pod, PodUsage
from kubetron.objects.recipe import RecipeResource
from kubetron.placement.cluster import Node
from kubetron.recipe.base import Json
from kubetron.recipe.schema.spec import GROUP, VERSION

RELIST_SECONDS = 120
FIRST_RETRY_SECONDS = 2
SILENCE_SECONDS = 70  # a watch that lives gets a bookmark every minute
PAUSE_PER_POD_SECONDS = 0.0003  # a reconcile reads the whole gang, so a large one's events are batched

logger = logging.getLogger(__name__)


class Informers:
    """The watches on recipes, profiles, pods and nodes."""

    def __init__(
        self,
        api: Api,
        cache: Cache,
        queue: WorkQueue,
        reports: ReportClient,
        scheduler: GangScheduler,
        is_watched: Callable[[str], bool],
    ) -> None:
        """Pods count in every namespace, since they take room; recipes only where `is_watched`."""
        self._api, self._cache, self._queue = api, cache, queue
        self._reports, self._scheduler, self._is_watched = reports, scheduler, is_watched
        self.listed = asyncio.Event()

    async def watch_until_signalled(self) -> None:
        """Runs kopf with only `on.event`: its other handlers add finalizers, or annotate each object."""
        registry = kopf.OperatorRegistry()
        kopf.on.login(registry=registry)(kopf.login_via_client)
        kopf.on.event(GROUP, VERSION, kinds.RECIPE.plural, registry=registry)(self._on_recipe)
        kopf.on.event(GROUP, VERSION, kinds.PROFILE.plural, registry=registry)(self._on_profile)
        kopf.on.event("v1", kinds.POD.plural, registry=registry)(self._on_pod)
        kopf.on.event("v1", kinds.NODE.plural, registry=registry)(self._on_node)
        await kopf.operator(registry=registry, settings=_kopf_settings(), clusterwide=True, standalone=True)

    async def relist(self) -> None:
        with self._cache.listing() as listed:
            async for body in self._api.list(kinds.RECIPE):
                if resource := self._read_recipe(body):
                    listed.recipes[resource.owner.uid] = resource
            async for body in self._api.list(kinds.POD):
                if is_ours := self._is_ours(body, listed.recipes):
                    listed.pods[body["metadata"]["uid"]] = Pod.of(body)
                if usage := _usage_of(body, is_of_a_run=is_ours):
                    listed.pod_usage[body["metadata"]["uid"]] = usage
            async for body in self._api.list(kinds.NODE):
                listed.nodes[body["metadata"]["name"]] = Node.of(body)
            known = set(self._cache.recipes)
        self._scheduler.wake()
        for uid in known | self._cache.recipes.keys():
            self._queue.add(uid)

    async def relist_forever(self) -> None:
        while True:
            try:
                await self.relist()
                self.listed.set()
            except Exception:
                logger.exception("Listing the cluster failed; the watches go on")
            await asyncio.sleep(RELIST_SECONDS if self.listed.is_set() else FIRST_RETRY_SECONDS)

    async def _on_recipe(self, event: Any, **_: Any) -> None:
        uid = event["object"]["metadata"]["uid"]
        if event["type"] != "DELETED" and (resource := self._read_recipe(event["object"])):
            self._cache.put_recipe(resource)
        else:
            self._cache.drop_recipe(uid)
        self._queue.add(uid)

    async def _on_profile(self, event: Any, **_: Any) -> None:
        name = event["object"]["metadata"]["name"]
        self._cache.put_profile(name, event["object"].get("spec") or {})
        for uid, resource in self._cache.recipes.items():
            if resource.profile == name and not resource.status.holds("Validated"):
                self._queue.add(uid)

    async def _on_pod(self, event: Any, **_: Any) -> None:
        body, is_gone = event["object"], event["type"] == "DELETED"
        is_ours = self._is_ours(body, self._cache.recipes)
        usage = None if is_gone else _usage_of(body, is_of_a_run=is_ours)
        has_changed = self._cache.set_pod_usage(body["metadata"]["uid"], usage)
        if not is_ours:
            if has_changed:
                self._scheduler.wake()
            return
        pod = Pod.of(body)
        if is_gone:
            self._cache.drop_pod(pod)
            self._reports.forget(pod)
        else:
            self._cache.put_pod(pod)
        if is_gone or not self._scheduler.expects(pod):
            self._scheduler.wake()
        self._queue.add_within(pod.recipe_uid, PAUSE_PER_POD_SECONDS * self._cache.pod_count(pod.recipe_uid))

    async def _on_node(self, event: Any, **_: Any) -> None:
        name = event["object"]["metadata"]["name"]
        node = None if event["type"] == "DELETED" else Node.of(event["object"])
        if self._cache.set_node(name, node):
            self._scheduler.wake()
            for uid in self._cache.recipes_on(name):
                self._queue.add(uid)

    def _read_recipe(self, body: Json) -> RecipeResource | None:
        metadata = body["metadata"]
        try:
            return RecipeResource.of(body) if self._is_watched(metadata["namespace"]) else None
        except ValidationError:  # one recipe must not keep the operator from starting
            logger.exception("The status of %s/%s is unreadable", metadata["namespace"], metadata["name"])
            return None

    def _is_ours(self, pod: Json, recipes: Mapping[str, RecipeResource]) -> bool:
        """Whether the pod is a run's. Anyone can copy a label, but not into another's namespace."""
        namespace, uid = pod["metadata"]["namespace"], pod["metadata"].get("labels", {}).get(names.UID_LABEL)
        if resource := recipes.get(uid):
            return bool(resource.owner.namespace == namespace)
        return uid is not None and self._is_watched(namespace)


def _usage_of(pod: Json, *, is_of_a_run: bool) -> PodUsage | None:
    try:
        return PodUsage.of(pod, is_of_a_run=is_of_a_run)
    except ValueError:  # an absurd quantity; the scheduler still has the last word on that node
        return None


class _NoDiffs(kopf.AnnotationsDiffBaseStorage):
    """Keeps kopf from copying each object three times an event, for a diff that `on.event` never sees."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return kopf.BodyEssence()

    def fetch(self, **_: Any) -> None:
        return None


def _kopf_settings() -> kopf.OperatorSettings:
    """Settings that cut kopf down to its watches."""
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False  # its log lines are not events worth keeping
    settings.scanning.disabled = True  # it would need to list every CRD and namespace
    settings.persistence.diffbase_storage = _NoDiffs()
    settings.queueing.idle_timeout = 0.1  # until then a task for each object holds its whole body
    settings.watching.chunk_size = PAGE_SIZE
    settings.watching.server_timeout = 300
    settings.watching.connect_timeout = 30
    settings.watching.inactivity_timeout = SILENCE_SECONDS
    return settings
