"""Devices that a DRA driver offers, as the extended resources that their DeviceClass names.

A pod requests `nvidia.com/gpu` as ever, and the scheduler makes a ResourceClaim for it. Such a node lists no
GPU as allocatable, so its ResourceSlices are counted in their place.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from sys import intern
from typing import NamedTuple, Self

from kubetron.placement.cluster import Amounts, Node
from kubetron.planning.gpu_labels import SLICE_PRODUCT
from kubetron.recipe.base import Json
from kubetron.recipe.pod_template import items_at, map_at
from kubetron.recipe.quantities import ONE

NVIDIA = "gpu.nvidia.com"
EXTENDED_CLAIM = "resource.kubernetes.io/extended-resource-claim"
DRIVER = "driver"
# One comparison of a selector, such as device.attributes['gpu.nvidia.com'].type == 'gpu'.
COMPARISON = re.compile(
    r"""device\.(?:driver|attributes\["(?P<domain>[^"]+)"\](?:\.(?P<name>\w+)|\["(?P<quoted>\w+)"\]))"""
    r"""\s*(?P<operator>[=!]=)\s*(?P<value>"[^"\\]*"|0|-?[1-9]\d*|true|false)"""
)

type Attributes = Mapping[str, object]
"""A device's attributes by their qualified names, and its driver."""


class DeviceId(NamedTuple):
    """What an allocation calls a device."""

    driver: str
    pool: str
    name: str


@dataclass(frozen=True)
class DeviceClass:
    """A class that stands for an extended resource."""

    resource: str
    created: str
    comparisons: tuple[tuple[str, bool, object], ...]
    """Each is an attribute, whether it must equal the value or differ from it, and the value."""

    @classmethod
    def of(cls, body: Json) -> Self | None:
        """None if it names no resource, or has a selector that is more than comparisons joined by `&&`."""
        expressions = (selector["cel"]["expression"] for selector in items_at(body, "spec", "selectors"))
        parts = (part for text in expressions for part in text.replace("'", '"').split("&&"))
        found = [COMPARISON.fullmatch(part.strip(" \t\n()")) for part in parts]
        resource = map_at(body, "spec").get("extendedResourceName")
        if not resource or not all(found):
            return None
        comparisons = tuple(
            (
                f"{each['domain']}/{each['name'] or each['quoted']}" if each["domain"] else DRIVER,
                each["operator"] == "==",
                json.loads(each["value"], strict=False),
            )
            for each in filter(None, found)
        )
        return cls(resource, body["metadata"].get("creationTimestamp", ""), comparisons)

    def selects(self, device: Attributes) -> bool:
        return all(
            name in device and (device[name] == value) == is_equal
            for name, is_equal, value in self.comparisons
        )


@dataclass(frozen=True)
class ResourceSlice:
    """The usable devices of one slice of a node's pool."""

    node: str
    pool: tuple[str, str]
    """Its driver and its name."""
    generation: int
    devices: Mapping[str, Attributes]

    @classmethod
    def of(cls, body: Json) -> Self | None:
        """None if its devices are not of one node."""
        spec = body["spec"]
        if not spec.get("nodeName"):
            return None
        devices = {
            intern(device["name"]): _attributes(spec["driver"], device)
            for device in items_at(spec, "devices")
            if not any(taint["effect"] in ("NoSchedule", "NoExecute") for taint in items_at(device, "taints"))
        }
        pool = spec["driver"], spec["pool"]["name"]
        return cls(spec["nodeName"], pool, spec["pool"].get("generation", 0), devices)


