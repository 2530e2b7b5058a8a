"""Which layout a recipe with `parallelism.auto` gets: the one that it has, or else the best one."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice

from kubetron.parallelism.grid import Grid
from kubetron.planning.hardware import likeliest_gpu
from kubetron.planning.memory.estimate import memory_by_rank, peak_bytes
from kubetron.planning.memory.verdict import room_in
from kubetron.planning.search.drafts import Drafts
from kubetron.planning.search.fastest import Search
from kubetron.planning.search.layout import AUTO, NAMES, Layout, path_of, pinned_in, summary
from kubetron.planning.search.reach import Reach, is_within, reach_of
from kubetron.planning.search.refusal import refusal
from kubetron.planning.search.scales import Scales, needed_bytes
from kubetron.planning.search.space import Space
from kubetron.planning.time import estimate_step
from kubetron.recipe.base import Json
from kubetron.recipe.defaults import History
from kubetron.recipe.problems import Problem
from kubetron.recipe.resolve import Basis, resolve
from kubetron.recipe.schema.spec import Recipe

MOST_OUTLINES = 20_000
CLEARLY_FASTER = 0.9
CUT_SHORT = Problem(
    AUTO,
    "there were too many layouts to weigh them all, so a faster one may exist",
    "narrow the search with training.microBatchSize, parallelism.tensor or parallelism.expert",
    is_warning=True,
)


@dataclass(frozen=True)
class Choice:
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
) -> Choice:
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
            return Choice(kept)
        best = drafts.recipe(_search(question, gpu, room, reach).layout)
        return Choice(kept, problems=tuple(_missed_gain(drafts.recipe(kept), best, gpu)))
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
def _search(question: str, gpu: str, room: float, reach: Reach) -> Choice:
    spec, stored_basis = json.loads(question)
    basis = Basis.model_validate(stored_basis)
    recipe, drafts = resolve(spec, basis, folder="search"), Drafts(spec, basis)
    space, scales = Space(recipe, pinned_in(spec), reach), Scales(drafts, recipe, gpu)
    outlines = list(islice(space.outlines(), MOST_OUTLINES))
    if not recipe.resources.on_gpu:  # the time model knows only GPUs
        outlines.sort(key=lambda outline: _strangeness(outline, space.given))
    plain = (layout for outline in outlines for layout in space.variants(outline, space.ladders[0][0]))
    # The estimates mean nothing for a model that the rules refuse, so one layout must pass first.
    first = next((layout for layout in plain if scales.share_spent >= 1 or scales.passes(layout)), None)
    if first is None or not drafts.passes(first):
        layout, problems = refusal(space, outlines, drafts)
        return Choice(layout, problems=problems)
    if not recipe.resources.on_gpu:
        return Choice(first)
    search = Search(space, scales, room)
    layouts = [candidate.layout for candidate in search.fastest(outlines)]
    doubts = (CUT_SHORT,) if search.is_cut_short or len(outlines) == MOST_OUTLINES else ()
    if layouts:
        return Choice(layouts[0], tuple(layouts[1:]), doubts)
    return Choice(search.smallest(outlines) or first, problems=doubts, is_last_resort=True)


def _strangeness(outline: Layout, given: Layout) -> tuple[int, ...]:
    """Data parallelism as far as the batch allows, with the recipe's own micro-batch or the next smaller."""
    replica, size = outline.tensor * outline.context * outline.pipeline, outline.micro_batch_size
    experts = outline.expert * outline.expert_tensor
    return replica, outline.pipeline, outline.context, experts, size > given.micro_batch_size, -size
