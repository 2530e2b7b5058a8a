"""The layout that a recipe with `parallelism.auto` gets: the one that it has, or else the fastest that fits.

The search is branch and bound. Outlines (see space.py) are taken up in the order of the best time that they
could reach, and each recomputes no more than it must to fit.
"""

import heapq
import json
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import count, islice
from math import inf

from kubetron.parallelism.grid import Grid
from kubetron.planning.hardware import likeliest_gpu
from kubetron.planning.memory.estimate import memory_by_rank, peak_bytes
from kubetron.planning.memory.overhead import room_in
from kubetron.planning.search.evaluate import LayoutFilter, LayoutResolver, LayoutScorer, needed_bytes
from kubetron.planning.search.layout import AUTO, NAMES, Layout, path_of, pinned_in, summary
from kubetron.planning.search.space import PodLimits, RecomputeLevel, SearchSpace, is_within, pod_limits_of
from kubetron.planning.time import estimate_step
from kubetron.recipe.base import Json
from kubetron.recipe.defaults import History, is_set
from kubetron.recipe.problems import Problem
from kubetron.recipe.resolve import Basis, resolve
from kubetron.recipe.schema.spec import Recipe
from kubetron.rules import check

MAX_OUTLINES = 20_000
CLEARLY_FASTER = 0.9  # the share of the time below which a launched run is told of another layout
CUT_SHORT = Problem(
    AUTO,
    "there were too many layouts to weigh them all, so a faster one may exist",
    "narrow the search with training.microBatchSize, parallelism.tensor or parallelism.expert",
    is_warning=True,
)

KEPT_LAYOUTS = 5
# The bounds are taken at one split, which another can beat by a little.
TIME_SLACK = 0.99
SMALLEST_TRIED = 48  # the outlines whose memory is estimated when none fits
# Shares of the allowed work: for listing outlines, for runners-up, and for each last resort.
LISTING_ENDS, RUNNERS_UP_END, LAST_RESORT = 0.4, 0.35, 0.1
REFUSAL_SAMPLES = 8


@dataclass(frozen=True)
class LayoutChoice:
    """The chosen layout, the next fastest ones, and what to tell the user about the choice."""

    layout: Layout
    runners_up: tuple[Layout, ...] = ()
    problems: tuple[Problem, ...] = ()
    is_last_resort: bool = False
    """Whether no layout fits with room to spare, and this one needs the least."""

    def explained(self, shortage: Problem, recipe: Recipe) -> Problem:
        """A problem of memory, which for a last resort also says that the search found nothing better."""
        if not self.is_last_resort:
            return shortage
        failure = f"{AUTO} found no layout of {recipe.resources.devices} devices with room to spare"
        return replace(shortage, message=f"{failure}; in the smallest, {summary(recipe)}, {shortage.message}")


def choose(
    recipe: Recipe, spec: Json, basis: Basis, history: History, node_labels: Sequence[Mapping[str, str]]
) -> LayoutChoice:
    """Keeps the run's layout or searches for one. `recipe` is `spec` resolved with its preset's layout."""
    hardware, pod_limits = (
        likeliest_gpu(recipe, node_labels),
        pod_limits_of(recipe, basis.levels, node_labels),
    )
    gpu, room = hardware.model, room_in(hardware.bytes)
    question = json.dumps([spec | {"suspend": False}, basis.to_json()], sort_keys=True)
    before = history.launched or history.stored
    if before is None or not before.parallelism.auto:
        return _search(question, gpu, room, pod_limits)
    kept, resolver = Layout.of(before), LayoutResolver(spec, basis)
    if kept.with_values_of(Layout.of(recipe), pinned_in(spec)) != kept:  # the edit is about the layout
        return _search(question, gpu, room, pod_limits)
    if resolver.passes(kept) and _can_stay(before, resolver.recipe(kept), room, pod_limits):
        if _workload(before) == _workload(recipe):
            return LayoutChoice(kept)
        best = resolver.recipe(_search(question, gpu, room, pod_limits).layout)
        return LayoutChoice(kept, problems=tuple(_missed_gain(resolver.recipe(kept), best, gpu)))
    choice = _search(question, gpu, room, pod_limits)
    if choice.layout == kept:
        return choice
    message = (
        f"the edit rules out {summary(before)}, so the run moves to {summary(resolver.recipe(choice.layout))}"
    )
    notice = Problem(AUTO, message, "its checkpoint is resharded as it loads", is_warning=True)
    return replace(choice, problems=(*choice.problems, notice))


