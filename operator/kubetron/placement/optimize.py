"""Improves a placement by simulated annealing, and then tidies it.

The seed and the amount of work are fixed, so the result is too.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from math import log
from random import Random

from kubetron.parallelism.groups import Blocks
from kubetron.placement.demand import Link, TrafficGraph
from kubetron.placement.packing import Nesting, anchor
from kubetron.placement.topology import Domain, Tree

FREE = -1

MAX_MOVED = 32
WORK_OF_A_PROPOSAL = 40  # in visits to a link
WORK_PER_POD = 20_000
MAX_WORK = 1_200_000
MANY_PODS = 384
ROUNDS = (1, 2, 0.5, 0.1)  # how warm each begins, in shares of one pod's avoidable cost
COOLING = 0.02
MAX_TARGETS = 6  # the domains that `_tighten` tries for each, and as many siblings

type Move = dict[int, int]
"""New slots, by pod."""


def cost_of(tree: Tree, links: Iterable[Link], codes: Sequence[int] | Mapping[int, int]) -> int:
    """The sum of bytes times exit costs. `codes` has each pod's node."""
    distance = tree.distance
    return sum([sent * distance[(codes[one] ^ codes[other]).bit_length()] for one, other, sent in links])


class PodAssignment:
    """The slot of each pod, with its cost and what a move would change in that."""

    def __init__(
        self,
        tree: Tree,
        graph: TrafficGraph,
        nesting: Nesting,
        slots: Sequence[int],
        fixed: Mapping[int, int],
    ) -> None:
        self.tree, self.graph, self.fixed = tree, graph, fixed
        self.slots = list(slots)
        self.codes = [tree.codes[slot] for slot in slots]
        self.pod_at = [FREE] * len(tree.codes)
        for pod, slot in enumerate(slots):
            self.pod_at[slot] = pod
        self.cost = cost_of(tree, graph.links, self.codes)
        # A chain through each block lets a move be checked by looking at the moved pods alone.
        self._ties: list[list[tuple[int, int]]] = [[] for _ in slots]
        for depth, blocks in enumerate(nesting.blocks[1:], 1):
            for block in blocks:
                first = anchor(tree, block, depth, fixed) if fixed else None
                loose = [pod for pod in block if pod not in fixed]
                for one, other in pairwise(loose if first is None else [first, *loose]):
                    self._ties[one].append((other, tree.shifts[depth]))
                    self._ties[other].append((one, tree.shifts[depth]))

    def exchange(self, pods: Sequence[int], slots: Sequence[int]) -> Move:
        """The move in which the pods take those slots, and the slots' occupants take theirs."""
        move = dict(zip(pods, slots, strict=True))
        evicted = [pod for slot in slots if (pod := self.pod_at[slot]) != FREE and pod not in move]
        vacated = [slot for pod in pods if (slot := self.slots[pod]) not in slots]
        return move | dict(zip(sorted(evicted), vacated, strict=False))

    def change(self, move: Move) -> int | None:
        """What the move would add to the cost, or None if it breaks a limit."""
        codes, distance, peers = self.codes, self.tree.distance, self.graph.peers
        after = {pod: self.tree.codes[slot] for pod, slot in move.items()}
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
            self.pod_at[self.slots[pod]] = FREE
        for pod, slot in move.items():
            self.slots[pod], self.codes[pod], self.pod_at[slot] = slot, self.tree.codes[slot], pod
        self.cost += change


