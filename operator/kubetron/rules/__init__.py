"""What makes a recipe runnable. Each file holds the rules of one subject."""

from kubetron.recipe.problems import Problem
from kubetron.recipe.spec import Recipe
from kubetron.rules import (
    data,
    experts,
    kernels,
    layout,
    model,
    origin,
    passthrough,
    pipeline,
    pods,
    storage,
    training,
)
from kubetron.rules.rule import rules_in

RULES = rules_in(
    model, layout, experts, pipeline, training, kernels, origin, data, passthrough, storage, pods
)


def check(recipe: Recipe) -> list[Problem]:
    """Every error and warning at once."""
    return [problem for rule in RULES for problem in rule(recipe)]
