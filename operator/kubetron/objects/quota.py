"""A ResourceQuota, and what a run counts for in one, by the arithmetic of Kubernetes' quota admission."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from kubetron.manifests import kinds
from kubetron.placement.cluster import Amounts, amounts_of
from kubetron.recipe.base import Json
from kubetron.recipe.pod_template import PREFERRED, REQUIRED, items_at, map_at
from kubetron.recipe.quantities import ONE, thousandths

COMPUTE = ("cpu", "memory")  # a quota on one of these refuses a container that does not state it
LIMITED = (*COMPUTE, "ephemeral-storage")  # of no other resource does a quota count the limits
PRIORITY_CLASS = "PriorityClass"
BY_STORAGE_CLASS = ".storageclass.storage.k8s.io/"


class Scope(NamedTuple):
    """One requirement of a quota's `scopes` or `scopeSelector`."""

    name: str
    operator: str = "Exists"
    values: tuple[str, ...] = ()


@dataclass(frozen=True)
class QuotaCharge:
    """What a run counts for, under the names that a quota's `hard` has."""

    pods: int
    each_pod: Amounts
    scopes: frozenset[str] = frozenset()
    priority_class: str | None = None
    unstated: Mapping[str, str] = field(default_factory=dict)
    """For each name that a quota makes mandatory, a container that leaves it out."""
    objects: Amounts = field(default_factory=dict)
    """Of the claim, the workload and the other objects that are still to be made."""

    @classmethod
    def of(cls, pod: Json, pods: int, limit_ranges: Sequence[Json] = ()) -> Self:
        """`pod` is a spec with its overhead and priority class, and `limit_ranges` are LimitRanges' specs."""
        containers = [_Container.of(item, limit_ranges) for item in items_at(pod, "containers")]
        inits = [_Container.of(item, limit_ranges) for item in items_at(pod, "initContainers")]
        own, overhead = map_at(pod, "resources"), amounts_of(pod.get("overhead"))
        own_requests, own_limits = amounts_of(own.get("requests")), amounts_of(own.get("limits"))
        requests = own_limits | _of_pod("requests", inits, containers) | own_requests
        limits = _of_pod("limits", inits, containers) | own_limits
        is_best_effort = not any(amounts.get(name) for amounts in (requests, limits) for name in COMPUTE)
        requests |= {name: requests.get(name, 0) + amount for name, amount in overhead.items()}
        limits = {name: amount + overhead.get(name, 0) for name, amount in limits.items()}
        scopes = {
            "BestEffort" if is_best_effort else "NotBestEffort",
            "NotTerminating" if pod.get("activeDeadlineSeconds") is None else "Terminating",
        }
        if any(term.get("namespaces") or "namespaceSelector" in term for term in _pod_affinity_terms(pod)):
            scopes.add("CrossNamespacePodAffinity")
        each_pod = _by_quota_name(requests, limits) | {"pods": ONE, "count/pods": ONE}
        unstated = {} if own_requests or own_limits else dict(_unstated([*inits, *containers]))
        return cls(pods, each_pod, frozenset(scopes), pod.get("priorityClassName") or None, unstated)

    def is_in(self, scope: Scope) -> bool:
        if scope.name != PRIORITY_CLASS:
            return scope.name in self.scopes
        if scope.operator in ("In", "NotIn"):
            return (self.priority_class in scope.values) == (scope.operator == "In")
        return (self.priority_class is not None) == (scope.operator == "Exists")


