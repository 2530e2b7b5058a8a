"""Branch and bound. Outlines are taken up in the order of the best time that they could reach."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice
from math import inf

from kubetron.planning.search.layout import Layout
from kubetron.planning.search.scales import Scales
from kubetron.planning.search.space import Rung, Space

KEPT = 5
# The bounds are taken at one split and without interleaving, which others can beat by a little.
TIME_SLACK = 0.99
MEMORY_SLACK = 1.05
SMALLEST_TRIED = 48
# The shares of the allowed work after which no further outline is listed, and none is looked into.
LISTING_ENDS, WIDENING_ENDS = 0.4, 0.8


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
        self._to_be_kept = inf
        self._passed: dict[tuple[Layout, int], bool] = {}

    def fastest(self, outlines: Sequence[Layout]) -> list[Candidate]:
        """The best few that pass the rules and fit, no two with the same parallel sizes."""
        scales = self._scales
        for outline in outlines:
            if scales.least_bytes(outline) <= self._room and scales.share_spent < LISTING_ENDS:
                hope = scales.balanced_seconds(outline, self._space.chunk_counts(outline)[-1])
                self._add(hope * TIME_SLACK, partial(self._open, outline))
        while self._agenda and self._agenda[0][0] < self._to_be_kept and scales.share_spent < 1:
            heapq.heappop(self._agenda)[-1]()
        return sorted(self._best.values(), key=lambda candidate: candidate.seconds)[:KEPT]

    def smallest(self, outlines: Sequence[Layout]) -> Layout | None:
        """For when none fits: about the least memory that these devices allow."""
        scales, least, found = self._scales, inf, None
        end, tried = scales.share_spent + LISTING_ENDS, 0
        for outline in sorted(outlines, key=lambda o: (o.micro_batch_size, scales.least_bytes(o), -o.tensor)):
            if tried == SMALLEST_TRIED or scales.share_spent > end:
                break
            rungs = (rung for ladder in self._space.ladders[::-1] for rung in ladder[::-1])
            layouts = (layout for rung in rungs for layout in islice(self._runnable(outline, rung), 1))
            if layout := next(filter(scales.passes, layouts), None):
                tried += 1
                if (size := scales.bytes(layout, least)) < least:
                    least, found = size, layout
        return found

    def _add(self, hope: float, task: Callable[[], None]) -> None:
        heapq.heappush(self._agenda, (hope, next(self._turns), task))

    def _open(self, outline: Layout) -> None:
        rung = self._space.ladders[0][0]
        if self._scales.share_spent < WIDENING_ENDS and any(self._runnable(outline, rung)):
            self._add(self._hope(outline, rung), partial(self._begin, outline))

    def _begin(self, outline: Layout) -> None:
        (first, *rest), *others = ladders = self._space.ladders
        if not self._is_settled_by(outline, first) and self._may_fit(outline, ladders[-1][-1]):
            for ladder in (rest, *others):
                self._offer(outline, ladder)

    def _offer(self, outline: Layout, ladder: list[Rung]) -> None:
        if ladder:
            self._add(self._hope(outline, ladder[0]), partial(self._climb, outline, ladder))

    def _climb(self, outline: Layout, ladder: list[Rung]) -> None:
        if not self._is_settled_by(outline, ladder[0]):
            self._offer(outline, ladder[1:])

    def _is_settled_by(self, outline: Layout, rung: Rung) -> bool:
        """Records the best variant. It is true if recomputing more could not give a faster one."""
        scales, sizes = self._scales, replace(outline, micro_batch_size=1)
        to_beat = min(self._to_be_kept, self._best[sizes].seconds if sizes in self._best else inf)
        if not self._may_fit(outline, rung):
            return False
        timed = [Candidate(each, scales.time(each).seconds) for each in self._runnable(outline, rung)]
        for place, candidate in enumerate(sorted(timed, key=lambda candidate: candidate.seconds)):
            if candidate.seconds >= to_beat:
                return place == 0
            if scales.bytes(candidate.layout, self._room) <= self._room and scales.passes(candidate.layout):
                self._best[sizes] = candidate
                times = sorted(candidate.seconds for candidate in self._best.values())
                self._to_be_kept = times[KEPT - 1] if len(times) >= KEPT else inf
                return place == 0
        return False

    def _runnable(self, outline: Layout, rung: Rung) -> Iterator[Layout]:
        """The estimates need sizes that pass the rules. What is recomputed is checked last of all."""
        for layout in self._space.variants(outline, rung):
            if (key := (outline, layout.virtual_pipeline)) not in self._passed:
                self._passed[key] = self._scales.passes(replace(layout, recompute=outline.recompute))
            if self._passed[key]:
                yield layout

    def _hope(self, outline: Layout, rung: Rung) -> float:
        """Interleaving shrinks the bubble and hides traffic, and leaves the busiest rank's work as it is."""
        space, counts = self._space, self._space.chunk_counts(outline)
        fewest, most = counts[0], counts[-1]
        time = self._scales.time(space.completed(outline, rung, fewest, space.splits(outline, fewest)[-1]))
        hidden = time.parts["dataTraffic"] + time.parts["pipelineTraffic"] / 2 if most > fewest else 0
        saved = hidden + time.parts["bubble"] * (1 - fewest / most)
        hope = time.seconds * (1 - saved / (time.seconds - time.parts["stragglers"]))
        return hope * TIME_SLACK if outline.pipeline > 1 else hope

    def _may_fit(self, outline: Layout, rung: Rung) -> bool:
        """Interleaving keeps more micro-batches in flight. Another split saves a rank about one layer."""
        most, layer = self._room * MEMORY_SLACK, outline.pipeline / self._space.recipe.model.layers
        for layout in islice(self._runnable(outline, rung), 2):
            size = self._scales.bytes(layout, most * (1 + layer), is_glance=True)
            if not most < size <= most * (1 + layer):
                return size <= most
        return False
