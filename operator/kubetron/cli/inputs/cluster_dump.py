"""Reads the output of `kubectl get nodes,pods -A -o json`."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from kubetron.cli.inputs.files import read_bytes, source_name
from kubetron.cli.options import UsageError
from kubetron.manifests.names import RECIPE_ANNOTATION
from kubetron.objects.pod import PodUsage
from kubetron.placement.cluster import Cluster, Node
from kubetron.placement.devices import DeviceIndex
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Owner
from kubetron.recipe.quantities import ONE
from kubetron.recipe.schema.spec import PROFILE_KIND

FIX = "make it with: kubectl get nodes,pods,trainingprofiles -A -o json"
KIND = r"[A-Z][A-Za-z0-9]*"
USUAL_PODS = 110 * ONE


@dataclass(frozen=True)
class _DumpedPod:
    usage: PodUsage
    recipe: tuple[str, str | None]
    """Its namespace, and the name of its recipe if it is a trainer."""


@dataclass(frozen=True)
class ClusterDump:
    """A cluster's nodes, pods, devices and profiles, as kubectl printed them."""

    nodes: dict[str, Node] = field(default_factory=dict)
    pods: list[_DumpedPod] = field(default_factory=list)
    profiles: dict[str, Json] = field(default_factory=dict)
    devices: DeviceIndex = field(default_factory=DeviceIndex)

    @property
    def node_labels(self) -> list[Mapping[str, str]]:
        return [node.labels for node in self.nodes.values()]

    def cluster_for(self, owner: Owner) -> Cluster:
        """The cluster without that recipe's pods, so that a running one does not stand in its own way."""
        used: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for pod in self.pods:
            if pod.recipe != (owner.namespace, owner.name):
                used[pod.usage.node].update(pod.usage.requests)
        return Cluster(list(self.nodes.values()), dict(used))


def read_dump(path: str) -> ClusterDump:
    source, dump = source_name(path), ClusterDump()
    try:
        document = json.loads(read_bytes(path, FIX))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{source}: it is not JSON ({error}); {FIX}") from None
    items = document.get("items", [document]) if isinstance(document, dict) else None
    if not isinstance(items, list):
        raise UsageError(f"{source}: it is not a list of Kubernetes objects; {FIX}")
    listed = str(document.get("kind", "")).removesuffix("List")  # the items of a NodeList name no kind
    for index, item in enumerate(items):
        try:
            _add(dump, item.get("kind") or listed, item)
        except KeyError as error:
            raise UsageError(f"{source}: {_name(index, item)} has no {error.args[0]}; {FIX}") from None
        except ValueError as error:
            raise UsageError(f"{source}: {_name(index, item)}: {error}; {FIX}") from None
        except (AttributeError, TypeError):
            raise UsageError(f"{source}: {_name(index, item)} has a field of the wrong type; {FIX}") from None
    if not dump.nodes:
        raise UsageError(f"{source}: there is no Node in it; {FIX}")
    for node in list(dump.nodes.values()):
        dump.nodes[node.name] = dump.devices.with_devices(node)
        if claimed := dump.devices.claimed_on(node):
            dump.pods.append(_DumpedPod(PodUsage(node.name, claimed), ("", None)))
    return dump


def _add(dump: ClusterDump, kind: str, item: Json) -> None:
    if kind == "Node":
        node = Node.of(item)
        if not isinstance(node.name, str) or node.name in dump.nodes:
            raise ValueError("its name is not text, or is another node's too")
        # A sketch of a cluster that is yet to be bought need not say how many pods a node takes.
        dump.nodes[node.name] = replace(node, allocatable={"pods": USUAL_PODS, **node.allocatable})
    elif kind == "Pod":
        if usage := PodUsage.of(item):
            metadata = item.get("metadata") or {}
            annotations = metadata.get("annotations") or {}
            recipe = metadata.get("namespace") or "default", annotations.get(RECIPE_ANNOTATION)
            dump.pods.append(_DumpedPod(usage, recipe))
    elif kind == PROFILE_KIND:
        dump.profiles[item["metadata"]["name"]] = dict(item.get("spec") or {})
    elif kind == "DeviceClass":
        dump.devices.set_class(item["metadata"]["name"], item)
    elif kind == "ResourceSlice":
        dump.devices.set_slice(item["metadata"]["name"], item)
    elif kind == "ResourceClaim":
        dump.devices.set_claim(f"{item['metadata'].get('namespace')}/{item['metadata']['name']}", item)
    elif not re.fullmatch(KIND, kind) or kind.capitalize() in ("Node", "Pod"):
        raise ValueError(f"{kind!r} is not a kind")  # to pass it over would lose a node, or free a busy one


def _name(index: int, item: Any) -> str:
    metadata = item.get("metadata") if isinstance(item, dict) else None
    return f"item {index}" + (
        f" ({metadata['name']})" if isinstance(metadata, dict) and "name" in metadata else ""
    )
