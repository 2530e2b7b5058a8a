"""`initFrom` must name something, and ask for what can be had."""

from kubetron.recipe.origin import InitFrom
from kubetron.recipe.problems import Problem
from kubetron.recipe.spec import Recipe
from kubetron.rules.rule import Problems, rule


@rule
def origin_is_named(recipe: Recipe) -> Problems:
    origin = recipe.init_from
    if origin != InitFrom() and not (origin.checkpoint or origin.huggingface):
        fix = "set initFrom.huggingface or checkpoint, or remove them"
        yield Problem("initFrom", "its options would have no effect", fix)
    elif origin.load == "all" and not origin.strict:
        yield Problem(
            "initFrom.strict", "part of a run cannot be continued", "set it to true, or load to weights"
        )
