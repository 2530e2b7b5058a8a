"""What is taken on each node: by bound pods, and by assignments whose pods are not bound yet. Pure."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from kubetron.controller.queue.types import Reservation
from kubetron.objects.pod import PodUsage
from kubetron.placement.cluster import Amounts, Cluster, Node
from kubetron.placement.demand import Demand
from kubetron.placement.slots import Slots, survey, total

type Usage = defaultdict[str, Counter[str]]

POD_SLOTS = "pods"
ALL_OF_IT = 2**100


class Capacity:
    def __init__(
        self,
        nodes: Sequence[Node],
        tenants: Iterable[PodUsage],
        runs: Collection[str],
        assignments: Mapping[str, Reservation] | None = None,
    ) -> None:
        """`runs` are the UIDs of the recipes that the queue looks after."""
        self.nodes = nodes
        self._bound: defaultdict[str, Usage] = defaultdict(_no_usage)
        self._lasting, self._used = _no_usage(), _no_usage()
        self._taken: dict[str, Usage] = {}
        for tenant in tenants:
            if tenant.recipe_uid and tenant.recipe_uid in runs:
                self._bound[tenant.recipe_uid][tenant.node].update(tenant.requests)
                continue
            self._used[tenant.node].update(tenant.requests)
            if tenant.is_lasting:
                self._lasting[tenant.node].update(tenant.requests)
        self._now, self._emptied = Cluster(nodes, self._used), Cluster(nodes, self._lasting)
        for uid, assignment in (dict.fromkeys(self._bound) | dict(assignments or {})).items():
            self.assign(uid, assignment)

    def assign(self, uid: str, assignment: Reservation | None) -> None:
        """A pod and the promise made to it count once, whichever the watches show first."""
        taken = _usage_of(assignment.nodes, assignment.requests) if assignment else _no_usage()
        for node, amounts in self._bound[uid].items():
            taken[node] |= amounts
        for node, amounts in self._taken.get(uid, {}).items():
            self._used[node].subtract(amounts)
        _add(self._used, taken)
        self._taken[uid], self._now = taken, Cluster(self.nodes, self._used)

    def as_it_is(self) -> Cluster:
        return self._now

    def once_runs_end(self) -> Cluster:
        """Pods that are not Kubetron's may stay for ever, so nobody is held back on their account."""
        return self._emptied

    def as_if_on(self, uid: str, nodes: Iterable[str], requests: Amounts) -> Cluster:
        """With a run's pods on those nodes and on no others."""
        now, then = self._taken.get(uid, _no_usage()), _usage_of(nodes, requests)
        empty: Counter[str] = Counter()
        changed = {
            node: self._used[node] - now.get(node, empty) + then.get(node, empty) for node in {*now, *then}
        }
        return Cluster(self.nodes, self._used | changed)


class HeldBack:
    """The room that runs ahead in the queue are waiting for."""

    def __init__(self) -> None:
        self._amounts: defaultdict[str, dict[str, int]] = defaultdict(dict)
        self._pools: list[Slots] = []
        self._last: tuple[Cluster, Cluster] | None = None

    def add(self, demand: Demand, emptied: Cluster) -> None:
        """Only what it requests, in the pools that are large enough for it, so that other runs still pass."""
        wanted = dict.fromkeys(demand.requests.keys() - {POD_SLOTS}, ALL_OF_IT)
        for pool in survey(demand, emptied, [], ()).pools.values():
            if any(pool is held for held in self._pools) or total(pool) < demand.pods:
                continue
            self._pools.append(pool)  # runs that ask the same get the same survey
            self._last = None
            for node, _ in pool:
                self._amounts[node.name] |= wanted

    def on_top_of(self, cluster: Cluster) -> Cluster:
        if not self._amounts:
            return cluster
        if self._last is None or self._last[0] is not cluster:  # else its surveys still hold
            held = {node: {**cluster.used.get(node, {}), **more} for node, more in self._amounts.items()}
            self._last = cluster, Cluster(cluster.nodes, {**cluster.used, **held})
        return self._last[1]


def _no_usage() -> Usage:
    return defaultdict(Counter)


def _usage_of(nodes: Iterable[str], requests: Amounts) -> Usage:
    usage = _no_usage()
    for node in nodes:
        usage[node].update(requests)
    return usage


def _add(usage: Usage, more: Usage) -> None:
    for node, amounts in more.items():
        usage[node].update(amounts)
