"""Branch and bound. Outlines are taken up in the order of the best time that they could reach."""

import heapq
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice
from math import inf

from kubetron.planning.search.layout import Layout
from kubetron.planning.search.scales import Scales
from kubetron.planning.search.sieve import Sieve
from kubetron.planning.search.space import Rung, Space

KEPT = 5
# The bounds are taken at one split, which another can beat by a little.
TIME_SLACK = 0.99
SMALLEST_TRIED = 48
# Shares of the allowed work: for listing outlines, for runners-up, and for each last resort.
LISTING_ENDS, RUNNERS_UP_END, LAST_RESORT = 0.4, 0.35, 0.1


@dataclass(frozen=True)
class Candidate:
    layout: Layout
    seconds: float


class Search:
    def __init__(self, space: Space, scales: Scales, room: float) -> None:
        self._space, self._scales, self._room = space, scales, room
        self._agenda: list[tuple[float, int, Callable[[], None]]] = []
        self._turns = count()
        self._best: dict[Layout, Candidate] = {}
        self._ranked: list[Candidate] = []
        self.is_cut_short = False
        """The work ran out while a faster layout was still possible."""
        self._sieve = Sieve(space, scales, room)

    def fastest(self, outlines: Sequence[Layout]) -> list[Candidate]:
        """The best few that pass the rules and fit, no two with the same parallel sizes."""
        scales, hopes = self._scales, {}
        for outline in (outline for outline in outlines if scales.least_bytes(outline) <= self._room):
            if scales.share_spent >= LISTING_ENDS:
                self.is_cut_short = True
                break
            hopes[outline] = scales.balanced_seconds(outline, self._space.chunk_counts(outline)[-1])
            self._add(hopes[outline] * TIME_SLACK, partial(self._open, outline))
        while self._agenda and self._agenda[0][0] < self._time_to_beat():
            if scales.share_spent >= 1:
                self.is_cut_short = True
                self._settle_for_any(sorted(hopes, key=lambda o: (o.micro_batch_size, hopes[o])))
                break
            heapq.heappop(self._agenda)[-1]()
        return self._ranked[:KEPT]

    def smallest(self, outlines: Sequence[Layout]) -> Layout | None:
        """For when none fits: about the least memory that these devices allow."""
        scales, least, found = self._scales, inf, None
        end, tried = scales.share_spent + LAST_RESORT, 0
        for outline in sorted(outlines, key=lambda o: (o.micro_batch_size, scales.least_bytes(o), -o.tensor)):
            if tried == SMALLEST_TRIED or scales.share_spent > end:
                break
            rungs = (rung for ladder in self._space.ladders[::-1] for rung in ladder[::-1])
            layouts = (layout for rung in rungs for layout in islice(self._sieve.runnable(outline, rung), 1))
            if layout := next(filter(scales.passes, layouts), None):
                tried += 1
                if (size := scales.bytes(layout, least)) < least:
                    least, found = size, layout
        return found

    def _time_to_beat(self) -> float:
        """That of the last runner-up, and once work is short, that of the winner."""
        place = KEPT if self._scales.share_spent < RUNNERS_UP_END else 1
        return self._ranked[place - 1].seconds if len(self._ranked) >= place else inf

    def _settle_for_any(self, outlines: Sequence[Layout]) -> None:
        """Recomputing everything costs about a third more, and the smallest layout many times as much."""
        end, rung = self._scales.share_spent + LAST_RESORT, self._space.ladders[-1][-1]
        for outline in outlines:
            if self._ranked or self._scales.share_spent > end:
                return
            if self._sieve.may_fit(outline, rung):
                self._is_settled_by(outline, rung)

    def _add(self, hope: float, task: Callable[[], None]) -> None:
        heapq.heappush(self._agenda, (hope, next(self._turns), task))

    def _open(self, outline: Layout) -> None:
        first = self._space.ladders[0][0]
        if any(self._sieve.runnable(outline, first)):
            self._add(self._hope(outline, first), partial(self._begin, outline))

    def _begin(self, outline: Layout) -> None:
        (first, *rest), *others = ladders = self._space.ladders
        if self._sieve.may_fit(outline, first) and self._is_settled_by(outline, first):
            return
        if self._sieve.may_fit(outline, ladders[-1][-1]):
            for ladder in (rest, *others):
                self._offer(outline, ladder)

    def _offer(self, outline: Layout, ladder: list[Rung]) -> None:
        if ladder := ladder[bisect_left(ladder, True, key=partial(self._sieve.may_fit, outline)) :]:
            self._add(self._hope(outline, ladder[0]), partial(self._climb, outline, ladder))

    def _climb(self, outline: Layout, ladder: list[Rung]) -> None:
        if not self._is_settled_by(outline, ladder[0]):
            self._offer(outline, ladder[1:])

    def _is_settled_by(self, outline: Layout, rung: Rung) -> bool:
        """Records the best variant. It is true if recomputing more could not give a faster one."""
        scales, sizes = self._scales, replace(outline, micro_batch_size=1)
        to_beat = min(self._time_to_beat(), self._best[sizes].seconds if sizes in self._best else inf)
        timed = [Candidate(each, scales.time(each).seconds) for each in self._sieve.runnable(outline, rung)]
        for place, candidate in enumerate(sorted(timed, key=lambda candidate: candidate.seconds)):
            if candidate.seconds >= to_beat:
                return place == 0
            if scales.bytes(candidate.layout, self._room) <= self._room and scales.passes(candidate.layout):
                self._best[sizes] = candidate
                self._ranked = sorted(self._best.values(), key=lambda candidate: candidate.seconds)
                return place == 0
        return False

    def _hope(self, outline: Layout, rung: Rung) -> float:
        """Interleaving shrinks the bubble and hides traffic, and leaves the busiest rank's work as it is."""
        space, counts = self._space, self._space.chunk_counts(outline)
        fewest, most = counts[0], counts[-1]
        time = self._scales.time(space.completed(outline, rung, fewest, space.splits(outline, fewest)[-1]))
        hidden = time.parts["dataTraffic"] + time.parts["pipelineTraffic"] / 2 if most > fewest else 0
        saved = hidden + time.parts["bubble"] * (1 - fewest / most)
        hope = time.seconds * (1 - saved / (time.seconds - time.parts["stragglers"]))
        return hope * TIME_SLACK if outline.pipeline > 1 else hope
