"""What is taken on each node: by bound pods, and by reservations whose pods are not bound yet."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from kubetron.controller.queue.types import Reservation
from kubetron.objects.pod import PodUsage
from kubetron.placement.cluster import Amounts, Cluster, Node
from kubetron.placement.demand import HOST_RESOURCES, Demand
from kubetron.placement.slots import Slots, find_free_slots, total

type Usage = defaultdict[str, Counter[str]]

POD_SLOTS = "pods"
ALL_OF_IT = 2**100


class Capacity:
    """The used and reserved room of a cluster, kept up to date through one scheduling cycle."""

    def __init__(
        self,
        nodes: Sequence[Node],
        pod_usage: Iterable[PodUsage],
        runs: Collection[str],
        reservations: Mapping[str, Reservation] | None = None,
    ) -> None:
        """`runs` are the UIDs of the recipes that the queue looks after."""
        self.nodes = nodes
        self._bound: defaultdict[str, Usage] = defaultdict(_no_usage)
        self._lasting, self._used = _no_usage(), _no_usage()
        self._taken: dict[str, Usage] = {}
        for pod in pod_usage:
            if pod.recipe_uid and pod.recipe_uid in runs:
                self._bound[pod.recipe_uid][pod.node].update(pod.requests)
                continue
            self._used[pod.node].update(pod.requests)
            if pod.is_lasting:
                self._lasting[pod.node].update(pod.requests)
        self._now, self._emptied = Cluster(nodes, self._used), Cluster(nodes, self._lasting)
        for uid, reservation in (dict.fromkeys(self._bound) | dict(reservations or {})).items():
            self.reserve(uid, reservation)

    def reserve(self, uid: str, reservation: Reservation | None) -> None:
        """Sets or clears a run's reservation. It and its pods count once, whichever is seen first."""
        taken = _usage_of(reservation.nodes, reservation.requests) if reservation else _no_usage()
        for node, amounts in self._bound[uid].items():
            taken[node] |= amounts
        for node, amounts in self._taken.get(uid, {}).items():
            self._used[node].subtract(amounts)
        _add(self._used, taken)
        self._taken[uid], self._now = taken, Cluster(self.nodes, self._used)

    def current(self) -> Cluster:
        return self._now

    def once_runs_end(self) -> Cluster:
        """The cluster with only the pods that are not Kubetron's.

        Those may stay for ever, so no room is held for a run that they keep out.
        """
        return self._emptied

    def as_if_on(self, uid: str, nodes: Iterable[str], requests: Amounts) -> Cluster:
        """The cluster with a run's pods on those nodes and on no others."""
        now, then = self._taken.get(uid, _no_usage()), _usage_of(nodes, requests)
        empty: Counter[str] = Counter()
        changed = {
            node: self._used[node] - now.get(node, empty) + then.get(node, empty) for node in {*now, *then}
        }
        return Cluster(self.nodes, self._used | changed)


class CapacityForWaitingRuns:
    """The room that runs ahead in the queue are waiting for, which later runs may not take."""

    def __init__(self) -> None:
        self._amounts = _no_usage()
        self._pools: list[Slots] = []
        self._last: tuple[Cluster, Cluster] | None = None

    def add(self, demand: Demand, emptied: Cluster) -> None:
        """Holds only the resources that it requests, in pools large enough for it, so others still pass.

        Of CPU and memory it holds what its pods would take, and of any other resource all.
        """
        devices = dict.fromkeys(demand.requests.keys() - {POD_SLOTS, *HOST_RESOURCES}, ALL_OF_IT)
        for pool in find_free_slots(demand, emptied, [], ()).pools.values():
            if any(pool is held for held in self._pools) or total(pool) < demand.pods:
                continue
            self._pools.append(pool)  # runs that ask the same get the same survey
            self._last = None
            for node, slots in pool:
                pods = min(slots, demand.pods)
                host = {name: demand.requests.get(name, 0) * pods for name in HOST_RESOURCES}
                self._amounts[node.name] |= Counter(devices | host)

    def on_top_of(self, cluster: Cluster) -> Cluster:
        """That cluster, with the held room counted as used."""
        if not self._amounts:
            return cluster
        if self._last is None or self._last[0] is not cluster:  # else its surveys still hold
            held = {node: more + Counter(cluster.used.get(node)) for node, more in self._amounts.items()}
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
