"""The table of data formats, and the datasets and loader that a recipe gets from it.

To add a format, write a subclass of `SplitBuilder` and give it a line in `FORMATS`.
"""

from typing import Any, NamedTuple

import torch

from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.contract import OnRankZero, WorkerContext
from kubetron_trainer.data import mock
from kubetron_trainer.data.builder import SplitBuilder
from kubetron_trainer.data.chat.builder import ChatSplitBuilder
from kubetron_trainer.data.loader import Collator, MicroBatchLoader
from kubetron_trainer.data.pretraining import IndexedSplitBuilder, TextSplitBuilder
from kubetron_trainer.data.sft.collator import SftCollator
from kubetron_trainer.data.sft.squad import SquadSplitBuilder
from kubetron_trainer.data.types import Dataset, Splits
from kubetron_trainer.families.registry import family_of
from kubetron_trainer.families.retro.builder import RetroSplitBuilder
from kubetron_trainer.families.retro.text_builder import RetroTextSplitBuilder


class DataFormat(NamedTuple):
    """How one `data.format` is read."""

    builder: type[SplitBuilder[Any]] | None
    """None for mock data, which has no sources."""
    collator: type[Collator] | None = None
    """In place of the family's, for samples of the format's own shape."""


FORMATS = {
    "mock": DataFormat(None),
    "indexed": DataFormat(IndexedSplitBuilder),
    "text": DataFormat(TextSplitBuilder),
    "chat": DataFormat(ChatSplitBuilder, SftCollator),
    "squad": DataFormat(SquadSplitBuilder, SftCollator),
    "retro": DataFormat(RetroSplitBuilder),
}


def open_splits(ctx: WorkerContext, on_rank_0: OnRankZero) -> Splits:
    """The run's datasets. All ranks call it."""
    builder, family = _builder_of(ctx.recipe), family_of(ctx.recipe).datasets
    return (builder.open_splits if builder else mock.open_splits)(ctx, family, on_rank_0)


def check_files(ctx: WorkerContext) -> None:
    """Refuses files that have changed since the run's last step. Only rank 0 may call it."""
    if (builder := _builder_of(ctx.recipe)) and not builder.check_files(ctx):
        builder(ctx, family_of(ctx.recipe).datasets).arrange()


def mock_splits(recipe: Recipe) -> Splits:
    """The datasets that `format: mock` would give the recipe. They need no worker and no folder."""
    return mock.build_splits(recipe, family_of(recipe).datasets)


def open_loader(samples: Dataset, recipe: Recipe, device: torch.device) -> MicroBatchLoader:
    """This rank's loader for one of the run's datasets."""
    collator = FORMATS[recipe.data.format].collator or family_of(recipe).collator
    return MicroBatchLoader(samples, recipe, collator(recipe), device)


def _builder_of(recipe: Recipe) -> type[SplitBuilder[Any]] | None:
    return RetroTextSplitBuilder if recipe.data.retro_index else FORMATS[recipe.data.format].builder
