"""What the watches have seen. All of it can be listed again from the cluster."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from kubetron.controller.records import Pod, RecipeResource
from kubetron.report import Report


class Cache:
    """Keyed by UID, so a recipe never inherits anything from an earlier one of its name."""

    def __init__(self) -> None:
        self.recipes: dict[str, RecipeResource] = {}
        self.departed: dict[str, Report] = {}
        self._pods: defaultdict[str, dict[str, Pod]] = defaultdict(dict)
        self._touched: set[str] | None = None

    def pods_of(self, recipe_uid: str) -> tuple[Pod, ...]:
        return tuple(self._pods.get(recipe_uid, {}).values())

    def put_recipe(self, resource: RecipeResource) -> None:
        self._touch(resource.owner.uid)
        self.recipes[resource.owner.uid] = resource

    def drop_recipe(self, uid: str) -> None:
        self._touch(uid)
        self.recipes.pop(uid, None)
        self.departed.pop(uid, None)

    def put_pod(self, pod: Pod) -> None:
        self._touch(pod.uid)
        self._pods[pod.recipe_uid][pod.uid] = pod

    def drop_pod(self, pod: Pod) -> None:
        self._touch(pod.uid)
        siblings = self._pods[pod.recipe_uid]
        siblings.pop(pod.uid, None)
        if not siblings:
            del self._pods[pod.recipe_uid]
        # A suspended run's last step is told only by a pod that is gone a moment later.
        if pod.report and pod.index == 0 and pod.recipe_uid in self.recipes:
            self.departed[pod.recipe_uid] = pod.report

    @contextmanager
    def listing(self) -> Iterator[None]:
        """While the cluster is listed, notes what the watches bring, which is newer than the list."""
        self._touched = set()
        try:
            yield
        finally:
            self._touched = None

    def replace(self, recipes: Iterable[RecipeResource], pods: Iterable[Pod]) -> None:
        """Within `listing`. A watch that reconnects never says what was deleted meanwhile; this does."""
        newer = set(self._touched or ())
        listed_recipes = {resource.owner.uid: resource for resource in recipes}
        listed_pods = {pod.uid: pod for pod in pods}
        for uid in self.recipes.keys() - listed_recipes.keys() - newer:
            self.drop_recipe(uid)
        for pod in [pod for siblings in self._pods.values() for pod in siblings.values()]:
            if pod.uid not in listed_pods and pod.uid not in newer:
                self.drop_pod(pod)
        for uid in listed_recipes.keys() - newer:
            self.put_recipe(listed_recipes[uid])
        for uid in listed_pods.keys() - newer:
            self.put_pod(listed_pods[uid])

    def _touch(self, uid: str) -> None:
        if self._touched is not None:
            self._touched.add(uid)
