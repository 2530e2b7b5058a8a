"""Groups that must not leave a domain, as blocks of pods that nest like the domains do."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from kubetron.parallelism.groups import Blocks, Limit, blocks, kept_within
from kubetron.placement.demand import Demand
from kubetron.placement.packing import Grains
from kubetron.placement.tree import Tree


def hard_limits(demand: Demand) -> list[Limit]:
    """Those of keepWithin whose groups span pods."""
    return [(axis, depth) for axis, depth in kept_within(demand.recipe, demand.levels) if demand.groups(axis)]


@dataclass(frozen=True)
class Nesting:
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
    def grains(self) -> Grains:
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
    homes = {pod: tree.around(fixed[pod], depth) for pod in block if pod in fixed}
    counts = Counter(homes.values())
    return max(homes, key=lambda pod: counts[homes[pod]], default=None)
