"""The branch-and-bound search, and the layout that a recipe with `parallelism.auto` gets.

Which layout a recipe with `parallelism.auto` gets: the one that it has, or else the best one.

Branch and bound. Outlines are taken up in the order of the best time that they could reach.

What to say when no layout passes the rules.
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
from kubetron.planning.memory.fit import room_in
from kubetron.planning.search.evaluate import Drafts, LayoutFilter, LayoutScorer, needed_bytes
from kubetron.planning.search.layout import AUTO, NAMES, Layout, path_of, pinned_in, summary
from kubetron.planning.search.space import Reach, Rung, SearchSpace, is_within, reach_of
from kubetron.planning.time import estimate_step
from kubetron.recipe.base import Json
from kubetron.recipe.defaults import History
from kubetron.recipe.problems import Problem
from kubetron.recipe.resolve import Basis, resolve
from kubetron.recipe.schema.spec import Recipe
from kubetron.rules import check

MOST_OUTLINES = 20_000
CLEARLY_FASTER = 0.9
CUT_SHORT = Problem(
    AUTO,
    "there were too many layouts to weigh them all, so a faster one may exist",
    "narrow the search with training.microBatchSize, parallelism.tensor or parallelism.expert",
    is_warning=True,
)

KEPT = 5
# The bounds are taken at one split, which another can beat by a little.
TIME_SLACK = 0.99
SMALLEST_TRIED = 48
# Shares of the allowed work: for listing outlines, for runners-up, and for each last resort.
LISTING_ENDS, RUNNERS_UP_END, LAST_RESORT = 0.4, 0.35, 0.1

SAMPLES = 8


@dataclass(frozen=True)
class LayoutChoice:
    layout: Layout
    runners_up: tuple[Layout, ...] = ()
    problems: tuple[Problem, ...] = ()
    is_last_resort: bool = False
    """No layout fits with room to spare, and this one needs the least."""

    def explained(self, shortage: Problem, recipe: Recipe) -> Problem:
        if not self.is_last_resort:
            return shortage
        failure = f"{AUTO} found no layout of {recipe.resources.devices} devices with room to spare"
        return replace(shortage, message=f"{failure}; in the smallest, {summary(recipe)}, {shortage.message}")


def choose(
    recipe: Recipe, spec: Json, basis: Basis, history: History, node_labels: Sequence[Mapping[str, str]]
) -> LayoutChoice:
    """`recipe` is `spec` as resolved, with its preset's layout."""
    hardware, reach = likeliest_gpu(recipe, node_labels), reach_of(recipe, basis.levels, node_labels)
    gpu, room = hardware.model, room_in(hardware.bytes)
    question = json.dumps([spec | {"suspend": False}, basis.to_json()], sort_keys=True)
    before = history.launched or history.stored
    if before is None or not before.parallelism.auto:
        return _search(question, gpu, room, reach)
    kept, drafts = Layout.of(before), Drafts(spec, basis)
    if kept.with_values_of(Layout.of(recipe), pinned_in(spec)) != kept:  # the edit is about the layout
        return _search(question, gpu, room, reach)
    if drafts.passes(kept) and _can_stay(before, drafts.recipe(kept), room, reach):
        if _workload(before) == _workload(recipe):
            return LayoutChoice(kept)
        best = drafts.recipe(_search(question, gpu, room, reach).layout)
        return LayoutChoice(kept, problems=tuple(_missed_gain(drafts.recipe(kept), best, gpu)))
    choice = _search(question, gpu, room, reach)
    if choice.layout == kept:
        return choice
    message = (
        f"the edit rules out {summary(before)}, so the run moves to {summary(drafts.recipe(choice.layout))}"
    )
    notice = Problem(AUTO, message, "its checkpoint is resharded as it loads", is_warning=True)
    return replace(choice, problems=(*choice.problems, notice))


