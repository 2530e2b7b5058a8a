"""The table of model families, and the only place in the trainer that looks one up by its name.

To add a family, write a folder beside `gpt` and give it a line in `FAMILIES`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.data.builder import FamilyDatasets
from kubetron_trainer.data.loader import Collator, FixedLengthCollator
from kubetron_trainer.families.bert.dataset import BERT_DATASETS, BertCollator
from kubetron_trainer.families.bert.model import BertModelChunk, bert_forward_step
from kubetron_trainer.families.gpt.collator import GptCollator
from kubetron_trainer.families.gpt.dataset import GPT_DATASETS
from kubetron_trainer.families.gpt.model import GptModelChunk, gpt_forward_step
from kubetron_trainer.families.retro.dataset import RETRO_DATASETS
from kubetron_trainer.families.retro.model import RetroModelChunk, retro_forward_step
from kubetron_trainer.models.build import ChunkBuilder


class Family(NamedTuple):
    """The model and the data of one `model.family`."""

    chunk: ChunkBuilder
    forward_step: Callable[..., Any]
    """As Megatron's schedules call it."""
    datasets: FamilyDatasets
    collator: type[Collator] = FixedLengthCollator


FAMILIES = {
    "gpt": Family(GptModelChunk, gpt_forward_step, GPT_DATASETS, GptCollator),
    "bert": Family(BertModelChunk, bert_forward_step, BERT_DATASETS, BertCollator),
    "retro": Family(RetroModelChunk, retro_forward_step, RETRO_DATASETS),
}


def family_of(recipe: Recipe) -> Family:
    return FAMILIES[recipe.model.family]
