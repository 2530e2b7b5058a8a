"""What a user did not set follows what they did.

Each function here proposes values. A proposal stands only where the user's own spec is silent, so what
they wrote is never changed: if it cannot run, a rule says so.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from kubetron.recipe import layout_string
from kubetron.recipe.section import Json
from kubetron.recipe.spec import Recipe
from kubetron.recipe.validation import validate

type Proposals = Iterator[tuple[str, Any]]


@dataclass(frozen=True)
class History:
    """What a run has done so far."""

    launched: Recipe | None = None
    decay_steps: int | None = None
    """Of the schedule that its checkpoints were trained with."""


NO_HISTORY = History()


def follow(recipe: Recipe, spec: Json, *, folder: str, history: History) -> Recipe:
    for propose in (_pipeline_layout, _parallelism, _communication, _evaluation):
        recipe = _with(
            recipe, ((path, value) for path, value in propose(recipe, spec) if not is_set(spec, path))
        )
    recipe = _with(recipe, _schedule(recipe, history))
    return _with(recipe, _blanks(recipe, folder, history))


def is_set(spec: Json, path: str) -> bool:
    section, _, rest = path.partition(".")
    return section in spec and (not rest or is_set(spec[section], rest))


def _with(recipe: Recipe, proposals: Proposals) -> Recipe:
    values = recipe.to_json()
    for path, value in proposals:
        *parents, name = path.split(".")
        section = values
        for parent in parents:
            section = section[parent]
        section[name] = value
    return validate(Recipe, values)


def _pipeline_layout(recipe: Recipe, spec: Json) -> Proposals:
    if any(
        is_set(spec, path) for path in ("parallelism.pipeline", "parallelism.virtualPipeline", "model.layers")
    ):
        yield "parallelism.pipelineLayout", "auto"


def _parallelism(recipe: Recipe, spec: Json) -> Proposals:
    sizes = recipe.parallelism
    if sizes.tensor == 1:
        yield "parallelism.sequence", False
    if sizes.pipeline == 1:
        yield "parallelism.virtualPipeline", 1
    elif sizes.pipeline_layout != "auto":
        with suppress(ValueError):  # a rule explains it
            stages = len(layout_string.expand(sizes.pipeline_layout))
            yield "parallelism.virtualPipeline", max(1, stages // sizes.pipeline)


def _communication(recipe: Recipe, spec: Json) -> Proposals:
    if not (recipe.optimizer.distributed and recipe.communication.overlap_grad_reduce):
        yield "communication.overlapParamGather", False


def _evaluation(recipe: Recipe, spec: Json) -> Proposals:
    if not recipe.data.split[1]:
        yield "evaluation.everySteps", 0


def _schedule(recipe: Recipe, history: History) -> Proposals:
    """Here 0 is how a user says "unset". A run that is extended keeps the decay that it began."""
    schedule = recipe.schedule
    decay_steps = schedule.decay_steps
    if not decay_steps:
        end = recipe.training.steps - schedule.constant_steps
        decay_steps = max(min(end, history.decay_steps or end), schedule.warmup_steps + 1)
        yield "schedule.decaySteps", decay_steps
    if schedule.type == "wsd" and not schedule.cooldown_steps:
        yield "schedule.cooldownSteps", max(1, min(decay_steps // 10, decay_steps - schedule.warmup_steps))


def _blanks(recipe: Recipe, folder: str, history: History) -> Proposals:
    """Fields whose default depends on another field."""
    recompute, storage = recipe.training.recompute, recipe.storage
    if recompute.granularity == "selective":
        yield "training.recompute.modules", recompute.modules or ["core_attn"]
    if recompute.granularity == "full":
        yield "training.recompute.method", recompute.method or "uniform"
        yield "training.recompute.layers", recompute.layers or 1
    if recipe.resources.on_gpu:
        yield "resources.resourceName", recipe.resources.resource_name or "nvidia.com/gpu"
    yield "storage.path", storage.path or folder
    if not storage.claim_name and not storage.access_mode:
        # Most default storage classes have no ReadWriteMany, and one node does not need it.
        mode = "ReadWriteMany" if recipe.resources.nodes > 1 else "ReadWriteOnce"
        yield "storage.accessMode", (history.launched and history.launched.storage.access_mode) or mode
