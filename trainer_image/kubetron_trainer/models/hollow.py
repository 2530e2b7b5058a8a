"""Builds a model for FSDP without ever holding its weights whole, which one device may have no room for.

Megatron's own way, the meta device, makes new parameters that lack the marks of TP and EP.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import nn

from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.models.fsdp import ShardedChunk
from kubetron_trainer.models.initialize import initialize
from kubetron_trainer.models.shards import Weight


@contextmanager
def hollow_matrices() -> Iterator[None]:
    """Each matrix that is made meanwhile has its shape, and one value in memory."""
    with nn.modules.module.register_module_parameter_registration_hook(_hollow_out):
        yield


def _hollow_out(_module: nn.Module, _name: str, parameter: nn.Parameter) -> None:
    if parameter.ndim > 1:
        parameter.data = parameter.new_zeros(()).expand(parameter.shape)


@torch.no_grad()
def initialize_ranges(chunk: ShardedChunk, recipe: Recipe, config: TransformerConfig) -> None:
    """Draws one weight at a time, and keeps this rank's range of it."""
    shards_of = {weight.tensor: weight.shards for weight in chunk.layout}
    copies = [copy for _, copy in chunk.param_and_grad_buffer.optimizer_named_parameters]
    for (parameter, values, start), exact in zip(chunk.ranges(), copies, strict=True):
        if not values.numel():
            continue
        whole, shards = values.new_empty(parameter.shape), shards_of[parameter]
        views = zip(shards, whole.chunk(len(shards)), strict=True)
        initialize([Weight(whole, [replace(shard, data=view) for shard, view in views])], recipe, config)
        values.view(-1).copy_(whole.view(-1)[start : start + values.numel()])
        exact._local_tensor.view(-1).copy_(values.view(-1))
