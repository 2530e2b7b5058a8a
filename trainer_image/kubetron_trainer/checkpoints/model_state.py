"""The weights and buffers that a rank holds, as shards of the whole model, with FSDP or without."""

from collections.abc import Iterator

from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.distributed import DistributedDataParallel

from kubetron_trainer.checkpoints.ranges import describe
from kubetron_trainer.models.fsdp import ShardedChunk
from kubetron_trainer.models.shards import Weight, weights


def layout(chunks: list[DistributedDataParallel]) -> list[Weight]:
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
