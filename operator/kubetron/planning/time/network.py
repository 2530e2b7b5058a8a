"""How long a group of ranks takes to exchange bytes, from the links that join them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import gcd, prod
from typing import Literal, NamedTuple, Self

from kubetron.parallelism.grid import DENSE_ORDER, EXPERT_ORDER, Dimension, Grid
from kubetron.parallelism.groups import gradient_groups
from kubetron.planning.hardware import Rates
from kubetron.planning.time.constants import Constants
from kubetron.recipe.schema.runtime import Level
from kubetron.recipe.schema.spec import Recipe

type Kind = Dimension | Literal["gradient"]

NVLINK_HOP_SECONDS = 1.5e-6
NETWORK_HOP_SECONDS = 6e-6
# Flows collide on a switch's uplinks. No published run says where its nodes were, so this is not fitted.
SHARE_BEYOND_A_LEVEL = 0.85


class GroupLocality(NamedTuple):
    """How the most scattered group of a kind lies in the network."""

    ranks: int
    near: int
    """Those of them that NVLink joins."""
    levels: int = 0
    """The levels of switches that it leaves."""


@dataclass(frozen=True)
class NetworkPlacement:
    """The NVLink domain and the switches of each pod, by the pod's index."""

    nvlink_domains: list[str] | None
    """Its NVLink domain, where the nodes are labeled with such a level."""
    switches: list[list[str]]
    """For each other level, its domain."""

    @classmethod
    def of(cls, levels: Sequence[Level], nodes: Mapping[str, Mapping[str, str]], pods: Sequence[str]) -> Self:
        """`nodes` has each node's labels, and `pods` each pod's node."""

        def domains(level: Level) -> list[str]:
            return [nodes[node].get(level.node_label) or f"~{node}" for node in pods]

        known = [level for level in levels if any(level.node_label in nodes[node] for node in pods)]
        nvlink_domains = next((domains(level) for level in known if level.nvlink), None)
        return cls(nvlink_domains, [domains(level) for level in known if not level.nvlink])


class Network:
    """The cost model of collectives and sends within each kind of group."""

    def __init__(
        self, recipe: Recipe, rates: Rates, constants: Constants, placement: NetworkPlacement | None
    ) -> None:
        self.grid, self.placement = Grid.of(recipe), placement
        self.devices, self.rack = recipe.resources.devices_per_node, rates.rack_gpus
        self.nvlink = rates.nvlink_gb_s * 1e9 * constants.nvlink_efficiency
        self.card = rates.network_gb_s * 1e9 * constants.network_efficiency
        self.direct_card = rates.network_gb_s * 1e9 * constants.dispatch_efficiency
        self.start = constants.collective_seconds
        self._localities: dict[Kind, GroupLocality] = {}

    def locality(self, kind: Kind) -> GroupLocality:
        if kind not in self._localities:
            self._localities[kind] = (
                self._placed(kind, self.placement) if self.placement else self._packed(kind)
            )
        return self._localities[kind]

    def ring(self, kind: Kind, size: float, calls: float = 1) -> float:
        """Gathers or scatters `size` bytes in all. Each rank in an NVLink domain lends the ring its card."""
        ranks, near, _ = locality = self.locality(kind)
        if ranks == 1 or not size:
            return 0
        rate = self.nvlink if near == ranks else min(self.nvlink, near * self._card(locality))
        hops = (ranks - 1) * NVLINK_HOP_SECONDS + (ranks / near - 1) * NETWORK_HOP_SECONDS
        return calls * (self.start + hops) + size * (ranks - 1) / ranks / rate

    def send(self, kind: Kind, size: float, calls: float = 1) -> float:
        """Sends `size` bytes to a neighbor in the group, over its slowest link."""
        locality = self.locality(kind)
        if locality.ranks == 1:
            return 0
        if locality.near == locality.ranks:
            return calls * (self.start + NVLINK_HOP_SECONDS) + size / self.nvlink
        return calls * (self.start + NETWORK_HOP_SECONDS) + size / self._card(locality)

    def all_to_all(self, kind: Kind, size: float, calls: float = 1) -> float:
        """Each rank has `size` bytes to share out evenly."""
        ranks, near, _ = locality = self.locality(kind)
        over_cards = size * (ranks - near) / ranks / self._card(locality)
        return self._exchange(locality, size * (near - 1) / ranks / self.nvlink, over_cards, calls)

    def forwarded(self, kind: Kind, to_ranks: float, to_domains: float, calls: float = 1) -> float:
        """DeepEP's exchange: a token crosses the network once for a domain, and NVLink once for a rank.

        Each rank has `to_domains` bytes for all domains, which come to `to_ranks` for all their ranks.
        """
        ranks, near, _ = locality = self.locality(kind)
        over_cards = to_domains * (ranks - near) / ranks / self._card(locality, self.direct_card)
        return self._exchange(locality, to_ranks * (near - 1) / near / self.nvlink, over_cards, calls)

    def _exchange(
        self, locality: GroupLocality, over_nvlink: float, over_cards: float, calls: float
    ) -> float:
        if locality.ranks == 1:
            return 0
        hop = NVLINK_HOP_SECONDS if locality.near == locality.ranks else NETWORK_HOP_SECONDS
        return calls * (self.start + hop) + max(over_nvlink, over_cards)

    def _card(self, locality: GroupLocality, rate: float = 0) -> float:
        return (rate or self.card) * SHARE_BEYOND_A_LEVEL**locality.levels

    def _packed(self, kind: Kind) -> GroupLocality:
        """With consecutive ranks in each NVLink domain. A rack is given whole groups where they fit."""
        grid = self.grid
        if kind == "gradient":
            stride, ranks = grid.tensor, grid.context * grid.data
        else:
            order = DENSE_ORDER if kind in DENSE_ORDER else EXPERT_ORDER
            stride = prod(getattr(grid, faster) for faster in order[: order.index(kind)])
            ranks = getattr(grid, kind)
        span = stride * ranks
        if span <= self.rack or self.devices % span == 0:
            return GroupLocality(ranks, ranks)
        domain = (
            max(size for size in range(1, self.rack + 1) if span % size == 0) if self.rack else self.devices
        )
        return GroupLocality(ranks, max(1, gcd(domain, span) // stride))

    def _placed(self, kind: Kind, placement: NetworkPlacement) -> GroupLocality:
        packed = self._packed(kind)
        if packed.ranks == 1:
            return packed
        groups = gradient_groups(self.grid) if kind == "gradient" else self.grid.groups(kind)
        near, levels = packed.ranks, 0
        for pods in {tuple(rank // self.devices for rank in group) for group in groups}:
            if placement.nvlink_domains:
                near = min(near, *Counter(placement.nvlink_domains[pod] for pod in pods).values())
            levels = max(levels, sum(len({names[pod] for pod in pods}) > 1 for names in placement.switches))
        return GroupLocality(packed.ranks, near if placement.nvlink_domains else packed.near, levels)
