"""The architecture must make sense at any layout."""

from kubetron.recipe.problems import Problem
from kubetron.recipe.spec import Recipe
from kubetron.rules.nearest import nearest_divisors, nearest_multiples
from kubetron.rules.rule import Problems, rule


@rule
def heads_fill_the_hidden_size(recipe: Recipe) -> Problems:
    hidden, heads = recipe.model.hidden_size, recipe.model.attention_heads
    is_rounded = hidden % heads and recipe.model.head_dim == max(1, hidden // heads)
    if is_rounded:
        yield Problem(
            "model.hiddenSize",
            f"{hidden} cannot be shared evenly by {heads} attention heads",
            f"use {nearest_multiples(heads, hidden)}, or set model.headDim",
        )
    elif recipe.model.head_dim % 2:
        yield Problem(
            "model.headDim",
            f"rotary positions turn pairs of values, and a head has {recipe.model.head_dim}",
            f"use {nearest_multiples(2, recipe.model.head_dim)}",
        )


@rule
def query_heads_form_equal_groups(recipe: Recipe) -> Problems:
    heads, kv_heads = recipe.model.attention_heads, recipe.model.kv_heads
    if heads % kv_heads:
        yield Problem(
            "model.kvHeads",
            f"{heads} attention heads cannot be shared evenly by {kv_heads} key-value heads",
            f"use {nearest_divisors(heads, kv_heads)}",
        )
