"""Adam's state as shards of the whole model, so that it loads at any layout, distributed or not.

The keys are those of Megatron's `fully_reshardable` format. Megatron fills that format by gathering a
replica's whole state in the host memory of every rank, and misplaces it when gradient buckets are padded.
Here each rank describes the range that it holds, and saves and loads it where it lies.
"""

from collections.abc import Iterable, Iterator
from math import prod

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.optimizer import ChainedOptimizer, DistributedOptimizer, MegatronOptimizer
from torch import Tensor

from kubetron_trainer.checkpoints.boxes import boxes
from kubetron_trainer.models.shards import Weight

MOMENTS = ("exp_avg", "exp_avg_sq")


def optimizer_shards(optimizer: ChainedOptimizer, weights: Iterable[Weight]) -> Iterator[ShardedTensor]:
    shards_of = {weight.tensor: weight.shards for weight in weights}
    for part in _parts(optimizer):
        is_distributed = isinstance(part, DistributedOptimizer)
        for parameter, main, start in _held(part):
            state = {"param": main} | {name: part.optimizer.state[main][name] for name in MOMENTS}
            for name, values in state.items():
                yield from _describe(
                    name, values.detach().view(-1), start, shards_of[parameter], is_distributed
                )


def allocate_state(optimizer: ChainedOptimizer, steps_taken: int) -> None:
    """Makes the state that Adam would make in its first step, for a checkpoint to be loaded into."""
    for part in _parts(optimizer):
        adam = part.optimizer
        part.init_state_fn(adam, part.config)
        for group in adam.param_groups:
            if not isinstance(adam, torch.optim.Adam):  # Transformer Engine's and Apex's count by group
                group["step"] = steps_taken
                continue
            for main in group["params"]:
                # A tensor each: Adam adds 1 for every parameter, so a shared one would race ahead.
                adam.state[main]["step"] = torch.tensor(float(steps_taken))


def _parts(optimizer: ChainedOptimizer) -> list[MegatronOptimizer]:
    return [part for part in optimizer.chained_optimizers if not part.is_stub_optimizer]


def _held(part: MegatronOptimizer) -> Iterator[tuple[Tensor, Tensor, int]]:
    """Each parameter, the fp32 values of it that Adam updates on this rank, and where in it they start."""
    groups = part.optimizer.param_groups
    if isinstance(part, DistributedOptimizer):
        for parameter, (group, place) in part.model_param_group_index_map.items():
            start = part._get_model_param_range_map(parameter)["param"].start
            yield parameter, groups[group]["params"][place], start
        return
    halves = (parameter for group in getattr(part, "float16_groups", []) for parameter in group)
    parameter_of = {parameter.main_param: parameter for parameter in halves}
    for main in (main for group in groups for main in group["params"]):
        yield parameter_of.get(main, main), main, 0


def _describe(
    name: str, values: Tensor, start: int, shards: list[ShardedTensor], is_distributed: bool
) -> Iterator[ShardedTensor]:
    """`values` are the elements of a flattened parameter from `start` on; `shards` cover all of it."""
    for shard in shards:
        shape = (1,) * shard.prepend_axis_num + tuple(shard.local_shape)
        pipeline_copy, tensor_copy, data_copy = shard.replica_id
        for box in boxes(shape, max(start, 0), min(start + len(values), prod(shape))):
            yield ShardedTensor(
                key=f"optimizer.state.{name}.{shard.key}",
                data=values[box.start - start :][: prod(box.shape)].view(box.shape),
                dtype=values.dtype,
                local_shape=box.shape,
                global_shape=shard.global_shape,
                global_offset=tuple(map(sum, zip(shard.global_offset, box.corner, strict=True))),
                axis_fragmentations=None,  # the shards are of uneven sizes
                replica_id=(pipeline_copy, tensor_copy, 0 if is_distributed else data_copy),
                allow_shape_mismatch=shard.allow_shape_mismatch,
            )
        start -= prod(shape)
