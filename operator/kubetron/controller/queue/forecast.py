"""When each waiting run should start, from the time left of the runs ahead of it. Pure.

It plays the queue forward in strict order, counting devices alone. Times are seconds since the epoch, and
infinite where they are unknown.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from heapq import heapify, heappop, heappush
from math import inf

from kubetron.placement.cluster import Amounts, Cluster
from kubetron.placement.demand import Demand
from kubetron.placement.packing import Nesting, hard_limits
from kubetron.placement.topology import path
from kubetron.recipe.quantities import ONE

type Pool = frozenset[str]
type _Slot = tuple[float, str, int]
"""When a node has room for one more pod, the node, and how many of its devices are free by then."""


class DeviceForecast:
    """For one kind of device, the time at which each comes free."""

    def __init__(self, resource: str, emptied: Cluster, now: float) -> None:
        self._resource, self._emptied, self._now = resource, emptied, now
        self._times: dict[str, list[float]] = {}  # sorted
        self._heaps: dict[tuple[Pool, int, bool], list[_Slot]] = {}

    def hold(self, taken: Mapping[str, Amounts], until: float) -> None:
        """Counts a run that is on its nodes. If a run ahead would stop it, it ends that much later."""
        for node, amounts in taken.items():
            if (devices := amounts.get(self._resource, 0) // ONE) and (times := self._times_of(node)):
                self._occupy(node, devices, until + times[:devices][-1] - self._now)

    def start(self, demand: Demand, pools: Iterable[Pool], not_before: float, seconds: float) -> float:
        """Gives a run the devices that come free first, for that long. Returns when it starts."""
        devices = demand.requests[self._resource] // ONE
        start, nodes = min((self._first_fit(demand, pool, devices) for pool in pools), default=(inf, []))
        start = max(start, not_before)
        for node in nodes:
            self._occupy(node, devices, start + seconds)
        return start

    def _first_fit(self, demand: Demand, pool: Pool, devices: int) -> tuple[float, list[str]]:
        key = pool, devices, demand.is_one_to_a_node
        if key not in self._heaps:
            self._heaps[key] = [slot for node in pool for slot in self._slots(node, *key[1:])]
            heapify(self._heaps[key])
        heap, blocks, time = self._heaps[key], _WholeBlocks(demand, self._emptied), inf
        seen: set[_Slot] = set()
        while heap and len(blocks.nodes) < demand.pods:
            time, node, free = slot = heappop(heap)
            if self._times[node][free - 1] == time and slot not in seen:  # else the node has changed since
                seen.add(slot)
                blocks.add(node)
        for slot in seen:
            heappush(heap, slot)
        return (time, blocks.nodes) if len(blocks.nodes) >= demand.pods else (inf, [])

    def _occupy(self, node: str, devices: int, until: float) -> None:
        times = self._times[node]
        self._times[node] = sorted(times[devices:] + [until] * min(devices, len(times)))
        for (pool, *shape), heap in self._heaps.items():
            if node in pool:
                for slot in self._slots(node, *shape):
                    heappush(heap, slot)

    def _slots(self, node: str, devices: int, is_one_to_a_node: int) -> list[_Slot]:
        times = self._times_of(node)
        most = devices if is_one_to_a_node else len(times)
        return [(times[free - 1], node, free) for free in range(devices, most + 1, devices)]

    def _times_of(self, name: str) -> list[float]:
        if name not in self._times:
            node, used = self._emptied.by_name.get(name), self._emptied.used.get(name, {})
            amount = node.allocatable.get(self._resource, 0) - used.get(self._resource, 0) if node else 0
            self._times[name] = [self._now] * (amount // ONE)
        return self._times[name]


class _WholeBlocks:
    """Takes slots one by one, and keeps in `nodes` those that make whole blocks under keepWithin."""

    def __init__(self, demand: Demand, cluster: Cluster) -> None:
        self.nodes: list[str] = []
        self._levels, self._cluster = demand.levels, cluster
        self._sizes = Nesting.of(demand, limits).block_sizes if (limits := hard_limits(demand)) else ()
        self._begun: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)

    def add(self, node: str) -> None:
        block = [node]
        domains = path(self._cluster.by_name[node], self._levels) if self._sizes else ()
        for depth in range(len(domains), 0, -1):
            self._begun[domains[:depth]] += block
            if len(self._begun[domains[:depth]]) < self._sizes[depth]:
                return
            block = self._begun.pop(domains[:depth])
        self.nodes += block
