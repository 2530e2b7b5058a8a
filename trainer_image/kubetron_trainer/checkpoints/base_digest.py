"""A digest of the frozen weights beneath an adapter, which is the same at every layout.

A checkpoint that holds only an adapter is worth nothing over other weights than it was trained on.

Each value's bits, in bf16, are multiplied by odd numbers that depend on where it lies in the whole model.
The products add up, modulo 2^64, in any order and over any cut into boxes.
"""

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing.mapping import is_main_replica
from megatron.core.distributed import DistributedDataParallel
from torch import Tensor

from kubetron.huggingface.tensors import layer_key, stacked_axes
from kubetron_trainer import seeds
from kubetron_trainer.checkpoints.state_dict import base_weights

_VALUES_AT_ONCE = 1 << 22
_MIXERS = (0x2545F4914F6CDD1D, 0x369DEA0F31A53F85)


def base_digest(chunks: list[DistributedDataParallel], vocab_size: int) -> str:
    """The digest of a built model's frozen weights. All ranks call it."""
    # In two halves, whose sums over the ranks cannot overflow.
    halves = divmod(sum(_partial_digests(chunks, vocab_size)) % 2**64, 2**32)
    sums = torch.tensor(halves, device=torch.cuda.current_device())
    dist.all_reduce(sums)
    high, low = sums.tolist()
    return format_digest((high << 32) + low)


@torch.no_grad()
def partial_digest(key: str, box: Tensor, offset: Sequence[int]) -> int:
    """One shard's term of the digest. `box` is the part of a layer's vector or matrix at `offset`."""
    top, left = (0, *offset)[-2:]
    box = torch.atleast_2d(box)
    columns = _factors(key, "columns", left, box.size(1), box.device)
    sums = [(_bits(rows) * columns).sum(1) for rows in box.split(max(1, _VALUES_AT_ONCE // box.size(1)))]
    return int((torch.cat(sums) * _factors(key, "rows", top, len(box), box.device)).sum())


def format_digest(total: int) -> str:
    """The digest as a checkpoint stores it, from the sum of its parts."""
    return f"{total % 2**64:016x}"


def _partial_digests(chunks: list[DistributedDataParallel], vocab_size: int) -> Iterator[int]:
    for shard in (shard for weight in base_weights(chunks) for shard in weight.shards):
        values = shard.data
        if shard.allow_shape_mismatch:  # it has a row for each token, and padding that grows with TP
            values = values[: max(0, vocab_size - shard.global_offset[0])]
        if is_main_replica(shard.replica_id) and values.numel():
            offset = shard.global_offset
            yield partial_digest(layer_key(shard.key, offset), values, offset[stacked_axes(shard.key) :])


def _bits(values: Tensor) -> Tensor:
    return values.bfloat16().view(torch.int16).long()


def _factors(key: str, axis: str, start: int, count: int, device: torch.device) -> Tensor:
    mixed = torch.arange(start, start + count, device=device) + seeds.derive(0, key, axis)
    for mixer in _MIXERS:
        mixed = mixed * mixer
        mixed = mixed ^ (mixed >> 31)
    return mixed | 1
