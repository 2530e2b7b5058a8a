"""The network as a tree of domains, from the cluster down to its nodes. A domain's depth is its level."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby

from kubetron.placement.cluster import Node
from kubetron.recipe.schema.runtime import Level

UNLABELED = "~"  # in no label's value
COST_UNIT = 1000
NVLINK_COST = 0.1  # NVLink has about ten times the bandwidth of a GPU's network card


def path(node: Node, levels: Sequence[Level]) -> tuple[str, ...]:
    """The names of a node's domains, the widest first. `path[:depth]` identifies the one at that depth.

    A node that lacks a level's label shares that domain with no other.
    """
    parts = [node.name]
    for level in reversed(levels):
        parts.append(node.labels.get(level.node_label) or UNLABELED + parts[-1])
    return tuple(reversed(parts))


def exit_costs(levels: Sequence[Level]) -> list[int]:
    """The cost of a byte that leaves a domain of each depth."""
    costs, last = [NVLINK_COST if any(level.nvlink for level in levels) else 1.0], 1.0
    for level in reversed(levels):
        last = level.cost or (1.0 if level.nvlink else 2 * last)
        costs.append(last)
    return [0, *(max(1, round(cost * COST_UNIT)) for cost in reversed(costs))]


@dataclass(eq=False, slots=True)
class Domain:
    """A part of the network: the cluster, one domain of a level such as a rack, or a node."""

    name: str
    depth: int
    code: int
    """Its path as a number, with a field of bits for each depth."""
    parent: "Domain | None"
    slots: range = range(0)
    children: list["Domain"] = field(default_factory=list)

    @property
    def is_flat(self) -> bool:
        """Whether all of its slots are equally near one another, for certain."""
        return len(self.children) in (0, len(self.slots))


class Tree:
    """The domains that hold some nodes, and their slots.

    A slot is room for one pod. The slots of a domain have consecutive numbers.
    """

    def __init__(self, levels: Sequence[Level], rooms: Iterable[tuple[Node, int]]) -> None:
        members = sorted((path(node, levels), room) for node, room in rooms if room)
        self.depth = len(levels) + 1
        self.exit_costs = exit_costs(levels)
        self._bits = max(1, len(members).bit_length())
        self.shifts = [self._bits * (self.depth - depth) for depth in range(self.depth + 1)]
        """Two codes that are equal without that many bits lie in one domain of that depth."""
        leaving = list(accumulate(reversed(self.exit_costs)))
        self.distance = [0, *(leaving[bit // self._bits] for bit in range(self.shifts[0]))]
        """The cost of a byte between two nodes, by the bit length of the xor of their codes."""
        self.domains: list[list[Domain]] = [[] for _ in range(self.depth + 1)]
        self.node_at: list[Domain] = []
        self.root = self._grow(Domain("", 0, 0, None), members)
        self.codes = [node.code for node in self.node_at]
        self.largest = [max(len(domain.slots) for domain in domains) for domains in self.domains]
        """The most slots in one domain of each depth."""

    @property
    def least_distance(self) -> int:
        """The least cost of a byte between any two slots."""
        return sum(
            cost
            for cost, found in zip(self.exit_costs, self.domains, strict=True)
            if len(found) == len(self.codes)
        )

    def domain_of(self, slot: int, depth: int) -> Domain:
        """The domain of that depth that holds the slot."""
        domain = self.node_at[slot]
        while domain.parent and domain.depth > depth:
            domain = domain.parent
        return domain

    def _grow(self, domain: Domain, members: list[tuple[tuple[str, ...], int]]) -> Domain:
        first, depth = len(self.node_at), domain.depth
        self.domains[depth].append(domain)
        if depth == self.depth:
            self.node_at += [domain] * members[0][1]
        else:
            named = [(name, list(inner)) for name, inner in groupby(members, lambda member: member[0][depth])]
            for index, (name, inner) in enumerate(sorted(named, key=lambda pair: natural_sort_key(pair[0]))):
                child = Domain(name, depth + 1, domain.code | index << self.shifts[depth + 1], domain)
                domain.children.append(self._grow(child, inner))
        domain.slots = range(first, len(self.node_at))
        return domain


def natural_sort_key(name: str) -> tuple[int, str]:
    """A sort key that puts node-2 before node-10."""
    return len(name), name
