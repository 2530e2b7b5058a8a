"""Packs pods into domains so that `scheduling.keepWithin` holds.

Groups that must not leave a domain become blocks of pods, which nest like the domains do and have one size
at each depth. That makes counting exact: no choice of slots for one block can shut another out.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

from kubetron.parallelism.groups import Blocks, Limit, blocks, kept_within
from kubetron.placement.demand import Demand
from kubetron.placement.topology import Domain, Tree

type BlockSizes = tuple[int, ...]
"""For each depth, how many consecutive pods must share a domain. Each divides the one before."""


def hard_limits(demand: Demand) -> list[Limit]:
    """The limits of keepWithin whose groups span pods."""
    return [(axis, depth) for axis, depth in kept_within(demand.recipe, demand.levels) if demand.groups(axis)]


@dataclass(frozen=True)
class Nesting:
    """The blocks of pods that a set of limits keeps together."""

    blocks: list[Blocks]
    """For each depth, the sets of pods that must share a domain."""

    @classmethod
    def of(cls, demand: Demand, limits: Sequence[Limit]) -> Self:
        nested = [[list(range(demand.pods))]]
        for depth in range(1, len(demand.levels) + 2):
            groups = (group for axis, within in limits if within >= depth for group in demand.groups(axis))
            nested.append(blocks(demand.pods, groups))
        return cls(nested)

    @property
    def block_sizes(self) -> BlockSizes:
        return tuple(len(found[0]) for found in self.blocks)

    @cached_property
    def block_of(self) -> list[dict[int, int]]:
        return [{pod: index for index, block in enumerate(found) for pod in block} for found in self.blocks]

    def gather(self, order: Iterable[int], below: int) -> list[int]:
        """That order, except that each block of a greater depth comes whole where its first pod stood."""
        pods = list(order)
        for depth in range(len(self.blocks) - 1, below, -1):
            if len(self.blocks[depth][0]) > 1:
                gathered: dict[int, list[int]] = {}
                for pod in pods:
                    gathered.setdefault(self.block_of[depth][pod], []).append(pod)
                pods = [pod for block in gathered.values() for pod in block]
        return pods


def anchor(tree: Tree, block: Sequence[int], depth: int, fixed: Mapping[int, int]) -> int | None:
    """A fixed pod of the block, from the domain that has most of them."""
    homes = {pod: tree.domain_of(fixed[pod], depth) for pod in block if pod in fixed}
    counts = Counter(homes.values())
    return max(homes, key=lambda pod: counts[homes[pod]], default=None)


class _PackingOption(NamedTuple):
    """One way to share some pods among a domain's children. The lesser is the better."""

    exit_costs: int
    """The sum over every domain that it touches."""
    evenness: int
    """Lower for uneven shares: a split of seven and one cuts less of a group than four and four."""
    fit: tuple[int, ...]
    """The free slots around it, from the narrowest domain that holds it outward."""
    shares: list[tuple[Domain, int]]


class Packing:
    """The free slots of a tree, counted and taken in whole blocks."""

    def __init__(
        self, tree: Tree, block_sizes: BlockSizes, taken: Sequence[int] = (), within: Domain | None = None
    ) -> None:
        self._tree, self._block_sizes, self._taken = tree, block_sizes, set(taken)
        self._free: dict[Domain, int] = {}
        self._room: dict[Domain, int] = {}
        self._choices: dict[Domain, dict[int, _PackingOption]] = {}
        self._count(within or tree.root)
        for slot in taken:
            self._subtract(tree.node_at[slot], 1)

    def room(self, domain: Domain) -> int:
        """The pods that it can still take, in whole blocks of every greater depth."""
        return self._room[domain]

    def take(self, domain: Domain, count: int) -> list[int]:
        """Takes slots in as few and as tight domains as will do, in the order that keeps the blocks whole."""
        slots: list[int] = []
        for node, share in list(self._by_node(domain, count)):
            slots += [slot for slot in node.slots if slot not in self._taken][:share]
            self._subtract(node, share)
        self._taken.update(slots)
        return slots

    def _count(self, domain: Domain) -> None:
        for child in domain.children:
            self._free[child] = self._room[child] = len(child.slots)
            if child.children:
                self._count(child)
        self._free[domain] = self._room[domain] = len(domain.slots)
        if domain.children and self._block_sizes[domain.depth + 1] > 1:
            self._room[domain] = sum(map(self._usable, domain.children))

    def _usable(self, domain: Domain) -> int:
        room = self._room[domain]
        return room - room % self._block_sizes[domain.depth]

    def _subtract(self, node: Domain, count: int) -> None:
        domain: Domain | None = node
        lost = count
        while domain and domain in self._free:
            before = self._usable(domain)
            self._free[domain] -= count
            self._room[domain] -= lost
            self._choices.pop(domain, None)
            lost, domain = before - self._usable(domain), domain.parent

    def _by_node(self, domain: Domain, count: int) -> Iterator[tuple[Domain, int]]:
        if not domain.children:
            yield domain, count
            return
        for child, share in self._choose(domain, count).shares:
            yield from self._by_node(child, share)

    def _choose(self, domain: Domain, count: int) -> _PackingOption:
        known = self._choices.setdefault(domain, {})
        if count not in known:
            known[count] = self._divide(domain, count)
        return known[count]

    def _divide(self, domain: Domain, count: int) -> _PackingOption:
        exit_costs, evenness, fit = self._tree.exit_costs[domain.depth], -count * count, (self._free[domain],)
        if not domain.children:
            return _PackingOption(exit_costs, evenness, fit, [])
        if len(domain.slots) == len(domain.children) and domain.depth == self._tree.depth - 1:
            free = [(node, 1) for node in domain.children if self._free[node]]  # a shortcut: all are alike
            return _PackingOption(
                exit_costs + count * self._tree.exit_costs[-1], evenness - count, fit, free[:count]
            )
        shares = list(self._shares(domain, count))
        inner = [self._choose(child, share) for child, share in shares]
        exit_costs += sum(choice.exit_costs for choice in inner)
        evenness += sum(choice.evenness for choice in inner)
        return _PackingOption(exit_costs, evenness, (*inner[0].fit, *fit) if len(inner) == 1 else fit, shares)

    def _shares(self, domain: Domain, count: int) -> Iterator[tuple[Domain, int]]:
        """The largest children whole, until the rest fits into one; then the one that it fits best."""
        usable = {child: room for child in domain.children if (room := self._usable(child))}
        if usable and count > max(usable.values()):
            for child in sorted(usable, key=lambda child: (-usable[child], self._rank(child, usable[child]))):
                if count <= usable[child]:
                    break
                count -= usable[child]
                yield child, usable.pop(child)
        if fitting := [child for child, room in usable.items() if room >= count]:
            yield min(fitting, key=lambda child: self._rank(child, count)), count

    def _rank(self, domain: Domain, count: int) -> tuple[int, int, tuple[int, ...]]:
        return self._choose(domain, count)[:3]
