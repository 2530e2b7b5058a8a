"""Pods on seats, with what it costs to move some."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

from kubetron.placement.graph import Graph, Link
from kubetron.placement.limits import Nesting, anchor
from kubetron.placement.tree import Tree

FREE = -1

type Move = dict[int, int]
"""New seats, by pod."""


def cost_of(tree: Tree, links: Iterable[Link], codes: Sequence[int] | Mapping[int, int]) -> int:
    """Bytes times tolls. `codes` has each pod's node."""
    distance = tree.distance
    return sum([sent * distance[(codes[one] ^ codes[other]).bit_length()] for one, other, sent in links])


class Layout:
    def __init__(
        self, tree: Tree, graph: Graph, nesting: Nesting, seats: Sequence[int], fixed: Mapping[int, int]
    ) -> None:
        self.tree, self.graph, self.fixed = tree, graph, fixed
        self.seats = list(seats)
        self.codes = [tree.codes[seat] for seat in seats]
        self.pod_at = [FREE] * len(tree.codes)
        for pod, seat in enumerate(seats):
            self.pod_at[seat] = pod
        self.cost = cost_of(tree, graph.links, self.codes)
        # A chain through each block lets a move be checked by looking at the moved pods alone.
        self._ties: list[list[tuple[int, int]]] = [[] for _ in seats]
        for depth, blocks in enumerate(nesting.blocks[1:], 1):
            for block in blocks:
                first = anchor(tree, block, depth, fixed) if fixed else None
                chain = [first] * (first is not None) + [pod for pod in block if pod not in fixed]
                for one, other in pairwise(pod for pod in chain if pod is not None):
                    self._ties[one].append((other, tree.shifts[depth]))
                    self._ties[other].append((one, tree.shifts[depth]))

    def exchange(self, pods: Sequence[int], seats: Sequence[int]) -> Move:
        """The pods take those seats, and whoever sat there takes theirs."""
        move = dict(zip(pods, seats, strict=True))
        evicted = [pod for seat in seats if (pod := self.pod_at[seat]) != FREE and pod not in move]
        vacated = [seat for pod in pods if (seat := self.seats[pod]) not in seats]
        return move | dict(zip(sorted(evicted), vacated, strict=False))

    def change(self, move: Move) -> int | None:
        """In the cost, or None if the move breaks a limit."""
        codes, distance, peers = self.codes, self.tree.distance, self.graph.peers
        after = {pod: self.tree.codes[seat] for pod, seat in move.items()}
        for pod, code in after.items():
            for other, shift in self._ties[pod]:
                if (code ^ after.get(other, codes[other])) >> shift:
                    return None
        before, change = [(pod, codes[pod]) for pod in move], 0
        for pod, new in after.items():  # one at a time, so that a link between two of them counts once
            old, codes[pod] = codes[pod], new
            for other, sent in peers[pod]:
                there = codes[other]
                change += sent * (distance[(new ^ there).bit_length()] - distance[(old ^ there).bit_length()])
        for pod, old in before:
            codes[pod] = old
        return change

    def apply(self, move: Move, change: int) -> None:
        for pod in move:
            self.pod_at[self.seats[pod]] = FREE
        for pod, seat in move.items():
            self.seats[pod], self.codes[pod], self.pod_at[seat] = seat, self.tree.codes[seat], pod
        self.cost += change
