"""The weights and Adam's state that a rank holds, as shards of the whole model, which load at any layout.

The optimizer's keys are those of Megatron's `fully_reshardable` format. Megatron fills that by gathering a
replica's whole state in the host memory of every rank, and misplaces it when gradient buckets are padded.
Here each rank describes the range that it holds, and saves and loads it where it lies.

A checkpoint holds boxes, while FSDP and the distributed optimizer hold ranges of a flattened parameter, which
may begin and end in mid-row. So each range is cut into boxes.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from math import prod
from operator import add
from typing import NamedTuple

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer import ChainedOptimizer, DistributedOptimizer, MegatronOptimizer
from torch import Tensor
from torch.nn import Parameter

from kubetron_trainer.compat.optimizer import range_start
from kubetron_trainer.compat.pytorch import local_tensor
from kubetron_trainer.models.fsdp import FsdpChunk
from kubetron_trainer.models.sharding import Weight, weights

MOMENTS = ("exp_avg", "exp_avg_sq")


class UnreplicatedShard(ShardedTensor):  # type: ignore[misc]
    """A shard that no other data-parallel rank holds."""


def checkpointed_shards(
    chunks: list[DistributedDataParallel], optimizer: ChainedOptimizer
) -> list[ShardedTensor]:
    """All that this rank holds of a checkpoint."""
    held = checkpointed_weights(chunks)
    return [*model_shards(chunks, held), *optimizer_shards(optimizer, held)]


def addresses(chunks: list[DistributedDataParallel], optimizer: ChainedOptimizer) -> list[int]:
    """Where the weights and Adam's state lie in memory. Shards made at other addresses are stale."""
    ranges = _fsdp_ranges(chunks)
    held = (weight.tensor for chunk in chunks for weight in chunk.layout)
    tensors = [ranges[tensor][0] if tensor in ranges else tensor for tensor in held]
    for part in _optimizers(optimizer):
        for updated in part.get_parameters():
            tensors += map(local_tensor, _adam_state(part.optimizer, updated).values())
    return [tensor.data_ptr() for tensor in tensors]


def checkpointed_weights(chunks: list[DistributedDataParallel]) -> list[Weight]:
    """What a checkpoint holds: all the weights, or under LoRA the adapters alone."""
    held = [weight for chunk in chunks for weight in chunk.layout]
    is_frozen = any(isinstance(each.tensor, Parameter) and not each.tensor.requires_grad for each in held)
    return [_joined(weight) for weight in held if weight.is_adapter or not is_frozen]


def base_weights(chunks: list[DistributedDataParallel]) -> list[Weight]:
    """What `initFrom` fills: all the weights but the adapters. Without FSDP, their shards have views."""
    held = (chunk.layout if isinstance(chunk, FsdpChunk) else weights([chunk.module]) for chunk in chunks)
    return [weight for layout in held for weight in layout if not weight.is_adapter]


def model_shards(chunks: list[DistributedDataParallel], held: list[Weight]) -> Iterator[ShardedTensor]:
    """This rank's shards of the weights in `held`, with FSDP or without. They share the weights' memory."""
    ranges = _fsdp_ranges(chunks)
    for weight in held:
        if weight.tensor in ranges:
            yield from _shards_of_range("", *ranges[weight.tensor], weight.shards, is_only_copy=True)
        else:
            yield from _shards_of_range("", weight.tensor, 0, weight.shards, is_only_copy=False)


def optimizer_shards(optimizer: ChainedOptimizer, weights: Iterable[Weight]) -> Iterator[ShardedTensor]:
    """This rank's shards of Adam's moments and fp32 copy of `weights`. They share the state's memory."""
    shards_of = {weight.tensor: weight.shards for weight in weights}
    for part in _optimizers(optimizer):
        for parameter, updated, start in _updated_ranges(part):
            if parameter not in shards_of:
                continue
            for name, values in _adam_state(part.optimizer, updated).items():
                yield from _shards_of_range(
                    f"optimizer.state.{name}.",
                    local_tensor(values),
                    start,
                    shards_of[parameter],
                    is_only_copy=isinstance(part, DistributedOptimizer),
                )


def allocate_optimizer_state(optimizer: ChainedOptimizer, steps_taken: int) -> None:
    """Makes the state that Adam would make in its first update, which a save or a load may come before."""
    for part in _optimizers(optimizer):
        adam = part.optimizer
        if part.config.use_precision_aware_optimizer:
            # Megatron's init_state_fn leaves out an argument that Transformer Engine 2.17 requires.
            for updated in (tensor for tensor in part.get_parameters() if not adam.state[tensor]):
                adam.initialize_state(updated, store_param_remainders=False)
        else:
            part.init_state_fn(adam, part.config)
        for group in adam.param_groups:
            if not isinstance(adam, torch.optim.Adam):  # Transformer Engine's and Apex's count by group
                group["step"] = steps_taken
                continue
            if params := group["params"]:
                # A value each: Adam adds 1 for every parameter, so a shared one would race ahead.
                steps = torch.full((len(params),), float(steps_taken), device=params[0].device)
                for updated, step in zip(params, steps.unbind(), strict=True):
                    adam.state[updated]["step"] = step


