"""From a recipe's `data` to its streams of samples."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

from kubetron_trainer.assignment import Assignment
from kubetron_trainer.data.corpus import tokenize_sources
from kubetron_trainer.data.mock import mock_splits
from kubetron_trainer.data.samples import Splits
from kubetron_trainer.data.text import text_splits


class OnRankZero(Protocol):
    def __call__[T](self, decide: Callable[[], T]) -> T:
        """Runs `decide` on rank 0 alone, and gives every rank its answer."""


def open_splits(assignment: Assignment, on_rank_0: OnRankZero) -> Splits:
    if assignment.recipe.data.format == "mock":
        return mock_splits(assignment.recipe)
    return text_splits(assignment.recipe, assignment.folder, on_rank_0(partial(tokenize_sources, assignment)))
