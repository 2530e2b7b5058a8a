"""What makes a recipe runnable. Each file holds the rules of one subject."""

from kubetron.recipe.problems import Problem
from kubetron.recipe.schema.spec import Recipe
from kubetron.rules import (
    data,
    document_mask,
    export,
    init_from,
    model,
    moe,
    parallelism,
    passthrough,
    peft,
    pipeline,
    pods,
    retro,
    storage,
    training,
    transformer_engine,
)
from kubetron.rules.base import rules_in

RULES = rules_in(
    model,
    retro,
    parallelism,
    moe,
    pipeline,
    training,
    transformer_engine,
    init_from,
    export,
    data,
    document_mask,
    peft,
    passthrough,
    storage,
    pods,
)


def check(recipe: Recipe) -> list[Problem]:
    """Runs every rule, and returns all errors and warnings at once."""
    if unusable := [problem for problem in storage.urls_are_usable(recipe) if not problem.is_warning]:
        return unusable  # alone, since the others' messages would repeat a password
    return [problem for rule in RULES for problem in rule(recipe)]
