"""The informers' store. All of it can be listed again from the cluster."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from kubetron.controller.kube.folders import FolderIndex
from kubetron.objects.pod import Pod, PodUsage
from kubetron.objects.recipe import RecipeResource
from kubetron.placement.cluster import Node
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Owner
from kubetron.report import Report


@dataclass
class Listing:
    """The result of one relist. Nodes are keyed by name, the rest by UID."""

    recipes: dict[str, RecipeResource] = field(default_factory=dict)
    pods: dict[str, Pod] = field(default_factory=dict)
    pod_usage: dict[str, PodUsage] = field(default_factory=dict)
    nodes: dict[str, Node] = field(default_factory=dict)


class Cache:
    """The recipes, pods and nodes that the watches have seen.

    Recipes and pods are keyed by UID, so a recipe never inherits anything from an earlier one of its name.
    """

    def __init__(self) -> None:
        self.recipes: dict[str, RecipeResource] = {}
        self.folders = FolderIndex()
        self.deleted_pod_reports: dict[str, Report] = {}
        self.pod_usage: dict[str, PodUsage] = {}
        self.nodes: dict[str, Node] = {}
        self._pods: defaultdict[str, dict[str, Pod]] = defaultdict(dict)
        self._pods_on: defaultdict[str, dict[str, str]] = defaultdict(dict)  # pod's UID to recipe's
        self._touched: set[str] | None = None

    @property
    def are_most_nodes_unready(self) -> bool:
        return sum(not node.is_ready for node in self.nodes.values()) > max(1, len(self.nodes) / 2)

    def owner_of(self, recipe_uid: str) -> Owner | None:
        resource = self.recipes.get(recipe_uid)
        return resource.owner if resource else None

    def pods_of(self, recipe_uid: str) -> tuple[Pod, ...]:
        return tuple(self._pods.get(recipe_uid, {}).values())

    def pod_count(self, recipe_uid: str) -> int:
        return len(self._pods.get(recipe_uid, ()))

    def recipes_on(self, node: str) -> set[str]:
        return set(self._pods_on.get(node, {}).values())

    def put_recipe(self, resource: RecipeResource) -> None:
        self._touch(resource.owner.uid)
        self.recipes[resource.owner.uid] = resource
        self.folders.put(resource)

    def put_profile(self, name: str, spec: Json) -> None:
        self.folders.set_profile(name, spec)
        for resource in self.recipes.values():
            if resource.profile == name and resource.status.folder is None:
                self.folders.put(resource)

    def drop_recipe(self, uid: str) -> None:
        self._touch(uid)
        self.recipes.pop(uid, None)
        self.folders.drop(uid)
        self.deleted_pod_reports.pop(uid, None)

    def put_pod(self, pod: Pod) -> None:
        self._touch(pod.uid)
        self._pods[pod.recipe_uid][pod.uid] = pod
        if pod.node:
            self._pods_on[pod.node][pod.uid] = pod.recipe_uid

    def update_pod(self, before: Pod, after: Pod) -> None:
        """Stores the answer to a write, unless the watch has been quicker."""
        if self._pods.get(before.recipe_uid, {}).get(before.uid) is before:
            self.put_pod(after)

    def drop_pod(self, pod: Pod) -> None:
        self._touch(pod.uid)
        siblings = self._pods[pod.recipe_uid]
        siblings.pop(pod.uid, None)
        if not siblings:
            del self._pods[pod.recipe_uid]
        if pod.node:
            self._pods_on[pod.node].pop(pod.uid, None)
            if not self._pods_on[pod.node]:
                del self._pods_on[pod.node]
        # A suspended run's last step is told only by a pod that is gone a moment later.
        if pod.report and pod.index == 0 and pod.recipe_uid in self.recipes:
            self.deleted_pod_reports[pod.recipe_uid] = pod.report

    def set_pod_usage(self, pod_uid: str, usage: PodUsage | None) -> bool:
        """Returns whether that is a change."""
        return self._set(self.pod_usage, pod_uid, usage)

    def set_node(self, name: str, node: Node | None) -> bool:
        """Returns whether that is a change."""
        return self._set(self.nodes, name, node)

    @contextmanager
    def listing(self) -> Iterator[Listing]:
        """Yields a Listing to fill, and then replaces the cache's contents with it.

        A watch that reconnects never says what was deleted meanwhile. What the watches bring while the
        lists are read is newer than the lists, and stands.
        """
        listed, self._touched = Listing(), set()
        try:
            yield listed
            newer = set(self._touched)
        finally:
            self._touched = None
        pods = {uid: pod for siblings in self._pods.values() for uid, pod in siblings.items()}
        _adopt(self.recipes, listed.recipes, newer, self.put_recipe, self.drop_recipe)
        _adopt(pods, listed.pods, newer, self.put_pod, lambda uid: self.drop_pod(pods[uid]))
        self.pod_usage = _merged(self.pod_usage, listed.pod_usage, newer)
        self.nodes = _merged(self.nodes, listed.nodes, newer)

    def _set[T](self, records: dict[str, T], key: str, record: T | None) -> bool:
        self._touch(key)
        before = records.pop(key, None)
        if record is not None:
            records[key] = record
        return before != record

    def _touch(self, key: str) -> None:
        if self._touched is not None:
            self._touched.add(key)


def _adopt[T](
    known: Iterable[str],
    listed: Mapping[str, T],
    newer: set[str],
    put: Callable[[T], None],
    drop: Callable[[str], None],
) -> None:
    for key in set(known) - listed.keys() - newer:
        drop(key)
    for key in listed.keys() - newer:
        put(listed[key])


def _merged[T](known: Mapping[str, T], listed: Mapping[str, T], newer: set[str]) -> dict[str, T]:
    kept = {key: known[key] for key in newer if key in known}
    return {key: record for key, record in listed.items() if key not in newer} | kept
