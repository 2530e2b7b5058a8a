"""LoRA: beside a frozen linear layer W, two thin matrices that add (alpha / rank) x B A to it.

Of the two, the one on the side where W is split over the tensor ranks is split in the same way. So only
activations as thin as the adapter's rank pass between ranks.
"""

from contextlib import nullcontext
from typing import Any

import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor, nn

from kubetron.recipe.layers import LinearShape, lora_targets
from kubetron.recipe.schema.finetune import Peft
from kubetron.recipe.schema.spec import Recipe


def add_adapters(chunk: MegatronModule, recipe: Recipe) -> None:
    """Freezes all that the chunk holds, and gives each target an adapter."""
    chunk.requires_grad_(False)
    shapes, sizes = lora_targets(recipe.model), recipe.parallelism
    for name, module in list(chunk.named_modules()):
        if isinstance(module, TopKRouter):
            module.frozen_expert_bias = True
        if (target := name.rpartition(".")[2]) in (recipe.peft.targets or ()):
            shape = shapes[target]
            is_split = module.weight.shape != (shape.outputs, shape.inputs)
            module.lora = LoraAdapter(module.weight, shape, recipe.peft, is_split, sizes.sequence)
            module.register_forward_hook(_add_adapter_output)
    if chunk.pre_process and chunk.decoder.layers:
        # A block that is recomputed has no backward pass unless its input needs a gradient.
        chunk.embedding.register_forward_hook(lambda _, __, states: states.requires_grad_())


class LoraAdapter(nn.Module):
    """The matrices A and B beside one frozen linear layer, split over the tensor ranks as that layer is."""

    def __init__(
        self, weight: Tensor, shape: LinearShape, peft: Peft, is_split: bool, sequence_parallel: bool
    ) -> None:
        super().__init__()
        self.a = nn.Parameter(weight.new_empty(peft.rank, weight.size(1)))
        self.b = nn.Parameter(weight.new_empty(weight.size(0), peft.rank))
        self.scale, self.dropout, self.sequence_parallel = peft.scale, peft.dropout, sequence_parallel
        self.splits_input = is_split and shape.mode == "row"
        self.splits_output = is_split and shape.mode != "row"
        for matrix, axis, is_part in ((self.a, 1, self.splits_input), (self.b, 0, self.splits_output)):
            tensor_parallel.set_tensor_model_parallel_attributes(matrix, is_part, axis if is_part else -1, 1)
            # A whole matrix then sees other tokens on each rank, and Megatron sums its gradients.
            matrix.sequence_parallel = sequence_parallel and not is_part  # type: ignore[attr-defined]

    def forward(self, states: Tensor) -> Tensor:
        return F.linear(self._exchange(F.linear(self._apply_dropout(states), self.a)) * self.scale, self.b)

    def _apply_dropout(self, states: Tensor) -> Tensor:
        if not (self.dropout and self.training):
            return states
        # Ranks that hold other columns need other masks. With SP Megatron has forked already.
        forks = self.splits_input and not self.sequence_parallel
        with tensor_parallel.get_cuda_rng_tracker().fork() if forks else nullcontext():
            return F.dropout(states, self.dropout)

    def _exchange(self, thin: Tensor) -> Tensor:
        """Passes between the ranks as the frozen layer's own input or output does."""
        if self.splits_input and self.sequence_parallel:
            exchange = tensor_parallel.reduce_scatter_to_sequence_parallel_region
        elif self.splits_input:
            exchange = tensor_parallel.reduce_from_tensor_model_parallel_region
        elif self.splits_output and self.sequence_parallel:
            exchange = tensor_parallel.gather_from_sequence_parallel_region
        elif self.splits_output:
            exchange = tensor_parallel.copy_to_tensor_model_parallel_region
        else:
            return thin
        exchanged: Tensor = exchange(thin, group=parallel_state.get_tensor_model_parallel_group())
        return exchanged


def _add_adapter_output(linear: Any, inputs: tuple[Tensor], result: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
    output, bias = result
    return output + linear.lora(*inputs), bias
