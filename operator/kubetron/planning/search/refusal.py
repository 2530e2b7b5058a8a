"""What to say when no layout passes the rules."""

from collections.abc import Sequence

from kubetron.planning.search.drafts import Drafts
from kubetron.planning.search.layout import AUTO, NAMES, Layout, path_of
from kubetron.planning.search.space import Space
from kubetron.recipe.problems import Problem
from kubetron.rules import check

SAMPLES = 8


def refusal(space: Space, outlines: Sequence[Layout], drafts: Drafts) -> tuple[Layout, tuple[Problem, ...]]:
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
