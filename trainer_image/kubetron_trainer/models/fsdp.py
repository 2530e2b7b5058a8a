"""Megatron FSDP: each data-parallel rank keeps a range of every bucket of weights, and gathers a layer
only while it computes it.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn

from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.models.shards import Weight, weights

# Megatron reads these from the sharded parameters, for the gradient's norm and its sum over TP, and leaves
# them behind on the whole ones.
FORGOTTEN_MARKS = ("allreduce", "average_gradients_across_tp_domain")


class ShardedChunk(FullyShardedDataParallel):  # type: ignore[misc]
    def __init__(
        self, config: TransformerConfig, settings: DistributedDataParallelConfig, chunk: MegatronModule
    ) -> None:
        # Only now can the layers say where their weights lie in the whole model.
        layout = [_without_views(weight) for weight in weights([chunk])]
        super().__init__(config, settings, chunk)
        self.layout = layout
        for _, sharded in self.param_and_grad_buffer.optimizer_named_parameters:
            marks = vars(sharded.orig_param)
            vars(sharded).update({name: marks[name] for name in FORGOTTEN_MARKS if name in marks})

    def ranges(self) -> Iterator[tuple[Tensor, Tensor, int]]:
        """Each parameter, the values of it that this rank keeps, and where in it they start."""
        buffers = self.param_and_grad_buffer
        for _, sharded in buffers.optimizer_named_parameters:
            parameter = sharded.orig_param
            buffer = buffers.parameter_groups[buffers.param_to_param_group[parameter]].model_weight_buffer
            values = buffer.get_item(buffer.param_idx[parameter], only_shard=True)
            yield parameter, values, sharded.megatron_fsdp_slice.start


def fsdp_settings(recipe: Recipe) -> dict[str, Any]:
    """Fields of Megatron's DistributedDataParallelConfig."""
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


def _without_views(weight: Weight) -> Weight:
    """They would keep the whole parameter in memory."""
    if not isinstance(weight.tensor, nn.Parameter):
        return weight
    return replace(weight, shards=[shard.without_data() for shard in weight.shards])
