"""Bounds the work of trying changes to one recipe.

It counts, and reads no clock, so that the command and the operator give the same answer.
"""

from collections.abc import Callable

from kubetron.recipe.base import Json
from kubetron.recipe.limits import count_values
from kubetron.recipe.schema.spec import Recipe

MAX_TRIES = 400  # of a small recipe; a large one gets fewer

type Rewrite = Callable[[Json], Recipe | None]
"""The user's recipe with these fields laid over it, or None if the rules refuse that."""


def with_budget(recipe: Recipe, rewrite: Rewrite) -> Rewrite:
    """Wraps `rewrite`, so that it refuses everything once its budget of work is spent."""
    cost_per_try, left = count_values(recipe.to_json()) / 200, float(MAX_TRIES)

    def attempt(changes: Json) -> Recipe | None:
        nonlocal left
        if left < cost_per_try:
            return None
        changed = rewrite(changes)
        left -= cost_per_try + (_evaluation_cost(changed) if changed else 0)
        return changed

    return attempt


def _evaluation_cost(recipe: Recipe) -> float:
    """What its memory and its limits on placement cost to work out, in tries."""
    sizes = recipe.parallelism
    group = recipe.megatron.transformer.get("microbatch_group_size_per_vp_stage", sizes.pipeline)
    schedule_events: int = sizes.pipeline * sizes.virtual_pipeline * group
    grouped_ranks = recipe.resources.devices * len(recipe.scheduling.keep_within.limits)
    return schedule_events / 1000 + (grouped_ranks + recipe.model.layers * sizes.pipeline) / 3000
