"""What differs between the families of models."""

from collections.abc import Callable
from typing import Any, NamedTuple

from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.transformer_config import TransformerConfig

from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.families import gpt
from kubetron_trainer.families.bert import model as bert
from kubetron_trainer.families.retro import model as retro
from kubetron_trainer.kernels.interface import Kernels


class Family(NamedTuple):
    chunk: Callable[[Recipe, TransformerConfig, Kernels, int | None], MegatronModule]
    forward_step: Callable[..., Any]
    """As Megatron's schedules call it."""


FAMILIES = {
    "gpt": Family(gpt.GptModelChunk, gpt.forward_step),
    "bert": Family(bert.BertModelChunk, bert.forward_step),
    "retro": Family(retro.RetroModelChunk, retro.forward_step),
}


def family(recipe: Recipe) -> Family:
    return FAMILIES[recipe.model.family]
