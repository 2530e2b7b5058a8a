"""Checks, prunes and scores candidate layouts, quickly enough to try thousands.

The work is counted, and no clock is read, so that the result never varies.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from kubetron.planning.memory.estimate import Memory, memory_of_ranks
from kubetron.planning.memory.overhead import with_nccl
from kubetron.planning.memory.shapes import Shapes
from kubetron.planning.memory.state import gradient_width, optimizer_width
from kubetron.planning.parameters import expert_parameters, total_parameters
from kubetron.planning.search.layout import NO_RECOMPUTE, Layout
from kubetron.planning.search.space import RecomputeLevel, SearchSpace
from kubetron.planning.time import StepTime, WorkCache, estimate_step, pass_seconds
from kubetron.recipe.base import Json
from kubetron.recipe.limits import count_values
from kubetron.recipe.merge import merge
from kubetron.recipe.resolve import Basis, resolve
from kubetron.recipe.schema.spec import Recipe
from kubetron.rules import RULES

USUAL_VALUES = 300

MAX_WORK = 12_000  # in estimates of a small model
UNEVEN_ROUTING = 0.2  # what a busy expert rank is allowed beyond an even share of the tokens

MEMORY_SLACK = 1.05  # a rough estimate has one split and no interleaving, which others can beat a little


def spec_with(spec: Json, layout: Layout) -> Json:
    """The user's spec with that layout written into it."""
    return merge(spec, layout.as_spec())


class LayoutResolver:
    """Gives the user's recipe in any layout, and checks it against the rules."""

    def __init__(self, spec: Json, basis: Basis) -> None:
        self._spec, self._basis = spec, basis
        self._resolved: dict[tuple[bool, ...], Recipe] = {}
        self._rules = list(RULES)
        self.effort = 0.5 + (count_values(spec) + count_values(basis.profile)) / USUAL_VALUES
        """The work of a check, which reads every source and variable, against an estimate."""

    def recipe(self, layout: Layout) -> Recipe:
        """The recipe in that layout.

        A preset's options for speed follow only whether each dimension is on and whether experts are
        recomputed, so few need resolving.
        """
        kind: tuple[bool, ...] = (
            layout.sequence,
            layout.pipeline > 1,
            layout.virtual_pipeline > 1,
            layout.expert > 1,
        )
        kind += (layout.expert > 1 and layout.recompute.repeats_experts,)
        if kind not in self._resolved:
            self._resolved[kind] = resolve(spec_with(self._spec, layout), self._basis, folder="draft")
        return layout.laid_over(self._resolved[kind])

    def passes(self, layout: Layout) -> bool:
        recipe = self.recipe(layout)
        for place, rule in enumerate(self._rules):
            if not all(problem.is_warning for problem in rule(recipe)):
                self._rules.insert(0, self._rules.pop(place))  # it is likely to refuse the next one too
                return False
        return True


def needed_bytes(recipe: Recipe, memory: Memory) -> float:
    """A rank's peak, with room for NCCL and for uneven routing."""
    is_uneven = recipe.parallelism.expert > 1 and not recipe.model.moe.capacity_factor
    return with_nccl(recipe, memory.total + UNEVEN_ROUTING * memory.experts * is_uneven)


