"""How much of the volume a run needs."""

import re
from math import ceil

from kubetron.planning.parameters import total_parameters
from kubetron.recipe.problems import Problem
from kubetron.recipe.spec import Recipe
from kubetron.rules.rule import Problems

GIB = 2**30
SPARE_BYTES = 10 * GIB  # tokenized data, logs, and the file system's own use
ASSUMED_KEPT_WITH_ALL = 10


def checkpoint_bytes(recipe: Recipe) -> int:
    """The weights, with an fp32 copy and Adam's two moments."""
    weight = 4 if recipe.training.precision == "fp32" else 2
    return total_parameters(recipe) * (weight + 12)


def _checkpoints_at_once(recipe: Recipe) -> int:
    """An old one goes only after a new one is whole."""
    kept = recipe.checkpoint.keep_last
    return (ASSUMED_KEPT_WITH_ALL if kept == "all" else kept + recipe.checkpoint.keep_best) + 1


def needed_size(recipe: Recipe) -> str:
    return f"{ceil((checkpoint_bytes(recipe) * _checkpoints_at_once(recipe) + SPARE_BYTES) / GIB)}Gi"


def claim_holds_the_checkpoints(recipe: Recipe) -> Problems:
    size, count, each = recipe.storage.size, _checkpoints_at_once(recipe), checkpoint_bytes(recipe)
    if size and _bytes(size) < count * each:
        yield Problem(
            "storage.size",
            f"{size} is less than {count} checkpoints x {each / GIB:,.1f} GiB (those kept, and one more)",
            f"use {needed_size(recipe)}, or lower checkpoint.keepLast or keepBest",
            is_warning=True,
        )


def _bytes(quantity: str) -> float:
    number, prefix, is_binary = re.split(r"([kKMGTP]|$)", quantity, maxsplit=1)
    power = "KMGTP".index(prefix.upper()) + 1 if prefix else 0
    return float(number) * float(1024 if is_binary else 1000) ** power