class Box(NamedTuple):
    """A box of an array whose elements are contiguous when the array is flattened."""

    start: int
    """The flat index of its first element. The rest follow with no gap."""
    corner: tuple[int, ...]
    shape: tuple[int, ...]


def boxes(shape: tuple[int, ...], start: int, end: int) -> Iterator[Box]:
    """Covers the elements from `start` up to `end` of a flattened array: at most three boxes for a matrix."""
    strides = [prod(shape[axis + 1 :]) for axis in range(len(shape))]
    while start < end:
        corner = tuple(start // stride % size for stride, size in zip(strides, shape, strict=True))
        axis = next(
            axis for axis, stride in enumerate(strides) if start % stride == 0 and start + stride <= end
        )
        count = min((end - start) // strides[axis], shape[axis] - corner[axis])
        yield Box(start, corner, (*(1,) * axis, count, *shape[axis + 1 :]))
        start += count * strides[axis]


def _fsdp_ranges(chunks: list[DistributedDataParallel]) -> dict[Tensor, tuple[Tensor, int]]:
    return {
        parameter: (values, start)
        for chunk in chunks
        if isinstance(chunk, FsdpChunk)
        for parameter, values, start in chunk.ranges()
    }


def _joined(weight: Weight) -> Weight:
    """A gated layer's two halves as one shard, where they adjoin in the whole model: a third fewer chunks."""
    if len(weight.shards) != 2:
        return weight
    gate, up = weight.shards
    (rows, *rest), axis, end = gate.local_shape, gate.prepend_axis_num, list(gate.global_offset)
    end[axis] += rows
    if (up.key, list(up.global_offset), up.local_shape) != (gate.key, end, gate.local_shape):
        return weight
    return Weight(
        weight.tensor, [replace(gate, data=None, local_shape=(2 * rows, *rest), axis_fragmentations=None)]
    )


def _optimizers(optimizer: ChainedOptimizer) -> list[MegatronOptimizer]:
    return [part for part in optimizer.chained_optimizers if not part.is_stub_optimizer]


def _adam_state(adam: torch.optim.Optimizer, updated: Tensor) -> dict[str, Tensor]:
    """The fp32 weights and the moments, by their names in a checkpoint.

    A precision-aware Adam is given the bf16 weights, and keeps the fp32 ones in its own state. Its bf16
    moments have no scale, unlike fp16 and FP8 ones, so they too can be read and written in place.
    """
    state = adam.state[updated]
    exact = updated if updated.dtype == torch.float32 else state["master_param"]
    return {"param": exact} | {name: state[name] for name in MOMENTS}


def _updated_ranges(part: MegatronOptimizer) -> Iterator[tuple[Tensor, Tensor, int]]:
    """Each parameter, the values of it that Adam updates on this rank, and where in it they start."""
    if not isinstance(part, DistributedOptimizer):
        halves = (parameter for group in getattr(part, "float16_groups", []) for parameter in group)
        parameter_of = {parameter.main_param: parameter for parameter in halves}
        for main in part.get_parameters():
            yield parameter_of.get(main, main), main, 0
    elif part.ddp_config.use_megatron_fsdp:
        for main in part.get_parameters():
            yield main.orig_param, main, main.megatron_fsdp_slice.start
    else:
        for parameter, (group, place) in part.model_param_group_index_map.items():
            start = range_start(part, parameter)
            yield parameter, part.optimizer.param_groups[group]["params"][place], start


def _shards_of_range(
    prefix: str, values: Tensor, start: int, shards: list[ShardedTensor], *, is_only_copy: bool
) -> Iterator[ShardedTensor]:
    """A range of a flattened parameter, as shards of the whole model.

    `values` are the elements from `start` on, and `shards` cover the whole parameter. `is_only_copy` is
    among the data-parallel ranks.
    """
    kind, count = UnreplicatedShard if is_only_copy else ShardedTensor, values.numel()
    values = values.detach() if values.requires_grad else values
    for shard in shards:
        shape = (1,) * shard.prepend_axis_num + tuple(shard.local_shape)
        parts: Iterable[tuple[Tensor, tuple[int, ...], tuple[int, ...]]]
        if start == 0 and count == prod(shape):  # as for most experts, of which there are thousands
            parts = [(values.view(shape), shape, shard.global_offset)]
        else:
            parts = (
                (
                    values.view(-1)[box.start - start :][: prod(box.shape)].view(box.shape),
                    box.shape,
                    tuple(map(add, shard.global_offset, box.corner)),
                )
                for box in boxes(shape, max(start, 0), min(start + count, prod(shape)))
            )
        replica_id = (*shard.replica_id[:2], 0) if is_only_copy else shard.replica_id
        for data, local_shape, offset in parts:
            yield kind(
                key=prefix + shard.key,
                data=data,
                dtype=data.dtype,
                local_shape=local_shape,
                global_shape=shard.global_shape,
                global_offset=offset,
                axis_fragmentations=None,  # the shards are of uneven sizes
                replica_id=replica_id,
                allow_shape_mismatch=shard.allow_shape_mismatch,
            )
        start -= prod(shape)
