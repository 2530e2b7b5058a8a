"""How a recipe differs from the one that trained a checkpoint, and whether it may go on from there.

The webhook, the command and the launcher all ask here. `trained` is always a spec as `recorded_spec` gives
it, of this release or an earlier one.
"""

import json
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from pydantic.alias_generators import to_camel

from kubetron.recipe.base import Json, differences
from kubetron.recipe.defaults import History, with_steps
from kubetron.recipe.problems import Problem
from kubetron.recipe.schema.model import SPEED_OPTIONS
from kubetron.recipe.schema.spec import Platform, Recipe
from kubetron.recipe.schema.training import Schedule
from kubetron.report import Record

MAX_LISTED_CHANGES = 8

_NOT_RECORDED = {*Platform.model_fields, "profile", "attempt", "huggingface", "active_deadline_seconds"}
# These change the weights by rounding at most.
_LAYOUT = (
    *("resources", "parallelism", "communication", "megatron.ddp", "optimizer.distributed"),
    *("optimizer.precisionAware", "training.microBatchSize", "training.recompute", "training.kernels"),
    *(f"model.moe.{to_camel(name)}" for name in SPEED_OPTIONS),
)
_LENGTH = ("training.steps", "training.epochs", "training.tokens")
_FOLLOWS_THE_LENGTH = ("schedule.decaySteps", "schedule.cooldownSteps")
_NO_PART_IN_TRAINING = (
    *("preset", "task", "variant", "suspend", "checks", "evaluation", "logging", "checkpoint", "export"),
    *("data.test", "training.gcEverySteps", "training.checkNan", "initFrom.strict"),
)


class Change(Record):
    """One field that differs between two recipes."""

    field: str
    before: Any
    after: Any

    def __str__(self) -> str:
        return f"{self.field} was {_brief(self.before)} and is now {_brief(self.after)}"

    def is_in(self, *fields: str) -> bool:
        return any(f"{self.field}.".startswith(f"{field}.") for field in fields)


def recorded_spec(recipe: Recipe) -> Json:
    """What a checkpoint records of its recipe: all but where it ran, so no value of `env` either."""
    spec = recipe.model_dump(mode="json", by_alias=True, exclude_none=True, exclude=_NOT_RECORDED)
    spec["data"].pop("cache", None)
    return spec


def as_trained(spec: Json, trained: Json) -> Json:
    """`spec` with the sections of `trained` that decide the weights. The rest, such as `export`, stay."""
    return spec | {name: section for name, section in trained.items() if name not in _NO_PART_IN_TRAINING}


def changes_since(trained: Json, recipe: Recipe) -> list[Change]:
    """How `recipe` trains otherwise than `trained` did. Raises ValueError if that is of a later release."""
    # Through the schema, so that a field added since then takes its default.
    before, after = (
        recorded_spec(one) | {"peft": one.peft.to_json() | one.peft.fingerprint()}
        for one in (Recipe.model_validate(trained), recipe)
    )
    found = (Change(field=field, before=old, after=new) for field, old, new in differences(before, after))
    idle = _FOLLOWS_THE_LENGTH if recipe.schedule.type == "constant" else ()
    return [change for change in found if not change.is_in(*_NO_PART_IN_TRAINING, *idle)]


def other_folder(*, on_cluster: bool) -> str:
    """The fix for a run that may not go on in its folder."""
    return "use a new recipe with another storage.path" if on_cluster else "use another --output"


def continuation_problems(
    trained: Json, steps_made: int, recipe: Recipe, steps: int | None, *, on_cluster: bool
) -> Iterator[Problem]:
    """Why `recipe` may not go on from step `steps_made`: some of what it asks for would have no effect.

    `steps` is its last step, or None while only the trainer can say what its `epochs` or `tokens` come to.
    """
    changes = changes_since(trained, recipe)
    afresh = f"to start afresh, {other_folder(on_cluster=on_cluster)}"
    if recipe.checkpoint.copy_to:
        afresh += " and another checkpoint.copyTo"
    length = f"training.{recipe.training.length_field}"
    origin = [change for change in changes if change.is_in("initFrom")]
    # An adapter's base may have moved: the trainer compares its weights.
    if origin and (recipe.init_from.huggingface or recipe.init_from.checkpoint) and not recipe.peft.is_on:
        yield Problem(
            "initFrom",
            f"the run goes on from its own step {steps_made}, so this would have no effect: {listed(origin)}",
            f"undo that or remove initFrom; {afresh}",
        )
    if steps is None:
        return
    if steps > steps_made:
        yield from zero_rate_problems(changes, steps_made, recipe.schedule, steps)
        return
    harmless = [*_LAYOUT, *_LENGTH, "initFrom"]
    if any(change.is_in(*_LENGTH) for change in changes):
        harmless += _FOLLOWS_THE_LENGTH
    unused = [change for change in changes if not change.is_in(*harmless)]
    differs = f", though {listed(unused)}" if unused else ""
    if steps < steps_made:
        yield Problem(
            length,
            f"it ends at step {steps}, and {steps_made} steps are made already{differs}",
            f"raise it to go on, or take an earlier step by initFrom or `export --step`; {afresh}",
        )
    elif unused:
        yield Problem(
            length,
            f"all {steps_made} steps are made already, so nothing would be trained{differs}",
            f"undo that, or raise {length} to go on with the new values; {afresh}",
        )


def zero_rate_problems(
    changes: list[Change], steps_made: int, schedule: Schedule, steps: int
) -> Iterator[Problem]:
    """Refuses an edit whose every step comes after a decay to 0. A run that only resumes is let through."""
    has_decayed = schedule.type != "constant" and 0 < schedule.decay_steps <= steps_made < steps
    if has_decayed and not schedule.min_lr_ratio and not all(change.is_in(*_LAYOUT) for change in changes):
        yield Problem(
            "schedule.decaySteps",
            f"the rate has fallen to 0 by step {schedule.decay_steps}, "
            f"so steps {steps_made + 1} to {steps} would train nothing",
            f"set it to {steps} to stretch the decay, or raise schedule.minLrRatio",
        )


def decay_of(trained: Json) -> int | None:
    """The step at which that spec's rate reaches its minimum, if it has a decay and says so."""
    schedule = trained["schedule"]
    return None if schedule["type"] == "constant" else int(schedule["decaySteps"]) or None


def with_decay(recipe: Recipe, decay_steps: int, trained: Json) -> Recipe:
    """`recipe`, whose decay was derived from its steps alone, with the shorter one of its checkpoint."""
    schedule = recipe.schedule

    def derived(cooldown_steps: int, history: History) -> Recipe:
        unset = schedule.model_copy(update={"decay_steps": 0, "cooldown_steps": cooldown_steps})
        return with_steps(recipe.model_copy(update={"schedule": unset}), recipe.training.steps, history)

    cooldown = schedule.cooldown_steps
    if cooldown and derived(0, History(decay_steps=schedule.decay_steps)).schedule == schedule:
        cooldown = trained["schedule"]["cooldownSteps"]  # it was derived too
    return derived(cooldown, History(decay_steps=max(decay_steps, schedule.warmup_steps + cooldown)))


def listed(changes: Iterable[Change]) -> str:
    """The first few changes, for a message."""
    names = list(map(str, islice(changes, MAX_LISTED_CHANGES + 1)))
    return ", ".join([*names[:-1], "and more"] if len(names) > MAX_LISTED_CHANGES else names)


def _brief(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 120 else f"{text[:60]} ... {text[-55:]}"
