"""Improves a layout by random exchanges. The seed and the amount of work are fixed, so the result is too."""

from collections.abc import Sequence
from math import log
from random import Random

from kubetron.parallelism.groups import Blocks
from kubetron.placement.layout import FREE, Layout, Move

MOST_MOVED = 32
WORK_OF_A_PROPOSAL = 40  # in visits to a link
WORK_PER_POD = 20_000
MOST_WORK = 1_200_000
MANY_PODS = 384
ROUNDS = (1, 2, 0.5, 0.1)  # how warm each begins, in shares of one pod's avoidable cost
COOLING = 0.02


def anneal(layout: Layout, partitions: Sequence[Blocks]) -> None:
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


def _cool(layout: Layout, moves: "_Moves", temperature: float, work: int) -> None:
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
    def __init__(self, layout: Layout, partitions: Sequence[Blocks]) -> None:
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
