"""A snapshot of the cluster: its nodes, and what is in use on them."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from sys import intern
from typing import Any, NamedTuple, Self

from kubetron.placement.resources import Amounts, amounts, pod_requests
from kubetron.planning.hardware import MEMORY_LABEL
from kubetron.recipe.base import Json
from kubetron.recipe.pod_template import items_at

__all__ = ["Amounts", "Cluster", "Node", "Taint", "pod_requests"]


class Taint(NamedTuple):
    key: str
    value: str
    effect: str


@dataclass(frozen=True, slots=True)
class Node:
    """Holds nothing that a heartbeat changes."""

    name: str
    labels: Mapping[str, str] = field(default_factory=dict)
    taints: tuple[Taint, ...] = ()
    allocatable: Amounts = field(default_factory=dict)
    is_ready: bool = True
    is_cordoned: bool = False

    @classmethod
    def of(cls, body: Json) -> Self:
        metadata, spec, status = body["metadata"], body.get("spec") or {}, body.get("status") or {}
        labels = metadata.get("labels") or {}
        return cls(
            name=metadata["name"],
            # Thousands of nodes repeat the same few strings.
            labels={intern(key): intern(str(value)) for key, value in labels.items()},
            taints=tuple(
                Taint(taint["key"], taint.get("value") or "", taint["effect"])
                for taint in spec.get("taints") or []
            ),
            allocatable={intern(name): amount for name, amount in amounts(status.get("allocatable")).items()},
            is_ready=all(
                str(condition.get("status")) == "True"
                for condition in items_at(dict(status), "conditions")
                if condition.get("type") == "Ready"
            ),
            is_cordoned=bool(spec.get("unschedulable") or metadata.get("deletionTimestamp")),
        )


@dataclass(frozen=True)
class Cluster:
    nodes: Sequence[Node]
    used: Mapping[str, Amounts]
    """By the name of the node. Make another Cluster when it changes."""
    surveys: dict[Hashable, Any] = field(default_factory=dict, init=False, compare=False, repr=False)
    """Kept by `room.survey`, since most runs in a long queue ask the same of each node."""

    @cached_property
    def gpu_sizes(self) -> list[str]:
        """The values of the nodes' memory label, the smallest first."""
        sizes = {node.labels.get(MEMORY_LABEL, "") for node in self.nodes}
        return sorted(filter(str.isdecimal, sizes), key=int)
