"""Improves a placement by simulated annealing.

Pods on seats, with what it costs to move some.

Improves a layout by random exchanges. The seed and the amount of work are fixed, so the result is too.

Among layouts of one cost, takes the one that leaves large free domains whole and is easiest to read.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from math import log
from random import Random

from kubetron.parallelism.groups import Blocks
from kubetron.placement.demand import Graph, Link
from kubetron.placement.packing import Nesting, anchor
from kubetron.placement.topology import Domain, Tree

FREE = -1

MOST_MOVED = 32
WORK_OF_A_PROPOSAL = 40  # in visits to a link
WORK_PER_POD = 20_000
MOST_WORK = 1_200_000
MANY_PODS = 384
ROUNDS = (1, 2, 0.5, 0.1)  # how warm each begins, in shares of one pod's avoidable cost
COOLING = 0.02

TRIES = 6

type Move = dict[int, int]
"""New seats, by pod."""


def cost_of(tree: Tree, links: Iterable[Link], codes: Sequence[int] | Mapping[int, int]) -> int:
    """Bytes times tolls. `codes` has each pod's node."""
    distance = tree.distance
    return sum([sent * distance[(codes[one] ^ codes[other]).bit_length()] for one, other, sent in links])


class PodAssignment:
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


def anneal(layout: PodAssignment, partitions: Sequence[Blocks]) -> None:
    """`partitions` are the sets of pods that are worth moving together."""
    moves, graph = _Moves(layout, partitions), layout.graph
    if not moves.depths or not moves.loose:
        return
    floor = sum(sent for *_, sent in graph.links) * layout.tree.least_distance
    # A draft's flaws lie at the edges of domains, and weigh less the larger the run.
    work = min(WORK_PER_POD * len(moves.loose), MOST_WORK, MOST_WORK * MANY_PODS // len(moves.loose))
    # Heat undoes the draft's structure, which only a search with much work for each pod can rebuild.
    heat = (work / (WORK_PER_POD * len(moves.loose))) ** 2
    for warmth in ROUNDS:
        if layout.cost > floor:
            temperature = heat * warmth * (layout.cost - floor) / graph.pods
            _cool(layout, moves, temperature, work // len(ROUNDS))


def _cool(layout: PodAssignment, moves: "_Moves", temperature: float, work: int) -> None:
    """Leaves the layout at the cheapest that it has been."""
    least, spent = layout.cost, 0
    way_back: Move = {}
    degree = 2 * len(layout.graph.links) // layout.graph.pods + 4
    while spent < work:
        move = moves.propose()
        spent += WORK_OF_A_PROPOSAL + len(move)
        if not move or (change := layout.change(move)) is None:
            continue
        spent += len(move) * degree
        if change <= -temperature * COOLING ** (spent / work) * log(1 - moves.random()):
            for pod in move:
                way_back.setdefault(pod, layout.seats[pod])
            layout.apply(move, change)
            if layout.cost < least:
                least, way_back = layout.cost, {}
    layout.apply(way_back, least - layout.cost)


class _Moves:
    def __init__(self, layout: PodAssignment, partitions: Sequence[Blocks]) -> None:
        tree, self._layout = layout.tree, layout
        self.random = Random(0).random
        self.loose = [pod for pod in range(layout.graph.pods) if pod not in layout.fixed]
        counts = [*map(len, tree.domains), len(tree.codes)]
        self.depths = [d for d in range(1, tree.depth + 1) if counts[d - 1] < counts[d] < counts[-1]]
        """Those at which pods can be together or apart."""
        self._units = [{pod: block[0] for block in blocks for pod in block} for blocks in partitions]
        self._members = [{block[0]: block for block in blocks} for blocks in partitions]

    def propose(self) -> Move:
        pod, chance = self._any(self.loose), self.random()
        if chance < 0.15:
            return self._shift(pod)
        kind = int(self.random() * len(self._units))
        pods = [pod] if chance < 0.4 else self._companions(pod, kind)
        seats = self._seats(pods, kind)
        return self._layout.exchange(pods, seats) if len(seats) == len(pods) else {}

    def _any[T](self, items: Sequence[T]) -> T:
        return items[int(self.random() * len(items))]

    def _companions(self, pod: int, kind: int) -> list[int]:
        """The pod's unit, or the part of it that shares a domain with the pod."""
        layout, unit = self._layout, self._units[kind]
        members = self._members[kind][unit[pod]]
        if len(members) > MOST_MOVED or self.random() < 0.6:
            seats = layout.tree.around(layout.seats[pod], self._any(self.depths)).seats
            near = (layout.pod_at[seat] for seat in _window(seats, layout.seats[pod]))
            members = sorted(other for other in near if other != FREE and unit[other] == unit[pod])
        return [other for other in members if other not in layout.fixed]

    def _seats(self, pods: list[int], kind: int) -> list[int]:
        """As many seats, close together: near a peer of theirs, or anywhere."""
        layout, tree = self._layout, self._layout.tree
        peers, around = layout.graph.peers[self._any(pods)], tree.root
        if peers and self.random() < 0.7:
            around = tree.around(layout.seats[self._any(peers)[0]], self._any(self.depths))
        seat = self._any(around.seats)
        if len(pods) == 1:
            return [] if layout.pod_at[seat] in layout.fixed else [seat]
        domain = tree.around(seat, self.depths[-1])
        while domain.above and len(domain.seats) < len(pods):
            domain = domain.above
        unit = self._units[kind]
        theirs, free, others = list[int](), list[int](), list[int]()
        wanted = unit.get(layout.pod_at[seat])
        for near in _window(domain.seats, seat):
            if (sitter := layout.pod_at[near]) == FREE:
                free.append(near)
            elif sitter not in layout.fixed and sitter not in pods:
                (theirs if unit[sitter] == wanted else others).append(near)
        own = [layout.seats[pod] for pod in pods]
        return (theirs + free + [seat for seat in own if seat in domain.seats] + others)[: len(pods)]

    def _shift(self, pod: int) -> Move:
        """Turns or reverses a stretch of one unit, which moves the cuts in a ring or a pipeline."""
        kind = int(self.random() * len(self._units))
        members = self._members[kind][self._units[kind][pod]]
        first = max(0, members.index(pod) - int(self.random() * min(len(members), MOST_MOVED)))
        stretch = members[first : first + 2 + int(self.random() * MOST_MOVED)]
        pods = [other for other in stretch if other not in self._layout.fixed]
        seats, turn = [self._layout.seats[other] for other in pods], int(self.random() * len(pods))
        return dict(zip(pods, seats[turn:] + seats[:turn] if turn else seats[::-1], strict=True))


def _window(seats: range, middle: int) -> range:
    return range(max(seats.start, middle - MOST_MOVED), min(seats.stop, middle + MOST_MOVED))


def tidy(layout: PodAssignment) -> None:
    for depth in range(1, layout.tree.depth + 1):
        _tighten(layout, depth)
    _sort_within_domains(layout)


def _tighten(layout: PodAssignment, depth: int) -> None:
    """Moves what a domain holds to one that it fills better, where that costs nothing."""
    tree = layout.tree
    held = Counter(tree.around(seat, depth) for seat in layout.seats)
    free = {domain: len(domain.seats) - held[domain] for domain in tree.domains[depth]}
    for domain in [domain for domain in held if free[domain]]:
        pods = [
            pod for seat in domain.seats if (pod := layout.pod_at[seat]) != FREE and pod not in layout.fixed
        ]
        tighter = [other for other, room in free.items() if 0 < len(pods) <= room < free[domain] + len(pods)]
        tighter = sorted((other for other in tighter if other is not domain), key=free.__getitem__)
        siblings = [other for other in tighter if other.above is domain.above]
        for other in sorted(dict.fromkeys(tighter[:TRIES] + siblings[:TRIES]), key=free.__getitem__):
            move = dict(zip(pods, _free_seats(layout, other), strict=False))
            if (change := layout.change(move)) is not None and change <= 0:
                layout.apply(move, change)
                free[domain] += len(pods)
                free[other] -= len(pods)
                break


def _free_seats(layout: PodAssignment, domain: Domain) -> list[int]:
    """The roomiest children's first."""
    if not domain.children:
        return [seat for seat in domain.seats if layout.pod_at[seat] == FREE]
    by_child = sorted((_free_seats(layout, child) for child in domain.children), key=len, reverse=True)
    return [seat for seats in by_child for seat in seats]


def _sort_within_domains(layout: PodAssignment) -> None:
    """Where all seats of a domain are equally near, its pods take the first ones, in order."""
    pending = [layout.tree.root]
    while pending:
        domain = pending.pop()
        if not domain.is_flat:
            pending += domain.children
            continue
        seats = [seat for seat in domain.seats if layout.pod_at[seat] not in layout.fixed]
        pods = sorted(pod for seat in seats if (pod := layout.pod_at[seat]) != FREE)
        layout.apply(dict(zip(pods, seats, strict=False)), 0)