@dataclass(frozen=True)
class Quota:
    """A ResourceQuota. Its amounts are in thousandths."""

    name: str
    hard: Amounts
    used: Amounts = field(default_factory=dict)
    scopes: tuple[Scope, ...] = ()

    @classmethod
    def of(cls, body: Json) -> Self:
        spec, status = map_at(body, "spec"), map_at(body, "status")
        scopes = [Scope(name) for name in spec.get("scopes") or []] + [
            Scope(item["scopeName"], item["operator"], tuple(item.get("values") or ()))
            for item in items_at(spec, "scopeSelector", "matchExpressions")
        ]
        # Admission goes by the status, which follows the spec a moment later.
        hard = amounts_of(status.get("hard") or spec.get("hard"))
        return cls(body["metadata"]["name"], hard, amounts_of(status.get("used")), tuple(scopes))

    @property
    def subject(self) -> tuple[object, ...]:
        """What it counts, whatever the amounts."""
        return *sorted(self.hard), *self.scopes

    def covers(self, charge: QuotaCharge) -> bool:
        return all(map(charge.is_in, self.scopes))

    def cost(self, charge: QuotaCharge, pods: int) -> Counter[str]:
        """What so many of a run's pods take of this quota."""
        names = self.hard if self.covers(charge) else ()
        return +Counter({name: pods * charge.each_pod.get(name, 0) for name in names})

    def whole_cost(self, charge: QuotaCharge) -> Counter[str]:
        """What all of a run's pods take of it, with the objects that are still to be made."""
        objects = {} if self.scopes else {name: charge.objects.get(name, 0) for name in self.hard}
        return self.cost(charge, charge.pods) + Counter(objects)


def object_charge(body: Json) -> Counter[str]:
    """What an object other than a pod counts for."""
    kind = kinds.Kind.of(body)
    group = kind.api_version.rpartition("/")[0]
    charge = Counter({f"count/{kind.plural}.{group}": ONE} if group else {f"count/{kind.plural}": ONE})
    plain = {} if group else {kind.plural: ONE}
    if kind == kinds.PVC:
        plain["requests.storage"] = thousandths(body["spec"]["resources"]["requests"]["storage"])
        if storage_class := body["spec"].get("storageClassName"):
            plain |= {f"{storage_class}{BY_STORAGE_CLASS}{name}": plain[name] for name in plain}
    return charge + Counter(plain)


class _Container(NamedTuple):
    name: str
    is_sidecar: bool
    requests: dict[str, int]
    limits: dict[str, int]

    @classmethod
    def of(cls, body: Json, limit_ranges: Sequence[Json]) -> Self:
        """With the defaults that it will get: its own limits as its requests, and then a LimitRange's."""
        limits = amounts_of(map_at(body, "resources", "limits"))
        requests = limits | amounts_of(map_at(body, "resources", "requests"))
        for spec in limit_ranges:
            for item in reversed(items_at(spec, "limits")):
                if item.get("type") == "Container":
                    limits = amounts_of(item.get("default")) | limits
                    requests = amounts_of(item.get("defaultRequest")) | requests
        return cls(body.get("name", ""), body.get("restartPolicy") == "Always", requests, limits)


def _of_pod(bound: str, inits: Iterable[_Container], containers: Iterable[_Container]) -> dict[str, int]:
    """The pod's `requests` or `limits`: the most that its containers have at any one time."""
    running, peak = Counter[str](), Counter[str]()
    for container in inits:
        if container.is_sidecar:
            running += Counter(getattr(container, bound))
        else:
            peak |= running + Counter(getattr(container, bound))
    for container in containers:
        running += Counter(getattr(container, bound))
    return dict(running | peak)


def _by_quota_name(requests: Amounts, limits: Amounts) -> dict[str, int]:
    named = {f"requests.{name}": amount for name, amount in requests.items()}
    named |= {name: amount for name, amount in requests.items() if "/" not in name}
    return named | {f"limits.{name}": limits[name] for name in LIMITED if name in limits}


def _unstated(containers: Iterable[_Container]) -> Iterator[tuple[str, str]]:
    for container in containers:
        stated = _by_quota_name(container.requests, container.limits)
        for resource in COMPUTE:
            for name in (resource, f"requests.{resource}", f"limits.{resource}"):
                if name not in stated:
                    yield name, container.name


def _pod_affinity_terms(pod: Json) -> Iterator[Json]:
    for kind in ("podAffinity", "podAntiAffinity"):
        yield from items_at(pod, "affinity", kind, REQUIRED)
        yield from (map_at(item, "podAffinityTerm") for item in items_at(pod, "affinity", kind, PREFERRED))
