"""Adam's state as shards of the whole model, so that it loads at any layout, distributed or not.

The keys are those of Megatron's `fully_reshardable` format. Megatron fills that format by gathering a
replica's whole state in the host memory of every rank, and misplaces it when gradient buckets are padded.
Here each rank describes the range that it holds, and saves and loads it where it lies.
"""

from collections.abc import Iterable, Iterator

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.optimizer import ChainedOptimizer, DistributedOptimizer, MegatronOptimizer
from torch import Tensor
from torch.distributed.tensor import DTensor

from kubetron_trainer.checkpoints.ranges import describe
from kubetron_trainer.models.sharding import Weight

MOMENTS = ("exp_avg", "exp_avg_sq")


def optimizer_shards(optimizer: ChainedOptimizer, weights: Iterable[Weight]) -> Iterator[ShardedTensor]:
    shards_of = {weight.tensor: weight.shards for weight in weights}
    for part in _parts(optimizer):
        for parameter, updated, start in (held for held in _held(part) if held[0] in shards_of):
            for name, values in _state(part.optimizer, updated).items():
                yield from describe(
                    f"optimizer.state.{name}.",
                    values._local_tensor if isinstance(values, DTensor) else values,
                    start,
                    shards_of[parameter],
                    is_only_copy=isinstance(part, DistributedOptimizer),
                )


def allocate_state(optimizer: ChainedOptimizer, steps_taken: int) -> None:
    """Makes the state that Adam would make in its first update, which a save or a load may come before."""
    for part in _parts(optimizer):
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
            for updated in group["params"]:
                # A tensor each: Adam adds 1 for every parameter, so a shared one would race ahead.
                adam.state[updated]["step"] = torch.tensor(float(steps_taken), device=updated.device)


def _parts(optimizer: ChainedOptimizer) -> list[MegatronOptimizer]:
    return [part for part in optimizer.chained_optimizers if not part.is_stub_optimizer]


def _state(adam: torch.optim.Optimizer, updated: Tensor) -> dict[str, Tensor]:
    """A precision-aware Adam is given the bf16 weights, and keeps the fp32 ones in its own state.

    Its bf16 moments have no scale, unlike fp16 and FP8 ones, so they too can be read and written in place.
    """
    state = adam.state[updated]
    exact = updated if updated.dtype == torch.float32 else state["master_param"]
    return {"param": exact} | {name: state[name] for name in MOMENTS}


def _held(part: MegatronOptimizer) -> Iterator[tuple[Tensor, Tensor, int]]:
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
            start = part._get_model_param_range_map(parameter)["param"].start
            yield parameter, part.optimizer.param_groups[group]["params"][place], start
