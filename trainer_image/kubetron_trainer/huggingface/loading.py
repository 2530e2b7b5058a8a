"""Fills a rank's own slices of the model from Hugging Face's files."""

from collections.abc import Iterable

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor

from kubetron.huggingface.architectures.decoder import tensors_of
from kubetron.huggingface.tensors import Fused, numbered, stacked_axes
from kubetron.recipe.schema.model import Model
from kubetron_trainer.huggingface.matching import fitting_rows
from kubetron_trainer.huggingface.weights import ALL, Weights

EXACT_COPY = "optimizer.state.param."


@torch.no_grad()
def fill(shards: Iterable[ShardedTensor], model: Model, weights: Weights) -> None:
    """Of the optimizer's shards it takes the fp32 weights. What their files lack stays as it was drawn."""
    tensors = tensors_of(model)
    for shard in shards:
        key = shard.key.removeprefix(EXACT_COPY)
        if tensor := tensors.get(numbered(key, shard.global_offset)):
            _fill(shard, tensor, stacked_axes(key), weights)


def _fill(shard: ShardedTensor, tensor: Fused, stacked: int, weights: Weights) -> None:
    top, *left = shard.global_offset[stacked:]
    values = shard.data[(0,) * (shard.data.ndim - len(tensor.shape))]
    columns = slice(left[0], left[0] + values.size(1)) if left else ALL
    stored = {name: fitting_rows(tensor, name, weights.shape(name)) for name in tensor.parts}
    for name, theirs, ours in tensor.spans(top, top + len(values)):
        if (count := min(theirs.stop, stored[name]) - theirs.start) > 0:
            values[ours][:count] = weights.read(name, slice(theirs.start, theirs.start + count), columns)
