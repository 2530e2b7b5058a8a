"""A range of a flattened parameter, as shards of the whole model."""

from collections.abc import Iterator
from math import prod

from megatron.core.dist_checkpointing.mapping import ShardedTensor
from torch import Tensor

from kubetron_trainer.checkpoints.boxes import boxes


def describe(
    prefix: str, values: Tensor, start: int, shards: list[ShardedTensor], *, is_only_copy: bool
) -> Iterator[ShardedTensor]:
    """`values` are the elements from `start` on, and `shards` cover the whole parameter.

    `is_only_copy` is among the data-parallel ranks.
    """
    values = values.detach().view(-1)
    for shard in shards:
        shape = (1,) * shard.prepend_axis_num + tuple(shard.local_shape)
        pipeline_copy, tensor_copy, data_copy = shard.replica_id
        for box in boxes(shape, max(start, 0), min(start + len(values), prod(shape))):
            yield ShardedTensor(
                key=prefix + shard.key,
                data=values[box.start - start :][: prod(box.shape)].view(box.shape),
                dtype=values.dtype,
                local_shape=box.shape,
                global_shape=shard.global_shape,
                global_offset=tuple(map(sum, zip(shard.global_offset, box.corner, strict=True))),
                axis_fragmentations=None,  # the shards are of uneven sizes
                replica_id=(pipeline_copy, tensor_copy, 0 if is_only_copy else data_copy),
                allow_shape_mismatch=shard.allow_shape_mismatch,
            )
        start -= prod(shape)