def _can_stay(before: Recipe, after: Recipe, room: float, reach: Reach) -> bool:
    """Only what the edit changed is judged, so new labels or a new release's arithmetic move nothing."""
    resources = after.resources
    has_same_limits = before.scheduling == after.scheduling and before.resources == resources
    if not (has_same_limits or is_within(reach, Grid.of(after), resources.devices_per_node)):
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
def _search(question: str, gpu: str, room: float, reach: Reach) -> LayoutChoice:
    spec, stored_basis = json.loads(question)
    basis = Basis.model_validate(stored_basis)
    recipe, drafts = resolve(spec, basis, folder="search"), Drafts(spec, basis)
    space, scales = SearchSpace(recipe, pinned_in(spec), reach), LayoutScorer(drafts, recipe, gpu)
    outlines = list(islice(space.outlines(), MOST_OUTLINES))
    if not recipe.resources.on_gpu:  # the time model knows only GPUs
        outlines.sort(key=lambda outline: _strangeness(outline, space.given))
    plain = (layout for outline in outlines for layout in space.variants(outline, space.ladders[0][0]))
    # The estimates mean nothing for a model that the rules refuse, so one layout must pass first.
    first = next((layout for layout in plain if scales.share_spent >= 1 or scales.passes(layout)), None)
    if first is None or not drafts.passes(first):
        layout, problems = refusal(space, outlines, drafts)
        return LayoutChoice(layout, problems=problems)
    if not recipe.resources.on_gpu:
        return LayoutChoice(first)
    search = LayoutSearch(space, scales, room)
    layouts = [candidate.layout for candidate in search.fastest(outlines)]
    doubts = (CUT_SHORT,) if search.is_cut_short or len(outlines) == MOST_OUTLINES else ()
    if layouts:
        return LayoutChoice(layouts[0], tuple(layouts[1:]), doubts)
    return LayoutChoice(search.smallest(outlines) or first, problems=doubts, is_last_resort=True)


def _strangeness(outline: Layout, given: Layout) -> tuple[int, ...]:
    """Data parallelism as far as the batch allows, with the recipe's own micro-batch or the next smaller."""
    replica, size = outline.tensor * outline.context * outline.pipeline, outline.micro_batch_size
    experts = outline.expert * outline.expert_tensor
    return replica, outline.pipeline, outline.context, experts, size > given.micro_batch_size, -size


@dataclass(frozen=True)
class Candidate:
    layout: Layout
    seconds: float


class LayoutSearch:
    def __init__(self, space: SearchSpace, scales: LayoutScorer, room: float) -> None:
        self._space, self._scales, self._room = space, scales, room
        self._agenda: list[tuple[float, int, Callable[[], None]]] = []
        self._turns = count()
        self._best: dict[Layout, Candidate] = {}
        self._ranked: list[Candidate] = []
        self.is_cut_short = False
        """The work ran out while a faster layout was still possible."""
        self._sieve = LayoutFilter(space, scales, room)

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


def refusal(
    space: SearchSpace, outlines: Sequence[Layout], drafts: Drafts
) -> tuple[Layout, tuple[Problem, ...]]:
    """A layout whose errors the rules can explain without blaming a size that the user left open."""
    chosen = {path_of(name) for name in NAMES if name not in space.pinned}
    samples = outlines[:: len(outlines) // SAMPLES + 1]
    layouts = [next(space.variants(outline, space.ladders[0][0])) for outline in samples]
    errors = {
        each: {error for error in check(drafts.recipe(each)) if not error.is_warning} for each in layouts
    }
    fair = [each for each in layouts if not any(error.field in chosen for error in errors[each])]
    plain = Layout().with_values_of(space.given, space.pinned)
    layout = min(fair, key=lambda each: len(errors[each]), default=plain)
    if fair and set.intersection(*errors.values()):  # no layout is to blame
        return layout, ()
    given = [path_of(name) for name in NAMES if name in space.pinned]
    given += ["scheduling.keepWithin"] * bool(space.reach)
    batch, devices = space.recipe.training.global_batch_size, space.recipe.resources.devices
    message = f"no layout shares this model and a batch of {batch} over {devices} device{'s' * (devices > 1)}"
    fix = "change resources.nodes or training.globalBatchSize"
    if given:
        message, fix = f"{message} with the given {', '.join(given)}", f"leave more to the search, or {fix}"
    return layout, (Problem(AUTO, message, fix),)
