"""Reads, and deletes, the workloads that the statuses name."""

from kubetron.controller.kube.cache import Cache
from kubetron.controller.kube.client import Api
from kubetron.objects.recipe import RecipeResource, Workload


class WorkloadClient:
    """Reads a run's workload from the cache, and from the API server whenever the cache may be behind."""

    def __init__(self, api: Api, cache: Cache) -> None:
        self._api, self._cache = api, cache
        self._written: set[str] = set()  # recipes whose workloads the cache may not yet have as they are

    def expect_change(self, recipe_uid: str) -> None:
        """Call it before the workload is made, so that no reconcile then finds none."""
        self._written.add(recipe_uid)

    def forget(self, recipe_uid: str) -> None:
        self._written.discard(recipe_uid)

    async def get(self, resource: RecipeResource) -> Workload | None:
        owner, reference = resource.owner, resource.status.workload
        if reference is None:
            return None
        store = self._cache.workloads[reference.kind]
        workload = store.get(owner.namespace, reference.name)
        # Pods have a watch of their own, which may tell of their making or their end first.
        has_news = any(not workload or pod.is_deleting for pod in self._cache.pods_of(owner.uid))
        if has_news or owner.uid in self._written or not (store.is_current and store.is_served):
            body = await self._api.get(store.kind, owner.namespace, reference.name)
            workload = Workload.of(body) if body else None
            if workload == store.get(owner.namespace, reference.name):
                self._written.discard(owner.uid)
        return workload if workload and workload.recipe_uid == owner.uid else None

    async def delete(self, resource: RecipeResource, workload: Workload) -> None:
        owner, reference = resource.owner, resource.status.workload
        assert reference is not None
        self.expect_change(owner.uid)
        kind = self._cache.workloads[reference.kind].kind
        await self._api.delete(kind, owner.namespace, reference.name, workload.uid)
