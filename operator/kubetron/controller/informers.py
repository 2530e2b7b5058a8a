"""Feeds the cache from the watches, and tells the work queue and the scheduler what each change concerns."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from pydantic import ValidationError

from kubetron.controller.kube.cache import Cache, Store
from kubetron.controller.kube.client import Api
from kubetron.controller.kube.recipe_watch import RecipeWatch
from kubetron.controller.kube.reflector import ObjectKey, Reflector, name_of, uid_of
from kubetron.controller.kube.workqueue import WorkQueue
from kubetron.controller.observe.reports import ReportClient
from kubetron.controller.queue.scheduler import GangScheduler
from kubetron.controller.settings import Settings
from kubetron.manifests import kinds, names
from kubetron.objects.pod import ENDED, Pod, PodUsage
from kubetron.objects.recipe import RecipeResource, Workload
from kubetron.placement.cluster import Node
from kubetron.placement.devices import DeviceIndex
from kubetron.recipe.base import Json

PAUSE_PER_POD_SECONDS = 0.0003  # a reconcile reads the whole gang, so a large one's events are batched
LABELED_PODS = {"labelSelector": names.UID_LABEL}
OTHER_PODS = {
    "labelSelector": f"!{names.UID_LABEL}",
    "fieldSelector": ",".join(f"status.phase!={phase}" for phase in ENDED),  # those take no room
}

logger = logging.getLogger(__name__)


class Informers:
    """The watches. Pods count in every namespace, since they take room; recipes only in those watched."""

    def __init__(
        self,
        api: Api,
        cache: Cache,
        queue: WorkQueue,
        reports: ReportClient,
        scheduler: GangScheduler,
        settings: Settings,
    ) -> None:
        self._api, self._cache, self._queue = api, cache, queue
        self._reports, self._scheduler, self._settings = reports, scheduler, settings
        cache.chains.on_change = queue.add
        self.listed = asyncio.Event()
        """Set once the cache has first been filled."""
        self._are_recipes_listed = asyncio.Event()
        self._recipes = RecipeWatch(api, self._on_recipe, self._on_state)
        self._reflectors: list[Reflector[str] | Reflector[ObjectKey]] = [
            Reflector(api, kinds.POD, uid_of, self._on_labeled_pod, self._on_state, selectors=LABELED_PODS),
            Reflector(api, kinds.POD, uid_of, self._on_other_pod, self._on_state, selectors=OTHER_PODS),
            Reflector(api, kinds.NODE, name_of, self._on_node, self._on_state),
        ]
        self._devices, self._bare_nodes = DeviceIndex(), dict[str, Node]()
        self._watch_devices(kinds.DEVICE_CLASS, self._devices.set_class)
        self._watch_devices(kinds.RESOURCE_SLICE, self._devices.set_slice)
        self._watch_devices(kinds.RESOURCE_CLAIM, self._devices.set_claim)
        self._quota_subjects: dict[ObjectKey, object] = {}
        self._owners: dict[tuple[kinds.Kind, ObjectKey], str] = {}
        self._watch(
            cache.provisioning_requests, self._on_request, is_namespaced=True, labelSelector=names.UID_LABEL
        )
        self._watch(cache.profiles, self._on_profile)
        self._watch(cache.quotas, self._on_quota, is_namespaced=True)
        self._watch(cache.limit_ranges, self._look_at_namespace, is_namespaced=True)
        for store in cache.workloads.values():
            self._watch(
                store, partial(self._on_workload, store), is_namespaced=True, labelSelector=names.UID_LABEL
            )
        self._watch(
            cache.stage_pods, self._on_stage_pod, is_namespaced=True, labelSelector=names.STAGE_OF_LABEL
        )
        cache.current.clear()

    async def run(self) -> None:
        """Runs for ever, whatever the API server answers."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._recipes.run())
            await self._are_recipes_listed.wait()  # a pod is a run's only in its recipe's namespace
            for reflector in self._reflectors:
                tasks.create_task(reflector.run())

    def _watch[T](
        self,
        store: Store[T],
        on_change: Callable[[ObjectKey], None],
        *,
        is_namespaced: bool = False,
        **selectors: str,
    ) -> None:
        """Keeps the store filled, and calls `on_change` when what it holds of an object has changed.

        A kind that `is_namespaced` is watched only where recipes are, so the role for runs is enough.
        """

        def on_object(key: ObjectKey, body: Json | None) -> None:
            if store.set(key.namespace, key.name, None if body is None else store.read(body)):
                on_change(key)

        def on_state() -> None:
            was_served = store.is_served
            store.is_served = any(reflector.is_served for reflector in reflectors)
            store.is_current = all(reflector.is_current for reflector in reflectors)
            if store.is_served != was_served:
                self._look_at_everything()
            self._on_state()

        reflectors = [
            Reflector(
                self._api, store.kind, name_of, on_object, on_state, where, selectors, store.is_optional
            )
            for where in (self._settings.watch if is_namespaced and self._settings.watch else [""])
        ]
        self._reflectors += reflectors

    def _watch_devices(self, kind: kinds.Kind, record: Callable[[str, Json | None], Iterable[str]]) -> None:
        """Watches one kind of dynamic resource allocation, which shows in the cache as the nodes' room."""

        def on_object(key: ObjectKey, body: Json | None) -> None:
            for name in record("/".join(key), body):
                self._store_node(name)

        self._reflectors.append(
            Reflector(self._api, kind, name_of, on_object, self._on_state, is_optional=True)
        )

    def _on_state(self) -> None:
        if self._recipes.is_current:
            self._are_recipes_listed.set()
        if not self._recipes.is_current or any(reflector.is_awaited for reflector in self._reflectors):
            self._cache.current.clear()
        elif not self._cache.current.is_set():
            self._cache.current.set()
            self.listed.set()
            self._look_at_everything()

    def _look_at_everything(self) -> None:
        self._scheduler.wake()
        for uid in self._cache.recipes:
            self._queue.add(uid)

    def _on_recipe(self, uid: str, body: Json | None) -> None:
        known = self._cache.recipes.get(uid)
        if known and body and known.version == body["metadata"]["resourceVersion"]:
            return  # listed again, or this replica's own write
        if resource := body and self._read_recipe(body):
            self._cache.put_recipe(resource)
            if known and not _needs_reconcile(known, resource):
                return
        else:
            self._cache.drop_recipe(uid)
        self._queue.add(uid)

    def _on_profile(self, key: ObjectKey) -> None:
        self._cache.put_profile(key.name, self._cache.profiles.get(*key) or {})
        for uid, resource in self._cache.recipes.items():
            keeps_its_own = resource.status.may_have_trained and resource.status.holds("Validated")
            if resource.profile == key.name and not keeps_its_own:
                self._queue.add(uid)

    def _on_workload(self, store: Store[Workload], key: ObjectKey) -> None:
        workload = store.get(*key)
        self._on_owned(
            store.kind,
            key,
            workload.recipe_uid if workload else None,
            is_of_a_stage=bool(workload and workload.stage),
        )

    def _on_stage_pod(self, key: ObjectKey) -> None:
        pod = self._cache.stage_pods.get(*key)
        self._on_owned(kinds.POD, key, pod.recipe_uid if pod else None, is_of_a_stage=True)

    def _on_owned(self, kind: kinds.Kind, key: ObjectKey, owner: str | None, *, is_of_a_stage: bool) -> None:
        """Queues the recipe that an object belongs to, and the one that it belonged to."""
        earlier = self._owners.pop((kind, key), None)
        if owner:
            self._owners[kind, key] = owner
        self._cache.index_stage_object(kind, key.name, earlier, owner if is_of_a_stage else None)
        for uid in filter(None, {earlier, owner}):
            self._queue.add(uid)

    def _on_quota(self, key: ObjectKey) -> None:
        """Its use changes with each pod, which concerns the queue alone."""
        quota, before = self._cache.quotas.get(*key), self._quota_subjects.pop(key, None)
        if quota:
            self._quota_subjects[key] = quota.subject
        if self._quota_subjects.get(key) != before:
            self._look_at_namespace(key)
            self._scheduler.wake()
        else:
            self._scheduler.wake_for_minor_change()

    def _look_at_namespace(self, key: ObjectKey) -> None:
        for uid, resource in self._cache.recipes.items():
            if resource.owner.namespace == key.namespace and not resource.status.has_ended:
                self._queue.add(uid)

    def _on_request(self, key: ObjectKey) -> None:
        if request := self._cache.provisioning_requests.get(*key):
            self._queue.add(request.recipe_uid)

    def _on_labeled_pod(self, uid: str, body: Json | None) -> None:
        pod = Pod.of(body) if body and self._is_ours(body) else None
        usage = _usage_of(body, is_of_a_run=pod is not None) if body and names.recipe_uid_of(body) else None
        has_changed, before = self._cache.set_pod_usage(uid, usage), self._cache.pod(uid)
        if before and not (pod and pod.recipe_uid == before.recipe_uid):
            self._cache.drop_pod(before)
            self._reports.forget(before)
            self._reconcile_soon(before)
        if pod:
            self._cache.put_pod(pod)
            self._reconcile_soon(pod)
            has_changed = not self._scheduler.expects(pod)
        if has_changed or (before and not pod):
            self._scheduler.wake()

    def _on_other_pod(self, uid: str, body: Json | None) -> None:
        # Under a key of its own: a pod that gains or loses the label is in both watches for a moment.
        key, usage = f"other/{uid}", _usage_of(body) if body else None
        before = self._cache.pod_usage.get(key)
        if not self._cache.set_pod_usage(key, usage):
            return
        if any(_holds_device(each) for each in (before, usage) if each):
            self._scheduler.wake()
        else:
            self._scheduler.wake_for_minor_change()

    def _on_node(self, key: ObjectKey, body: Json | None) -> None:
        if body:
            self._bare_nodes[key.name] = Node.of(body)
        else:
            self._bare_nodes.pop(key.name, None)
        self._store_node(key.name)

    def _store_node(self, name: str) -> None:
        bare = self._bare_nodes.get(name)
        claimed = self._devices.claimed_on(bare) if bare else None
        if self._cache.set_pod_usage(f"claims/{name}", PodUsage(name, claimed) if claimed else None):
            self._scheduler.wake()
        if self._cache.set_node(name, bare and self._devices.with_devices(bare)):
            self._scheduler.wake()
            for uid in self._cache.recipes_on(name):
                self._queue.add(uid)

    def _reconcile_soon(self, pod: Pod) -> None:
        self._queue.add_within(pod.recipe_uid, PAUSE_PER_POD_SECONDS * self._cache.pod_count(pod.recipe_uid))

    def _read_recipe(self, body: Json) -> RecipeResource | None:
        metadata = body["metadata"]
        try:
            return RecipeResource.of(body) if self._settings.watches(metadata["namespace"]) else None
        except ValidationError:  # one recipe must not keep the operator from starting
            logger.exception("The status of %s/%s is unreadable", metadata["namespace"], metadata["name"])
            return None

    def _is_ours(self, pod: Json) -> bool:
        """Whether the pod is a run's. Anyone can copy a label, but not into another's namespace."""
        namespace, uid = pod["metadata"]["namespace"], names.recipe_uid_of(pod)
        if resource := self._cache.recipes.get(uid or ""):
            return bool(resource.owner.namespace == namespace)
        return uid is not None and self._settings.watches(namespace)


def _needs_reconcile(before: RecipeResource, after: RecipeResource) -> bool:
    """Not for progress, of which the watch often tells before the write that made it has returned."""
    is_edited = before != replace(after, version=before.version, status=before.status)
    return is_edited or before.status.differs_beyond_progress(after.status)


def _holds_device(usage: PodUsage) -> bool:
    """Kubernetes' own resources, such as memory, have no domain in their names."""
    return any("/" in name for name in usage.requests)


def _usage_of(pod: Json, *, is_of_a_run: bool = False) -> PodUsage | None:
    try:
        return PodUsage.of(pod, is_of_a_run=is_of_a_run)
    except ValueError:  # an absurd quantity; the scheduler still has the last word on that node
        return None
