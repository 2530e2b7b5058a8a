"""Tells cheaply which outlines the rules refuse, and which cannot fit, before any is timed."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from kubetron.planning.search.layout import Layout
from kubetron.planning.search.scales import Scales
from kubetron.planning.search.space import Rung, Space

MEMORY_SLACK = 1.05  # a glance is at one split and without interleaving, which others can beat by a little


class Sieve:
    def __init__(self, space: Space, scales: Scales, room: float) -> None:
        self._space, self._scales, self._most = space, scales, room * MEMORY_SLACK
        self._passed: dict[tuple[Layout, int], bool] = {}
        self._fitting: defaultdict[tuple[Layout, str], dict[int, bool]] = defaultdict(dict)

    def runnable(self, outline: Layout, rung: Rung) -> Iterator[Layout]:
        """The estimates need sizes that pass the rules. What is recomputed is checked last of all."""
        for layout in self._space.variants(outline, rung):
            if (key := (outline, layout.virtual_pipeline)) not in self._passed:
                self._passed[key] = self._scales.passes(replace(layout, recompute=outline.recompute))
            if self._passed[key]:
                yield layout

    def may_fit(self, outline: Layout, rung: Rung) -> bool:
        """A larger micro-batch never needs less, so one answer settles others."""
        size = outline.micro_batch_size
        known = self._fitting[replace(outline, micro_batch_size=1), repr(rung)]
        for other, fits in known.items():
            if (other >= size) if fits else (other <= size):
                return fits
        layouts = list(islice(self.runnable(outline, rung), 2))
        return bool(layouts) and known.setdefault(size, self._is_small_enough(layouts))

    def _is_small_enough(self, splits: list[Layout]) -> bool:
        """Interleaving keeps more micro-batches in flight. Another split saves a rank about one layer."""
        hopeless = self._most * (1 + splits[0].pipeline / self._space.recipe.model.layers)
        for layout in splits:
            size = self._scales.bytes(layout, hopeless, is_glance=True)
            if not self._most < size <= hopeless:
                return size <= self._most
        return False
