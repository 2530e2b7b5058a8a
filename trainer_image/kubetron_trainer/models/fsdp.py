"""Megatron FSDP, and how a model is built for it without ever being whole on one device.

Each data-parallel rank keeps a range of every bucket of weights, and gathers a layer only while it computes
it. One device may have no room for all the weights, so they are drawn only once they are sharded. Megatron's
own way to that end, the meta device, makes new parameters that lack the attributes of TP and EP.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn

from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.compat.pytorch import local_tensor
from kubetron_trainer.models.initialize import initialize
from kubetron_trainer.models.sharding import Weight, weights, without_views

# Megatron reads these from the sharded parameters, for the gradient's norm and its sum over TP, and leaves
# them behind on the whole ones.
COPIED_ATTRIBUTES = ("allreduce", "average_gradients_across_tp_domain")


class FsdpChunk(FullyShardedDataParallel):  # type: ignore[misc]
    """A chunk under Megatron FSDP, which remembers where its weights lie in the whole model."""

    def __init__(
        self, config: TransformerConfig, settings: DistributedDataParallelConfig, chunk: MegatronModule
    ) -> None:
        # Only now can the layers say where their weights lie in the whole model.
        layout = [without_views(weight) for weight in weights([chunk])]
        super().__init__(config, settings, chunk)
        self.layout = layout
        for _, sharded in self.param_and_grad_buffer.optimizer_named_parameters:
            whole = vars(sharded.orig_param)
            vars(sharded).update({name: whole[name] for name in COPIED_ATTRIBUTES if name in whole})

    def ranges(self) -> Iterator[tuple[Tensor, Tensor, int]]:
        """Yields each parameter, the values of it that this rank keeps, and where in it they start."""
        buffers = self.param_and_grad_buffer
        for _, sharded in buffers.optimizer_named_parameters:
            parameter = sharded.orig_param
            buffer = buffers.parameter_groups[buffers.param_to_param_group[parameter]].model_weight_buffer
            values = buffer.get_item(buffer.param_idx[parameter], only_shard=True)
            yield parameter, values, sharded.megatron_fsdp_slice.start


def fsdp_settings(recipe: Recipe) -> dict[str, Any]:
    """Returns FSDP's fields of Megatron's DistributedDataParallelConfig."""
    reduced_in = torch.float32 if recipe.communication.grad_reduce_in_fp32 else None  # as the weights
    is_precision_aware = recipe.optimizer.precision_aware
    return {
        "use_megatron_fsdp": True,
        "data_parallel_sharding_strategy": "optim_grads_params",
        "megatron_fsdp_use_decoupled_grad": is_precision_aware,
        "megatron_fsdp_grad_comm_dtype": reduced_in,
        # Where it casts gradients for Adam, Megatron sums the copy over TP and then casts afresh.
        "megatron_fsdp_main_grads_dtype": reduced_in if is_precision_aware else torch.float32,
    }


@contextmanager
def deferred_init() -> Iterator[None]:
    """Gives each matrix that is made in this context its shape, but only one value in memory."""
    with nn.modules.module.register_module_parameter_registration_hook(_drop_storage):
        yield


@torch.no_grad()
def initialize_ranges(chunk: FsdpChunk, recipe: Recipe, config: TransformerConfig) -> None:
    """Draws one weight at a time, and keeps this rank's range of it."""
    shards_of = {weight.tensor: weight.shards for weight in chunk.layout}
    main_params = [main for _, main in chunk.param_and_grad_buffer.optimizer_named_parameters]
    for (parameter, values, start), main in zip(chunk.ranges(), main_params, strict=True):
        if not values.numel():
            continue
        whole, shards = values.new_empty(parameter.shape), shards_of[parameter]
        views = zip(shards, whole.chunk(len(shards)), strict=True)
        initialize([Weight(whole, [replace(shard, data=view) for shard, view in views])], recipe, config)
        values.view(-1).copy_(whole.view(-1)[start : start + values.numel()])
        local_tensor(main).view(-1).copy_(values.view(-1))


def _drop_storage(_module: nn.Module, _name: str, parameter: nn.Parameter) -> None:
    if parameter.ndim > 1:
        parameter.data = parameter.new_zeros(()).expand(parameter.shape)
