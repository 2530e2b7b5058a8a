"""A snapshot of the cluster: its nodes, and the resources in use on them, by Kubernetes' arithmetic."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from sys import intern
from typing import Any, NamedTuple, Self

from kubetron.planning.gpu_labels import kind_of
from kubetron.planning.hardware import mib_of
from kubetron.recipe.base import Json
from kubetron.recipe.pod_template import channel_claims, items_at
from kubetron.recipe.quantities import ONE, thousandths

HOST_PORT = "host port "
IMEX_CHANNEL = "IMEX channel"
ONE_A_NODE = (HOST_PORT, IMEX_CHANNEL)
"""How the names begin of the resources that no node lists, and each has one of."""
LONG_AGO = datetime.min.replace(tzinfo=UTC)

type Amounts = Mapping[str, int]
"""Every resource in thousandths."""


class Taint(NamedTuple):
    """A node's taint."""

    key: str
    value: str
    effect: str


@dataclass(frozen=True, slots=True)
class Node:
    """A node, without anything that a heartbeat changes."""

    name: str
    labels: Mapping[str, str] = field(default_factory=dict)
    taints: tuple[Taint, ...] = ()
    allocatable: Amounts = field(default_factory=dict)
    is_ready: bool = True
    is_cordoned: bool = False
    created: datetime = LONG_AGO
    gpu_kind: str = field(init=False, compare=False)
    """Equal for nodes with the same GPU, and "" where no label tells."""
    gpu_mib: int = field(init=False, compare=False)
    """0 where no label tells."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "gpu_kind", kind_of(self.labels))
        object.__setattr__(self, "gpu_mib", mib_of(self.labels))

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
            allocatable={
                intern(name): amount for name, amount in amounts_of(status.get("allocatable")).items()
            },
            is_ready=all(
                str(condition.get("status")) == "True"
                for condition in items_at(dict(status), "conditions")
                if condition.get("type") == "Ready"
            ),
            is_cordoned=bool(spec.get("unschedulable") or metadata.get("deletionTimestamp")),
            created=datetime.fromisoformat(stamp)
            if (stamp := metadata.get("creationTimestamp"))
            else LONG_AGO,
        )


@dataclass(frozen=True)
class Cluster:
    """The nodes, and the resources in use on each."""

    nodes: Sequence[Node]
    used: Mapping[str, Amounts]
    """By the name of the node. Make another Cluster when it changes, or call `changed`."""
    surveys: dict[Hashable, tuple[Any, frozenset[str]]] = field(
        default_factory=dict, init=False, compare=False, repr=False
    )
    """The answers of `slots.find_free_slots`, each with the nodes that have changed since it was given."""

    def changed(self, used: Mapping[str, Amounts], nodes: Sequence[Node] | None = None) -> "Cluster":
        """This cluster with that usage on some nodes, or other nodes. Only what differs is surveyed again."""
        is_same = nodes is None or nodes == self.nodes
        if is_same and not used:
            return self
        after, names = Cluster(self.nodes if is_same else nodes or [], {**self.used, **used}), frozenset(used)
        if is_same:
            vars(after).update(by_name=self.by_name, gpu_sizes=self.gpu_sizes)
        else:
            old, new = self.by_name, after.by_name
            names |= {name for name in old.keys() | new.keys() if old.get(name) != new.get(name)}
        for question, (answer, stale) in self.surveys.items():
            if len(stale) < len(after.nodes):
                after.surveys[question] = answer, stale | names if stale else names
        return after

    @cached_property
    def by_name(self) -> Mapping[str, Node]:
        return {node.name: node for node in self.nodes}

    @cached_property
    def gpu_sizes(self) -> list[int]:
        """The memory of the nodes' GPUs in MiB, the smallest first."""
        return sorted({node.gpu_mib for node in self.nodes} - {0})


def pod_requests(pod_spec: Json) -> Amounts:
    """What the scheduler sets aside for the pod. Raises ValueError for a malformed quantity."""
    on_host = bool(pod_spec.get("hostNetwork"))
    running: Counter[str] = Counter()
    peak: Counter[str] = Counter()
    for container in items_at(pod_spec, "initContainers"):
        if container.get("restartPolicy") == "Always":  # a sidecar stays, beside all that start after it
            running += _requests(container) + _host_ports(container, on_host)
        else:
            peak |= running + _requests(container)
    for container in items_at(pod_spec, "containers"):
        running += _requests(container) + _host_ports(container, on_host)
    own = pod_spec.get("resources") or {}
    total = Counter(amounts_of(own.get("limits")) | dict(running | peak) | amounts_of(own.get("requests")))
    total += Counter(amounts_of(pod_spec.get("overhead")) | {"pods": ONE})
    if channel_claims(pod_spec):
        total[IMEX_CHANNEL] = ONE
    return {name: ONE if name.startswith(HOST_PORT) else amount for name, amount in total.items()}


def _requests(container: Json) -> Counter[str]:
    resources = container.get("resources") or {}
    return Counter(amounts_of(resources.get("limits")) | amounts_of(resources.get("requests")))


def _host_ports(container: Json, on_host: bool) -> Counter[str]:
    return Counter(
        f"{HOST_PORT}{number}/{port.get('protocol') or 'TCP'}"
        for port in items_at(container, "ports")
        if (number := port.get("hostPort") or (on_host and port.get("containerPort")))
    )


def amounts_of(quantities: Json | None) -> dict[str, int]:
    return {name: thousandths(str(quantity)) for name, quantity in (quantities or {}).items()}