def _can_stay(before: Recipe, after: Recipe, room: float, pod_limits: PodLimits) -> bool:
    """Only what the edit changed is judged, so new labels or a new release's arithmetic move nothing."""
    resources = after.resources
    has_same_limits = before.scheduling == after.scheduling and before.resources == resources
    if not (has_same_limits or is_within(pod_limits, Grid.of(after), resources.devices_per_node)):
        return False
    if not resources.on_gpu:
        return True
    if before.resources.device == resources.device and peak_bytes(after) <= peak_bytes(before):
        return True
    return all(needed_bytes(after, memory) <= room for memory in memory_by_rank(after))


def _workload(recipe: Recipe) -> tuple[object, ...]:
    training = recipe.training
    return recipe.resources, training.global_batch_size, training.sequence_length, training.precision


def _missed_gain(kept: Recipe, best: Recipe, gpu: str) -> Iterator[Problem]:
    if not kept.resources.on_gpu:
        return
    ratio = estimate_step(best, gpu).seconds / estimate_step(kept, gpu).seconds
    if ratio < CLEARLY_FASTER:
        old, new = Layout.of(kept), Layout.of(best)
        name = next(name for name in NAMES if getattr(old, name) != getattr(new, name))
        section, field = path_of(name).split(".")
        value = new.as_spec()[section][field]
        message = (
            f"the run keeps {summary(kept)}, though {summary(best)} would take {1 - ratio:.0%} less time"
        )
        yield Problem(AUTO, message, f"to move, set {path_of(name)}: {json.dumps(value)}", is_warning=True)


@lru_cache(maxsize=32)  # the controller asks again at each pass over a recipe that is refused or suspended
def _search(question: str, gpu: str, room: float, pod_limits: PodLimits) -> LayoutChoice:
    spec, stored_basis = json.loads(question)
    basis = Basis.model_validate(stored_basis)
    recipe, resolver = resolve(spec, basis, folder="search"), LayoutResolver(spec, basis)
    must_overlap = is_set(spec, "communication.expertOverlap") and bool(recipe.communication.expert_overlap)
    space = SearchSpace(recipe, pinned_in(spec), pod_limits, must_overlap)
    scorer = LayoutScorer(resolver, recipe, gpu)
    outlines = list(islice(space.outlines(), MAX_OUTLINES))
    if not recipe.resources.on_gpu:  # the time model knows only GPUs
        outlines.sort(key=lambda outline: _cpu_preference(outline, space.given))
    plain = (
        layout for outline in outlines for layout in space.variants(outline, space.recompute_levels[0][0])
    )
    # The estimates mean nothing for a model that the rules refuse, so one layout must pass first.
    first = next((layout for layout in plain if scorer.share_spent >= 1 or scorer.passes(layout)), None)
    if first is None or not resolver.passes(first):
        layout, problems = _refusal(space, outlines, resolver)
        return LayoutChoice(layout, problems=problems)
    if not recipe.resources.on_gpu:
        return LayoutChoice(first)
    search = _LayoutSearch(space, scorer, room)
    layouts = [candidate.layout for candidate in search.fastest(outlines)]
    doubts = (CUT_SHORT,) if search.is_cut_short or len(outlines) == MAX_OUTLINES else ()
    if layouts:
        return LayoutChoice(layouts[0], tuple(layouts[1:]), doubts)
    return LayoutChoice(search.smallest(outlines) or first, problems=doubts, is_last_resort=True)


def _cpu_preference(outline: Layout, given: Layout) -> tuple[int, ...]:
    """Orders outlines for the CPU: data parallelism first, at the given micro-batch or a smaller."""
    replica, size = outline.tensor * outline.context * outline.pipeline, outline.micro_batch_size
    experts = outline.expert * outline.expert_tensor
    return replica, outline.pipeline, outline.context, experts, size > given.micro_batch_size, -size


