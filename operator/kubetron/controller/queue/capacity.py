"""What is taken on each node: by bound pods, and by reservations whose pods are not bound yet."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain, compress, count
from operator import is_not

from kubetron.controller.queue.types import Reservation
from kubetron.objects.pod import PodUsage
from kubetron.placement.cluster import Amounts, Cluster, Node

RECENT_CLUSTERS = 8  # the answers of `without` that are kept

type Usage = dict[str, Amounts]
"""By the name of the node. An `Amounts` is replaced and never changed, so clusters can share them."""


class Capacity:
    """The used and reserved room of a cluster. It lasts from cycle to cycle, and counts only what changes."""

    def __init__(self, nodes: Sequence[Node] = (), pod_usage: Sequence[PodUsage] = ()) -> None:
        self.taken: dict[str, Usage] = {}
        """By the recipe's UID. A run's reservation and its pods count once, whichever is seen first."""
        self._pods: Sequence[PodUsage] = ()
        self._reservations: dict[str, Reservation] = {}
        self._bound: defaultdict[str, Usage] = defaultdict(dict)
        self._now, self._emptied = Cluster(nodes, {}), Cluster(nodes, {})
        self._without: dict[frozenset[str], Cluster] = {}
        self.update(nodes, pod_usage, {})

    def update(
        self, nodes: Sequence[Node], pod_usage: Sequence[PodUsage], reservations: Mapping[str, Reservation]
    ) -> None:
        """Catches up with a new snapshot."""
        used: Usage = {}
        lasting: Usage = {}
        runs = {*reservations, *self._reservations}
        changed = {uid for uid in runs if reservations.get(uid) != self._reservations.get(uid)}
        for pod, times in _difference(self._pods, pod_usage):
            if pod.recipe_uid:
                _add(self._bound[pod.recipe_uid], {}, {pod.node: pod.requests}, times)
                changed.add(pod.recipe_uid)
                continue
            _add(used, self._now.used, {pod.node: pod.requests}, times)
            if pod.is_lasting:
                _add(lasting, self._emptied.used, {pod.node: pod.requests}, times)
        self._pods, self._reservations = pod_usage, dict(reservations)
        for uid in changed:
            self._recount(uid, used)
        self._emptied = self._emptied.changed(lasting, nodes)
        self._change(used, nodes)

    def forget_surveys(self, beyond: int) -> None:
        """Drops them if there are more than that, since most are then of runs that have gone."""
        for cluster in (self._now, self._emptied):
            if len(cluster.surveys) > beyond:
                cluster.surveys.clear()

    def reserve(self, uid: str, reservation: Reservation | None) -> None:
        """Sets or clears a run's reservation."""
        self._reservations.pop(uid, None)
        if reservation:
            self._reservations[uid] = reservation
        used: Usage = {}
        self._recount(uid, used)
        self._change(used)

    def has_pods(self, uid: str) -> bool:
        """Whether any pod of the run takes room."""
        return uid in self._bound

    def current(self) -> Cluster:
        return self._now

    def once_runs_end(self) -> Cluster:
        """The cluster with only the pods that are not Kubetron's.

        Those may stay for ever, so no room is held for a run that they keep out.
        """
        return self._emptied

    def without(self, uids: Collection[str]) -> Cluster:
        """The cluster once those runs have gone."""
        key = frozenset(self.taken.keys() & uids)
        cluster = self._without.pop(key, None)
        if cluster is None:
            used: Usage = {}
            for uid in key:
                _add(used, self._now.used, self.taken[uid], -1)
            cluster = self._now.changed(used)
        self._without = dict([*self._without.items(), (key, cluster)][-RECENT_CLUSTERS:])
        return cluster

    def as_if_on(
        self, uid: str, nodes: Iterable[str], requests: Amounts, gone: Collection[str] = ()
    ) -> Cluster:
        """The cluster with a run's pods on those nodes and on no others, and without the `gone` runs."""
        cluster = self.without({uid, *gone})
        used: Usage = {}
        _add(used, cluster.used, _usage_of(nodes, requests))
        return cluster.changed(used)

    def _recount(self, uid: str, used: Usage) -> None:
        """Brings `taken` up to date for one run, and puts the new usage of its nodes in `used`."""
        reservation, before = self._reservations.get(uid), self.taken.pop(uid, {})
        taken = _usage_of(reservation.nodes, reservation.requests) if reservation else {}
        if bound := {node: amounts for node, amounts in self._bound.pop(uid, {}).items() if amounts}:
            self._bound[uid] = bound
        for node, amounts in bound.items():
            if taken.setdefault(node, amounts) != amounts:
                taken[node] = Counter(taken[node]) | Counter(amounts)
        if taken:
            self.taken[uid] = taken
        if taken != before:
            _add(used, self._now.used, before, -1)
            _add(used, self._now.used, taken)

    def _change(self, used: Usage, nodes: Sequence[Node] | None = None) -> None:
        before, self._now = self._now, self._now.changed(used, nodes)
        if self._now is not before:
            self._without = {}


def _difference(before: Sequence[PodUsage], after: Sequence[PodUsage]) -> list[tuple[PodUsage, int]]:
    """The pods that have come or gone, with how many of each. It goes by identity, which is far quicker."""
    for _ in ("start", "end"):  # most of a long list is as it was
        same = next(compress(count(), map(is_not, before, after)), min(len(before), len(after)))
        before, after = before[same:][::-1], after[same:][::-1]
    old, new = Counter(map(id, before)), Counter(map(id, after))
    changed = {key for key, _ in old.items() ^ new.items()}
    pods = {id(pod): pod for pod in chain(before, after) if id(pod) in changed}
    return [(pod, new[key] - old[key]) for key, pod in pods.items()]


def _usage_of(nodes: Iterable[str], requests: Amounts) -> Usage:
    return {
        node: requests if pods == 1 else {name: amount * pods for name, amount in requests.items()}
        for node, pods in Counter(nodes).items()
    }


def _add(usage: Usage, base: Mapping[str, Amounts], more: Usage, times: int = 1) -> None:
    """Adds to `usage`, in which a node that is missing stands for its amounts in `base`."""
    for node, amounts in more.items():
        sums = usage[node] = dict(usage[node] if node in usage else base.get(node, {}))
        for name, amount in amounts.items():
            if total := sums.pop(name, 0) + amount * times:
                sums[name] = total