class DeviceIndex:
    """A cluster's DeviceClasses, ResourceSlices and ResourceClaims.

    Each `set_` method takes None for an object that has gone, and returns the nodes that may have changed.
    """

    def __init__(self) -> None:
        self._classes: dict[str, DeviceClass] = {}
        self._slices: defaultdict[str, dict[str, ResourceSlice]] = defaultdict(dict)  # by node, then name
        self._node_of_slice: dict[str, str] = {}
        self._node_of_pool: dict[tuple[str, str], str] = {}
        self._claims: dict[str, list[DeviceId]] = {}
        self._claimed: Counter[DeviceId] = Counter()

    def set_class(self, name: str, body: Json | None) -> set[str]:
        before = self._classes.pop(name, None)
        if after := DeviceClass.of(body) if body else None:
            self._classes[name] = after
        return set() if before == after else set(self._slices)

    def set_slice(self, name: str, body: Json | None) -> set[str]:
        nodes = set()
        if node := self._node_of_slice.pop(name, None):
            self._node_of_pool.pop(self._slices[node].pop(name).pool, None)
            nodes.add(node)
        if found := ResourceSlice.of(body) if body else None:
            self._slices[found.node][name], self._node_of_slice[name] = found, found.node
            nodes.add(found.node)
        for node in nodes:
            self._node_of_pool |= {each.pool: node for each in self._slices[node].values()}
            if not self._slices[node]:
                del self._slices[node]
        return nodes

    def set_claim(self, key: str, body: Json | None) -> set[str]:
        before, after = self._claims.pop(key, []), list(_allocated(body)) if body else []
        if after:
            self._claims[key] = after
        self._claimed.update(after)
        for device in before:
            self._claimed[device] -= 1
            if not self._claimed[device]:
                del self._claimed[device]
        return {node for device in {*before} ^ {*after} if (node := self._node_of_pool.get(device[:2]))}

    def with_devices(self, node: Node) -> Node:
        """The node with its devices as allocatable, and with the name that NVIDIA's driver gives its GPUs."""
        if node.name not in self._slices:
            return node
        counts = Counter(resource for resource, _ in self._offered(node))
        products = (
            str(product).replace(" ", "-")
            for _, device in self._devices(node.name)
            if device.get(f"{NVIDIA}/type") == "gpu" and (product := device.get(f"{NVIDIA}/productName"))
        )
        named = {SLICE_PRODUCT: first} if (first := next(products, None)) else {}
        allocatable = {**node.allocatable, **{resource: count * ONE for resource, count in counts.items()}}
        return replace(node, labels={**node.labels, **named}, allocatable=allocatable)

    def claimed_on(self, node: Node) -> Amounts:
        """What pods have taken there by claims of their own, and so without requesting it."""
        counts = Counter(resource for resource, device in self._offered(node) if device in self._claimed)
        return {resource: count * ONE for resource, count in counts.items()}

    def _offered(self, node: Node) -> Iterator[tuple[str, DeviceId]]:
        """As in the scheduler, a device plugin comes before any class, and then the newest class."""
        oldest_first = sorted(self._classes.values(), key=lambda each: each.created)
        for resource, device_class in {each.resource: each for each in oldest_first}.items():
            if not node.allocatable.get(resource):
                devices = self._devices(node.name)
                yield from ((resource, device) for device, facts in devices if device_class.selects(facts))

    def _devices(self, node: str) -> Iterator[tuple[DeviceId, Attributes]]:
        """A pool's slices of an older generation are on their way out."""
        slices = sorted(self._slices.get(node, {}).values(), key=lambda each: each.generation)
        newest = {each.pool: each.generation for each in slices}
        for each in slices:
            if each.generation == newest[each.pool]:
                yield from ((DeviceId(*each.pool, name), facts) for name, facts in each.devices.items())


def _attributes(driver: str, device: Json) -> Attributes:
    # Each value is an object with one field, which is named for its type.
    return {DRIVER: intern(driver)} | {
        intern(name if "/" in name else f"{driver}/{name}"): intern(value)
        if isinstance(value, str)
        else value
        for name, typed in map_at(device, "attributes").items()
        for value in typed.values()
    }


def _allocated(claim: Json) -> Iterator[DeviceId]:
    """The devices that it takes, unless it stands for a pod's request, which is counted anyway."""
    if EXTENDED_CLAIM not in map_at(claim, "metadata", "annotations"):
        for result in items_at(claim, "status", "allocation", "devices", "results"):
            if not result.get("adminAccess"):
                yield DeviceId(result["driver"], result["pool"], result["device"])