def anneal(assignment: PodAssignment, partitions: Sequence[Blocks]) -> None:
    """Lowers the cost by random moves. `partitions` are the sets of pods that are worth moving together."""
    moves, graph = _Moves(assignment, partitions), assignment.graph
    if not moves.depths or not moves.loose:
        return
    floor = sum(sent for *_, sent in graph.links) * assignment.tree.least_distance
    # A first placement's flaws lie at the edges of domains, and weigh less the larger the run.
    work = min(WORK_PER_POD * len(moves.loose), MAX_WORK, MAX_WORK * MANY_PODS // len(moves.loose))
    # Heat undoes its structure, which only a search with much work for each pod can rebuild.
    heat = (work / (WORK_PER_POD * len(moves.loose))) ** 2
    for warmth in ROUNDS:
        if assignment.cost > floor:
            temperature = heat * warmth * (assignment.cost - floor) / graph.pods
            _cool(assignment, moves, temperature, work // len(ROUNDS))


def defragment(assignment: PodAssignment) -> None:
    """At no higher cost, leaves large free domains whole and puts pods in an order that is easy to read."""
    for depth in range(1, assignment.tree.depth + 1):
        _tighten(assignment, depth)
    _sort_within_domains(assignment)


def _cool(assignment: PodAssignment, moves: "_Moves", temperature: float, work: int) -> None:
    """Runs one round, and leaves the assignment at the cheapest that it has been."""
    least, spent = assignment.cost, 0
    way_back: Move = {}
    degree = 2 * len(assignment.graph.links) // assignment.graph.pods + 4
    while spent < work:
        move = moves.propose()
        spent += WORK_OF_A_PROPOSAL + len(move)
        if not move or (change := assignment.change(move)) is None:
            continue
        spent += len(move) * degree
        if change <= -temperature * COOLING ** (spent / work) * log(1 - moves.random()):
            for pod in move:
                way_back.setdefault(pod, assignment.slots[pod])
            assignment.apply(move, change)
            if assignment.cost < least:
                least, way_back = assignment.cost, {}
    assignment.apply(way_back, least - assignment.cost)


class _Moves:
    """A seeded source of random moves."""

    def __init__(self, assignment: PodAssignment, partitions: Sequence[Blocks]) -> None:
        tree, self._assignment = assignment.tree, assignment
        self.random = Random(0).random
        self.loose = [pod for pod in range(assignment.graph.pods) if pod not in assignment.fixed]
        counts = [*map(len, tree.domains), len(tree.codes)]
        self.depths = [d for d in range(1, tree.depth + 1) if counts[d - 1] < counts[d] < counts[-1]]
        """The depths at which pods can be together or apart."""
        self._units = [{pod: block[0] for block in blocks for pod in block} for blocks in partitions]
        self._members = [{block[0]: block for block in blocks} for blocks in partitions]

    def propose(self) -> Move:
        pod, chance = self._any(self.loose), self.random()
        if chance < 0.15:
            return self._shift(pod)
        kind = int(self.random() * len(self._units))
        pods = [pod] if chance < 0.4 else self._companions(pod, kind)
        slots = self._slots(pods, kind)
        return self._assignment.exchange(pods, slots) if len(slots) == len(pods) else {}

    def _any[T](self, items: Sequence[T]) -> T:
        return items[int(self.random() * len(items))]

    def _companions(self, pod: int, kind: int) -> list[int]:
        """The pod's unit, or the part of it that shares a domain with the pod."""
        assignment, unit = self._assignment, self._units[kind]
        members = self._members[kind][unit[pod]]
        if len(members) > MAX_MOVED or self.random() < 0.6:
            slots = assignment.tree.domain_of(assignment.slots[pod], self._any(self.depths)).slots
            near = (assignment.pod_at[slot] for slot in _window(slots, assignment.slots[pod]))
            members = sorted(other for other in near if other != FREE and unit[other] == unit[pod])
        return [other for other in members if other not in assignment.fixed]

    def _slots(self, pods: list[int], kind: int) -> list[int]:
        """As many slots, close together: near a peer of theirs, or anywhere."""
        assignment, tree = self._assignment, self._assignment.tree
        peers, around = assignment.graph.peers[self._any(pods)], tree.root
        if peers and self.random() < 0.7:
            around = tree.domain_of(assignment.slots[self._any(peers)[0]], self._any(self.depths))
        slot = self._any(around.slots)
        if len(pods) == 1:
            return [] if assignment.pod_at[slot] in assignment.fixed else [slot]
        domain = tree.domain_of(slot, self.depths[-1])
        while domain.parent and len(domain.slots) < len(pods):
            domain = domain.parent
        unit = self._units[kind]
        theirs, free, others = list[int](), list[int](), list[int]()
        wanted = unit.get(assignment.pod_at[slot])
        for near in _window(domain.slots, slot):
            if (occupant := assignment.pod_at[near]) == FREE:
                free.append(near)
            elif occupant not in assignment.fixed and occupant not in pods:
                (theirs if unit[occupant] == wanted else others).append(near)
        own = [assignment.slots[pod] for pod in pods]
        return (theirs + free + [slot for slot in own if slot in domain.slots] + others)[: len(pods)]

    def _shift(self, pod: int) -> Move:
        """Turns or reverses a stretch of one unit, which moves the cuts in a ring or a pipeline."""
        kind = int(self.random() * len(self._units))
        members = self._members[kind][self._units[kind][pod]]
        first = max(0, members.index(pod) - int(self.random() * min(len(members), MAX_MOVED)))
        stretch = members[first : first + 2 + int(self.random() * MAX_MOVED)]
        pods = [other for other in stretch if other not in self._assignment.fixed]
        slots, turn = [self._assignment.slots[other] for other in pods], int(self.random() * len(pods))
        return dict(zip(pods, slots[turn:] + slots[:turn] if turn else slots[::-1], strict=True))


def _window(slots: range, middle: int) -> range:
    return range(max(slots.start, middle - MAX_MOVED), min(slots.stop, middle + MAX_MOVED))


def _tighten(assignment: PodAssignment, depth: int) -> None:
    """Moves what a domain holds to one that it fills better, where that costs nothing."""
    tree = assignment.tree
    held = Counter(tree.domain_of(slot, depth) for slot in assignment.slots)
    free = {domain: len(domain.slots) - held[domain] for domain in tree.domains[depth]}
    for domain in [domain for domain in held if free[domain]]:
        pods = [
            pod
            for slot in domain.slots
            if (pod := assignment.pod_at[slot]) != FREE and pod not in assignment.fixed
        ]
        tighter = [other for other, room in free.items() if 0 < len(pods) <= room < free[domain] + len(pods)]
        tighter = sorted((other for other in tighter if other is not domain), key=free.__getitem__)
        siblings = [other for other in tighter if other.parent is domain.parent]
        for other in sorted(
            dict.fromkeys(tighter[:MAX_TARGETS] + siblings[:MAX_TARGETS]), key=free.__getitem__
        ):
            move = dict(zip(pods, _free_slots(assignment, other), strict=False))
            if (change := assignment.change(move)) is not None and change <= 0:
                assignment.apply(move, change)
                free[domain] += len(pods)
                free[other] -= len(pods)
                break


def _free_slots(assignment: PodAssignment, domain: Domain) -> list[int]:
    """A domain's free slots, those of the emptiest children first."""
    if not domain.children:
        return [slot for slot in domain.slots if assignment.pod_at[slot] == FREE]
    by_child = sorted((_free_slots(assignment, child) for child in domain.children), key=len, reverse=True)
    return [slot for slots in by_child for slot in slots]


def _sort_within_domains(assignment: PodAssignment) -> None:
    """Where all slots of a domain are equally near, its pods take the first ones, in order."""
    pending = [assignment.tree.root]
    while pending:
        domain = pending.pop()
        if not domain.is_flat:
            pending += domain.children
            continue
        slots = [slot for slot in domain.slots if assignment.pod_at[slot] not in assignment.fixed]
        pods = sorted(pod for slot in slots if (pod := assignment.pod_at[slot]) != FREE)
        assignment.apply(dict(zip(pods, slots, strict=False)), 0)
