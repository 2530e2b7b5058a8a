"""What differs between the families of models."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.contract import OnRankZero, WorkerContext
from kubetron_trainer.data import formats, mock
from kubetron_trainer.data.loader import MicroBatchLoader
from kubetron_trainer.data.types import Dataset, Splits
from kubetron_trainer.families.bert import model as bert
from kubetron_trainer.families.gpt import model as gpt
from kubetron_trainer.families.retro import model as retro
from kubetron_trainer.models.build import ChunkBuilder


class Family(NamedTuple):
    chunk: ChunkBuilder
    forward_step: Callable[..., Any]
    """As Megatron's schedules call it."""


FAMILIES = {
    "gpt": Family(gpt.GptModelChunk, gpt.forward_step),
    "bert": Family(bert.BertModelChunk, bert.forward_step),
    "retro": Family(retro.RetroModelChunk, retro.forward_step),
}


def family_of(recipe: Recipe) -> Family:
    return FAMILIES[recipe.model.family]


def open_splits(ctx: WorkerContext, on_rank_0: OnRankZero) -> Splits:
    return formats.open_splits(ctx, on_rank_0)


def mock_splits(recipe: Recipe) -> Splits:
    return mock.mock_splits(recipe)


def open_loader(samples: Dataset, recipe: Recipe, device: torch.device) -> MicroBatchLoader:
    return MicroBatchLoader(samples, recipe, device)
