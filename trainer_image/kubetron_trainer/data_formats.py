"""The table of data formats, and the datasets and loader that a recipe gets from it.

To add a format, write a subclass of `SplitBuilder` and give it a line in `FORMATS`.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.contract import OnRankZero, WorkerContext
from kubetron_trainer.data import mock
from kubetron_trainer.data.builder import FamilyDatasets
from kubetron_trainer.data.chat.builder import ChatSplitBuilder
from kubetron_trainer.data.loader import Collator, MicroBatchLoader
from kubetron_trainer.data.pretraining import IndexedSplitBuilder, TextSplitBuilder
from kubetron_trainer.data.sft.collator import SftCollator
from kubetron_trainer.data.sft.squad import SquadSplitBuilder
from kubetron_trainer.data.types import Dataset, Splits
from kubetron_trainer.families.registry import family_of
from kubetron_trainer.families.retro.builder import RetroSplitBuilder


class DataFormat(NamedTuple):
    """How one `data.format` is read."""

    open_splits: Callable[[WorkerContext, FamilyDatasets, OnRankZero], Splits]
    collator: type[Collator] | None = None
    """In place of the family's, for samples of the format's own shape."""


FORMATS = {
    "mock": DataFormat(mock.open_splits),
    "indexed": DataFormat(IndexedSplitBuilder.open_splits),
    "text": DataFormat(TextSplitBuilder.open_splits),
    "chat": DataFormat(ChatSplitBuilder.open_splits, SftCollator),
    "squad": DataFormat(SquadSplitBuilder.open_splits, SftCollator),
    "retro": DataFormat(RetroSplitBuilder.open_splits),
}


def open_splits(ctx: WorkerContext, on_rank_0: OnRankZero) -> Splits:
    """The run's datasets. All ranks call it."""
    return FORMATS[ctx.recipe.data.format].open_splits(ctx, family_of(ctx.recipe).datasets, on_rank_0)


def mock_splits(recipe: Recipe) -> Splits:
    """The datasets that `format: mock` would give the recipe. They need no worker and no folder."""
    return mock.build_splits(recipe, family_of(recipe).datasets)


def open_loader(samples: Dataset, recipe: Recipe, device: torch.device) -> MicroBatchLoader:
    """This rank's loader for one of the run's datasets."""
    collator = FORMATS[recipe.data.format].collator or family_of(recipe).collator
    return MicroBatchLoader(samples, recipe, collator(recipe), device)
