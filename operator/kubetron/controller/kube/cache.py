"""The informers' store. All of it can be listed again from the cluster."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

from kubetron.controller.kube.chains import ChainIndex
from kubetron.controller.kube.folders import FolderIndex
from kubetron.manifests import kinds
from kubetron.manifests.backends.registry import BACKENDS_BY_KIND
from kubetron.objects.pod import Pod, PodUsage, StagePod
from kubetron.objects.provisioning import ProvisioningRequest
from kubetron.objects.quota import Quota
from kubetron.objects.recipe import RecipeResource, Workload
from kubetron.placement.cluster import Node
from kubetron.planning.hardware import NodeCensus
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Owner
from kubetron.report import Report


class Store[T]:
    """The objects of one kind, each as `read` gives it. A cluster-scoped one has the namespace "".

    To watch a further kind, give `Cache` a Store, pass it to `Informers._watch`, and let the chart's role
    list and watch the kind.
    """

    def __init__(self, kind: kinds.Kind, read: Callable[[Json], T], *, is_optional: bool = False) -> None:
        """The operator waits for a kind that it cannot watch, unless the kind `is_optional`."""
        self.kind, self.read, self.is_optional = kind, read, is_optional
        self.is_served = False
        """Whether the cluster had the kind when it was last listed. One that is installed later is found."""
        self.is_current = False
        """Whether its watches work. Only readers of an optional kind need ask."""
        self._objects: dict[str, dict[str, T]] = {}

    def __iter__(self) -> Iterator[T]:
        return (item for objects in self._objects.values() for item in objects.values())

    def get(self, namespace: str, name: str) -> T | None:
        return self._objects.get(namespace, {}).get(name)

    def by_name(self, namespace: str = "") -> Mapping[str, T]:
        return self._objects.get(namespace, {})

    def in_namespace(self, namespace: str) -> list[T]:
        return list(self._objects.get(namespace, {}).values())

    def set(self, namespace: str, name: str, item: T | None) -> bool:
        """Stores or removes an object. Returns whether that is a change."""
        has_changed = _set(self._objects.setdefault(namespace, {}), name, item)
        if not self._objects[namespace]:
            del self._objects[namespace]
        return has_changed


class Cache:
    """The recipes, pods and nodes that the watches have seen.

    Recipes and pods are keyed by UID, so a recipe never inherits anything from an earlier one of its name.
    """

    def __init__(self) -> None:
        self.recipes: dict[str, RecipeResource] = {}
        self.folders, self.chains = FolderIndex(), ChainIndex()
        self.deleted_pod_reports: dict[str, Report] = {}
        self.pod_usage: dict[str, PodUsage] = {}
        self.nodes: dict[str, Node] = {}
        self._pods: defaultdict[str, dict[str, Pod]] = defaultdict(dict)
        self._recipe_of_pod: dict[str, str] = {}
        self._pods_on: defaultdict[str, dict[str, str]] = defaultdict(dict)  # pod's UID to recipe's
        self.profiles = Store(kinds.PROFILE, _spec_of)
        self.quotas = Store(kinds.RESOURCE_QUOTA, Quota.of, is_optional=True)
        self.limit_ranges = Store(kinds.LIMIT_RANGE, _spec_of, is_optional=True)
        self.workloads = {
            name: Store(backend.kind, Workload.of, is_optional=True)
            for name, backend in BACKENDS_BY_KIND.items()
        }
        """The runs' own, by the name of the kind."""
        self.stage_pods = Store(kinds.POD, StagePod.of)
        self._stage_objects: defaultdict[str, set[tuple[kinds.Kind, str]]] = defaultdict(set)
        """The kind and name of each Job and pod of a recipe's stages, by the recipe's UID."""
        self._node_labels: NodeCensus | None = None
        self.provisioning_requests = Store(
            kinds.PROVISIONING_REQUEST, ProvisioningRequest.of, is_optional=True
        )
        self.current = asyncio.Event()
        """Cleared while a watch is known to be behind. Nothing is decided or written meanwhile."""
        self.current.set()

    @property
    def are_most_nodes_unready(self) -> bool:
        return sum(not node.is_ready for node in self.nodes.values()) > max(1, len(self.nodes) / 2)

    @property
    def node_labels(self) -> NodeCensus:
        if self._node_labels is None:
            self._node_labels = NodeCensus(node.labels for node in self.nodes.values())
        return self._node_labels

    def owner_of(self, recipe_uid: str) -> Owner | None:
        resource = self.recipes.get(recipe_uid)
        return resource.owner if resource else None

    def request_of(self, owner: Owner) -> ProvisioningRequest | None:
        """The recipe's latest ProvisioningRequest."""
        requests = self.provisioning_requests.in_namespace(owner.namespace)
        own = (request for request in requests if request.recipe_uid == owner.uid)
        return max(own, key=lambda request: request.created, default=None)

    def pods_of(self, recipe_uid: str) -> tuple[Pod, ...]:
        return tuple(self._pods.get(recipe_uid, {}).values())

    def stage_pods_of(self, owner: Owner) -> list[StagePod]:
        found = self._of_stages(self.stage_pods, owner).values()
        return [pod for pod in found if pod.recipe_uid == owner.uid]

    def stage_jobs_of(self, owner: Owner) -> dict[str, Workload]:
        """By their names."""
        found = self._of_stages(self.workloads[kinds.JOB.name], owner).items()
        return {name: job for name, job in found if job.stage and job.recipe_uid == owner.uid}

    def _of_stages[T](self, store: Store[T], owner: Owner) -> dict[str, T]:
        known = store.by_name(owner.namespace)
        indexed = self._stage_objects.get(owner.uid, ())
        return {name: known[name] for kind, name in indexed if kind == store.kind and name in known}

    def index_stage_object(self, kind: kinds.Kind, name: str, before: str | None, after: str | None) -> None:
        """Moves an object from the recipe with one UID to that with the other."""
        if before:
            self._stage_objects[before].discard((kind, name))
            if not self._stage_objects[before]:
                del self._stage_objects[before]
        if after:
            self._stage_objects[after].add((kind, name))

    def pod(self, uid: str) -> Pod | None:
        return self._pods[self._recipe_of_pod[uid]][uid] if uid in self._recipe_of_pod else None

    def pod_count(self, recipe_uid: str) -> int:
        return len(self._pods.get(recipe_uid, ()))

    def recipes_on(self, node: str) -> set[str]:
        return set(self._pods_on.get(node, {}).values())

    def put_recipe(self, resource: RecipeResource) -> None:
        self.chains.replace(self.recipes.get(resource.owner.uid), resource)
        self.recipes[resource.owner.uid] = resource
        self.folders.put(resource)

    def put_profile(self, name: str, spec: Json) -> None:
        self.folders.set_profile(name, spec)
        for resource in self.recipes.values():
            if resource.profile == name and resource.status.folder is None:
                self.folders.put(resource)

    def drop_recipe(self, uid: str) -> None:
        self.chains.replace(self.recipes.pop(uid, None), None)
        self.folders.drop(uid)
        self.deleted_pod_reports.pop(uid, None)

    def put_pod(self, pod: Pod) -> None:
        self._pods[pod.recipe_uid][pod.uid] = pod
        self._recipe_of_pod[pod.uid] = pod.recipe_uid
        if pod.node:
            self._pods_on[pod.node][pod.uid] = pod.recipe_uid

    def update_pod(self, before: Pod, after: Pod) -> None:
        """Stores the answer to a write, unless the watch has been quicker."""
        if self._pods.get(before.recipe_uid, {}).get(before.uid) is before:
            self.put_pod(after)

    def drop_pod(self, pod: Pod) -> None:
        siblings = self._pods[pod.recipe_uid]
        siblings.pop(pod.uid, None)
        self._recipe_of_pod.pop(pod.uid, None)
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
        return _set(self.pod_usage, pod_uid, usage)

    def set_node(self, name: str, node: Node | None) -> bool:
        """Returns whether that is a change."""
        before = self.nodes.get(name)
        if (before and before.labels) != (node and node.labels):
            self._node_labels = None
        return _set(self.nodes, name, node)


def _set[T](records: dict[str, T], key: str, record: T | None) -> bool:
    before = records.pop(key, None)
    if record is not None:
        records[key] = record
    return before != record


def _spec_of(body: Json) -> Json:
    return body.get("spec") or {}