class LayoutScorer:
    """Estimates the time and memory of layouts, and counts the work that this takes."""

    def __init__(self, resolver: LayoutResolver, recipe: Recipe, gpu: str) -> None:
        self._resolver, self._gpu, self._layers = resolver, gpu, recipe.model.layers
        moe, total = recipe.model.moe, total_parameters(recipe)
        self._routed = (self._layers - moe.dense_layers) * moe.experts * expert_parameters(recipe.model)
        self._shared = total - self._routed
        shapes = Shapes(recipe)
        self._width = (shapes.width + gradient_width(shapes) * (not recipe.peft.is_on)) * (
            not shapes.sizes.fsdp
        )
        self._optimizer_bytes = total * optimizer_width(shapes) * (not recipe.peft.is_on)
        self._batch, self._devices = recipe.training.global_batch_size, recipe.resources.devices
        self._pass_seconds: dict[tuple[int, ...], float] = {}
        self._work_cache: WorkCache = {}
        self.work = 0.0

    @property
    def share_spent(self) -> float:
        return self.work / MAX_WORK

    def passes(self, layout: Layout) -> bool:
        passes = self._resolver.passes(layout)
        self.work += self._resolver.effort * (1 if passes else 0.2)
        return passes

    def time(self, layout: Layout) -> StepTime:
        self.work += self._size(layout)
        return estimate_step(self._resolver.recipe(layout), self._gpu, work_cache=self._work_cache)

    def overlaps_experts(self, layout: Layout) -> bool:
        return layout.expert > 1 and bool(self._resolver.recipe(layout).communication.expert_overlap)

    def balanced_seconds(self, outline: Layout, chunks: int) -> float:
        """A step's time with even stages and no update. One estimate serves every pipeline."""
        ranks, replica = outline.pipeline, outline.tensor * outline.context
        key = (replica, outline.tensor, outline.expert, outline.expert_tensor, outline.micro_batch_size)
        if key not in self._pass_seconds:
            self.work += 1
            whole = replace(
                outline, pipeline=1, virtual_pipeline=1, pipeline_layout="auto", recompute=NO_RECOMPUTE
            )
            self._pass_seconds[key] = pass_seconds(self._resolver.recipe(whole), self._gpu, self._work_cache)
        passes = self._batch * replica / (outline.micro_batch_size * self._devices)
        return self._pass_seconds[key] * (passes + (ranks - 1) / (ranks * chunks))

    def least_bytes(self, layout: Layout) -> float:
        """The mean rank's state, which rules out most layouts of a large model at no cost."""
        held = self._shared / layout.tensor + self._routed / (layout.expert * layout.expert_tensor)
        return self._width * held / layout.pipeline + self._optimizer_bytes / self._devices

    def bytes(self, layout: Layout, most: float, *, is_rough: bool = False) -> float:
        """The worst rank's bytes, or those of the first rank found to need more than `most`."""
        recipe, last, worst = self._resolver.recipe(layout), layout.pipeline - 1, 0.0
        likeliest = [0, min(1, last), last]
        ranks = dict.fromkeys(likeliest[:2] if is_rough else [*likeliest, *range(last)])
        self.work += 1
        for memory in memory_of_ranks(recipe, ranks):
            self.work += self._size(layout) / 3
            if (worst := max(worst, needed_bytes(recipe, memory))) > most:
                break
        return worst

    def _size(self, layout: Layout) -> float:
        return 1 + layout.pipeline * layout.virtual_pipeline / 64 + self._layers / 256


class LayoutFilter:
    """Tells cheaply which layouts the rules refuse, and which cannot fit, before any is timed."""

    def __init__(self, space: SearchSpace, scorer: LayoutScorer, room: float) -> None:
        self._space, self._scorer, self._most = space, scorer, room * MEMORY_SLACK
        self._passed: dict[tuple[Layout, int], bool] = {}
        self._fitting: defaultdict[tuple[Layout, str], dict[int, bool]] = defaultdict(dict)

    def runnable(self, outline: Layout, level: RecomputeLevel) -> Iterator[Layout]:
        """The variants whose sizes pass the rules, as the estimates need. Recomputation is checked later."""
        for layout in self._space.variants(outline, level):
            if (key := (outline, layout.virtual_pipeline)) not in self._passed:
                self._passed[key] = self._scorer.passes(replace(layout, recompute=outline.recompute))
            if self._passed[key]:
                yield layout

    def may_fit(self, outline: Layout, level: RecomputeLevel) -> bool:
        """Whether some variant may fit. A larger micro-batch never needs less, which settles others too."""
        size = outline.micro_batch_size
        known = self._fitting[replace(outline, micro_batch_size=1), repr(level)]
        for other, fits in known.items():
            if (other >= size) if fits else (other <= size):
                return fits
        layouts = list(islice(self.runnable(outline, level), 2))
        return bool(layouts) and known.setdefault(size, self._is_small_enough(layouts))

    def _is_small_enough(self, splits: list[Layout]) -> bool:
        """Interleaving keeps more micro-batches in flight. Another split saves a rank about one layer."""
        too_large = self._most * (1 + splits[0].pipeline / self._space.recipe.model.layers)
        for layout in splits:
            size = self._scorer.bytes(layout, too_large, is_rough=True)
            if not self._most < size <= too_large:
                return size <= self._most
        return False