@dataclass(frozen=True)
class _Candidate:
    """A layout with its predicted step time."""

    layout: Layout
    seconds: float


class _LayoutSearch:
    """A branch-and-bound search over outlines, whose queue is ordered by a lower bound on the time."""

    def __init__(self, space: SearchSpace, scorer: LayoutScorer, room: float) -> None:
        self._space, self._scorer, self._room = space, scorer, room
        self._queue: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()
        self._best: dict[Layout, _Candidate] = {}
        self._ranked: list[_Candidate] = []
        self.is_cut_short = False
        """Whether the work ran out while a faster layout was still possible."""
        self._filter = LayoutFilter(space, scorer, room)

    def fastest(self, outlines: Sequence[Layout]) -> list[_Candidate]:
        """The best few that pass the rules and fit, no two with the same parallel sizes."""
        scorer, bounds = self._scorer, {}
        for outline in (outline for outline in outlines if scorer.least_bytes(outline) <= self._room):
            if scorer.share_spent >= LISTING_ENDS:
                self.is_cut_short = True
                break
            bounds[outline] = scorer.balanced_seconds(outline, self._space.chunk_counts(outline)[-1])
            self._add(bounds[outline] * TIME_SLACK, partial(self._tighten, outline))
        while self._queue and self._queue[0][0] < self._time_to_beat():
            if scorer.share_spent >= 1:
                self.is_cut_short = True
                self._settle_for_any(sorted(bounds, key=lambda o: (o.micro_batch_size, bounds[o])))
                break
            heapq.heappop(self._queue)[-1]()
        return self._ranked[:KEPT_LAYOUTS]

    def smallest(self, outlines: Sequence[Layout]) -> Layout | None:
        """For when none fits: about the least memory that these devices allow."""
        scorer, least, found = self._scorer, inf, None
        end, tried = scorer.share_spent + LAST_RESORT, 0
        for outline in sorted(outlines, key=lambda o: (o.micro_batch_size, scorer.least_bytes(o), -o.tensor)):
            if tried == SMALLEST_TRIED or scorer.share_spent > end:
                break
            levels = (level for series in self._space.recompute_levels[::-1] for level in series[::-1])
            layouts = (
                layout for level in levels for layout in islice(self._filter.runnable(outline, level), 1)
            )
            if layout := next(filter(scorer.passes, layouts), None):
                tried += 1
                if (size := scorer.bytes(layout, least)) < least:
                    least, found = size, layout
        return found

    def _time_to_beat(self) -> float:
        """The time of the last runner-up, and once work is short, that of the winner."""
        place = KEPT_LAYOUTS if self._scorer.share_spent < RUNNERS_UP_END else 1
        return self._ranked[place - 1].seconds if len(self._ranked) >= place else inf

    def _settle_for_any(self, outlines: Sequence[Layout]) -> None:
        """Takes the first outline that fits with everything recomputed, if none has been found.

        That costs about a third more time, and the smallest layout many times as much.
        """
        end, level = self._scorer.share_spent + LAST_RESORT, self._space.recompute_levels[-1][-1]
        for outline in outlines:
            if self._ranked or self._scorer.share_spent > end:
                return
            if self._filter.may_fit(outline, level):
                self._is_settled_by(outline, level)

    def _add(self, bound: float, task: Callable[[], None]) -> None:
        heapq.heappush(self._queue, (bound, next(self._order), task))

    def _tighten(self, outline: Layout) -> None:
        """Queues the outline again under a tighter bound, if it passes the rules."""
        first = self._space.recompute_levels[0][0]
        if any(self._filter.runnable(outline, first)):
            self._add(self._lower_bound(outline, first), partial(self._try_outline, outline))

    def _try_outline(self, outline: Layout) -> None:
        """Tries an outline without recomputation, and queues its other levels if they may do better."""
        (first, *rest), *others = recompute_levels = self._space.recompute_levels
        if self._filter.may_fit(outline, first) and self._is_settled_by(outline, first):
            return
        if self._filter.may_fit(outline, recompute_levels[-1][-1]):
            for remaining in (rest, *others):
                self._queue_level(outline, remaining)

    def _queue_level(self, outline: Layout, remaining: list[RecomputeLevel]) -> None:
        """Queues the first of these levels that may fit."""
        if remaining := remaining[bisect_left(remaining, True, key=partial(self._filter.may_fit, outline)) :]:
            self._add(self._lower_bound(outline, remaining[0]), partial(self._try_level, outline, remaining))

    def _try_level(self, outline: Layout, remaining: list[RecomputeLevel]) -> None:
        """Tries the first of these levels, and queues the rest if they may do better."""
        if not self._is_settled_by(outline, remaining[0]):
            self._queue_level(outline, remaining[1:])

    def _is_settled_by(self, outline: Layout, level: RecomputeLevel) -> bool:
        """Records the best variant. It is true if recomputing more could not give a faster one."""
        scorer, sizes = self._scorer, replace(outline, micro_batch_size=1)
        to_beat = min(self._time_to_beat(), self._best[sizes].seconds if sizes in self._best else inf)
        timed = [
            _Candidate(each, scorer.time(each).seconds) for each in self._filter.runnable(outline, level)
        ]
        for place, candidate in enumerate(sorted(timed, key=lambda candidate: candidate.seconds)):
            if candidate.seconds >= to_beat:
                return place == 0
            if scorer.bytes(candidate.layout, self._room) <= self._room and scorer.passes(candidate.layout):
                self._best[sizes] = candidate
                self._ranked = sorted(self._best.values(), key=lambda candidate: candidate.seconds)
                return place == 0
        return False

    def _lower_bound(self, outline: Layout, level: RecomputeLevel) -> float:
        """A lower bound on the time of an outline's variants at that level.

        Interleaving shrinks the bubble and hides traffic, and leaves the busiest rank's work as it is.
        """
        space, counts = self._space, self._space.chunk_counts(outline)
        fewest, most = counts[0], counts[-1]
        layout = space.completed(outline, level, fewest, space.splits(outline, fewest)[-1])
        time = self._scorer.time(layout)
        hidden = time.parts["dataTraffic"] + time.parts["pipelineTraffic"] / 2 if most > fewest else 0
        if most > fewest == 1 and self._scorer.overlaps_experts(replace(layout, virtual_pipeline=most)):
            hidden += time.parts["expertTraffic"]
        saved = hidden + time.parts["bubble"] * (1 - fewest / most)
        bound = time.seconds * (1 - saved / (time.seconds - time.parts["stragglers"]))
        return bound * TIME_SLACK if outline.pipeline > 1 else bound


