"""The weights and buffers that a rank holds, as shards of the whole model, with FSDP or without."""

from collections.abc import Iterator

from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.distributed import DistributedDataParallel

from kubetron_trainer.checkpoints.ranges import describe
from kubetron_trainer.models.fsdp import ShardedChunk
from kubetron_trainer.models.sharding import Weight, weights


def layout(chunks: list[DistributedDataParallel]) -> list[Weight]:
    """What a checkpoint holds: all the weights, or under LoRA the adapters alone."""
    held = _all_weights(chunks)
    is_frozen = any(not parameter.requires_grad for chunk in chunks for parameter in chunk.parameters())
    return [weight for weight in held if weight.is_adapter] if is_frozen else held


def base_layout(chunks: list[DistributedDataParallel]) -> list[Weight]:
    """What `initFrom` fills: all the weights but the adapters."""
    return [weight for weight in _all_weights(chunks) if not weight.is_adapter]


def _all_weights(chunks: list[DistributedDataParallel]) -> list[Weight]:
    """By the keys of the model itself, before which a data-parallel wrapper would put `module.`."""
    return [
        weight
        for chunk in chunks
        for weight in (chunk.layout if isinstance(chunk, ShardedChunk) else weights([chunk.module]))
    ]


def model_shards(chunks: list[DistributedDataParallel], held: list[Weight]) -> Iterator[ShardedTensor]:
    ranges = {
        parameter: (values, start)
        for chunk in chunks
        if isinstance(chunk, ShardedChunk)
        for parameter, values, start in chunk.ranges()
    }
    for weight in held:
        if weight.tensor in ranges:
            yield from describe("", *ranges[weight.tensor], weight.shards, is_only_copy=True)
        else:
            yield from weight.shards
