"""What makes a recipe runnable. Each file holds the rules of one subject."""

from kubetron.recipe.problems import Problem
from kubetron.recipe.schema.spec import Recipe
from kubetron.rules import (
    data,
    examples,
    experts,
    kernels,
    layout,
    model,
    origin,
    passthrough,
    peft,
    pipeline,
    pod_needs,
    pods,
    retro,
    schedule,
    splits,
    storage,
    tokenizer,
    training,
)
from kubetron.rules.rule import rules_in

RULES = rules_in(
    model,
    retro,
    layout,
    experts,
    pipeline,
    training,
    schedule,
    kernels,
    origin,
    data,
    splits,
    tokenizer,
    examples,
    peft,
    passthrough,
    storage,
    pods,
    pod_needs,
)


def check(recipe: Recipe) -> list[Problem]:
    """Every error and warning at once."""
    return [problem for rule in RULES for problem in rule(recipe)]