def _refusal(
    space: SearchSpace, outlines: Sequence[Layout], resolver: LayoutResolver
) -> tuple[Layout, tuple[Problem, ...]]:
    """A layout whose errors the rules can explain without blaming a size that the user left open."""
    chosen = {path_of(name) for name in NAMES if name not in space.pinned}
    samples = outlines[:: len(outlines) // REFUSAL_SAMPLES + 1]
    layouts = [next(space.variants(outline, space.recompute_levels[0][0])) for outline in samples]
    errors = {
        each: {error for error in check(resolver.recipe(each)) if not error.is_warning} for each in layouts
    }
    fair = [each for each in layouts if not any(error.field in chosen for error in errors[each])]
    plain = Layout().with_values_of(space.given, space.pinned)
    layout = min(fair, key=lambda each: len(errors[each]), default=plain)
    if fair and set.intersection(*errors.values()):  # no layout is to blame
        return layout, ()
    given = [path_of(name) for name in NAMES if name in space.pinned]
    if space.pod_limits:
        given.append("scheduling.keepWithin")
    batch, devices = space.recipe.training.global_batch_size, space.recipe.resources.devices
    noun = "devices" if devices > 1 else "device"
    message = f"no layout shares this model and a batch of {batch} over {devices} {noun}"
    fix = "change resources.nodes or training.globalBatchSize"
    if given:
        message, fix = f"{message} with the given {', '.join(given)}", f"leave more to the search, or {fix}"
    return layout, (Problem(AUTO, message, fix),)
