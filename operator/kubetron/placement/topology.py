"""The network as a tree of domains, from the cluster down to its nodes. A domain's depth is its level."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby

from kubetron.placement.cluster import Node
from kubetron.recipe.schema.runtime import Level

UNLABELED = "~"  # in no label's value
TOLL_UNIT = 1000
NVLINK_TOLL = 0.1  # NVLink has about ten times the bandwidth of a GPU's network card


def path(node: Node, levels: Sequence[Level]) -> tuple[str, ...]:
    """`path[:depth]` names the node's domain at that depth. A missing label is shared with nobody."""
    parts = [node.name]
    for level in reversed(levels):
        parts.append(node.labels.get(level.node_label) or UNLABELED + parts[-1])
    return tuple(reversed(parts))


def tolls(levels: Sequence[Level]) -> list[int]:
    """What a byte pays to leave a domain of each depth."""
    paid, last = [NVLINK_TOLL if any(level.nvlink for level in levels) else 1.0], 1.0
    for level in reversed(levels):
        last = level.cost or (1.0 if level.nvlink else 2 * last)
        paid.append(last)
    return [0, *(max(1, round(toll * TOLL_UNIT)) for toll in reversed(paid))]


@dataclass(eq=False, slots=True)
class Domain:
    name: str
    depth: int
    code: int
    """Its path as a number, with a field of bits for each depth."""
    above: "Domain | None"
    seats: range = range(0)
    children: list["Domain"] = field(default_factory=list)

    @property
    def is_flat(self) -> bool:
        """Whether all of its seats are equally near one another, for certain."""
        return len(self.children) in (0, len(self.seats))


class Tree:
    """A seat is room for one pod. Those of a domain are consecutive."""

    def __init__(self, levels: Sequence[Level], rooms: Iterable[tuple[Node, int]]) -> None:
        members = sorted((path(node, levels), room) for node, room in rooms if room)
        self.depth = len(levels) + 1
        self.tolls = tolls(levels)
        self._bits = max(1, len(members).bit_length())
        self.shifts = [self._bits * (self.depth - depth) for depth in range(self.depth + 1)]
        """Two codes that are equal without that many bits lie in one domain of that depth."""
        leaving = list(accumulate(reversed(self.tolls)))
        self.distance = [0, *(leaving[bit // self._bits] for bit in range(self.shifts[0]))]
        """What a byte pays between two nodes, by the bit length of the xor of their codes."""
        self.domains: list[list[Domain]] = [[] for _ in range(self.depth + 1)]
        self.node_at: list[Domain] = []
        self.root = self._grow(Domain("", 0, 0, None), members)
        self.codes = [node.code for node in self.node_at]
        self.largest = [max(len(domain.seats) for domain in domains) for domains in self.domains]
        """The most seats in one domain of each depth."""

    @property
    def least_distance(self) -> int:
        """What a byte pays between any two seats."""
        return sum(
            toll
            for toll, found in zip(self.tolls, self.domains, strict=True)
            if len(found) == len(self.codes)
        )

    def around(self, seat: int, depth: int) -> Domain:
        domain = self.node_at[seat]
        while domain.above and domain.depth > depth:
            domain = domain.above
        return domain

    def _grow(self, domain: Domain, members: list[tuple[tuple[str, ...], int]]) -> Domain:
        first, depth = len(self.node_at), domain.depth
        self.domains[depth].append(domain)
        if depth == self.depth:
            self.node_at += [domain] * members[0][1]
        else:
            named = [(name, list(inner)) for name, inner in groupby(members, lambda member: member[0][depth])]
            for index, (name, inner) in enumerate(sorted(named, key=lambda pair: natural(pair[0]))):
                child = Domain(name, depth + 1, domain.code | index << self.shifts[depth + 1], domain)
                domain.children.append(self._grow(child, inner))
        domain.seats = range(first, len(self.node_at))
        return domain


def natural(name: str) -> tuple[int, str]:
    """Sorts node-2 before node-10."""
    return len(name), name
