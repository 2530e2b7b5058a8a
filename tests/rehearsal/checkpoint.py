"""A save and a load at full size: all but the bytes of the tensors.

Rank 0 checks the plans of all ranks, and few are built. So each stage's first rank works out those of its
peers, which hold the same shapes at other places. A wrong one would leave a hole, or differ from the true
plan of a rank that is built.
"""

import os
import pickle
import sys
import time
from collections import defaultdict
from contextlib import contextmanager
from itertools import count
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from megatron.core.optimizer import DistributedOptimizer
from torch.utils._python_dispatch import _disable_current_modes

from kubetron_trainer.checkpoints import load, save_plan, state_dict, torch_dist
from kubetron_trainer.checkpoints.reader import TensorReader
from kubetron_trainer.checkpoints.replicas import divide, shards_to_write
from kubetron_trainer.checkpoints.save_plan import RankPlan, plan_rank
from kubetron_trainer.storage.run_dir import RunDir
from kubetron_trainer.storage.train_state import TrainState
from tests.rehearsal.results import CheckpointFigures

CALLS_A_CHUNK, CALLS_A_TENSOR = 20, 1000  # of Python functions


class RankPlans(NamedTuple):
    """What a rank that is built would write and read."""

    rank: int
    shards: list
    save: RankPlan
    save_seconds: float
    stage: list[RankPlan]
    """Of each rank of its stage, if it is the first."""
    load: list
    """The boxes that it reads."""
    load_seconds: float


@contextmanager
def stopwatch():
    watch, began = SimpleNamespace(), time.process_time()
    yield watch
    watch.seconds = time.process_time() - began


@contextmanager
def _linear_work(plans):
    """Ends work that grows faster than the plans, which at full size could go on for minutes."""
    chunks, tensors = sum(len(plan.chunks) for plan in plans), sum(len(plan.tensors) for plan in plans)
    allowed, calls = CALLS_A_CHUNK * chunks + CALLS_A_TENSOR * (tensors + len(plans)), count()

    def on_call(*_):
        assert next(calls) < allowed, f"rank 0 makes over {allowed} calls for {chunks} chunks"

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(before)


@_disable_current_modes()  # which would add to the times
def plan_on_rank(engine, grid, rank):
    """Plans this rank's save, and then loads, with no file."""
    with stopwatch() as saving:
        shards = state_dict.checkpointed_shards(engine.chunks, engine.optimizer)
        plan = plan_rank(shards_to_write(shards))
    boxes = []
    tensors = {shard.key: SimpleNamespace(shape=tuple(shard.global_shape)) for shard in shards}
    reader = SimpleNamespace(tensors=tensors, fill=boxes.extend, path=Path())
    with stopwatch() as loading:
        held = state_dict.checkpointed_weights(engine.chunks)
        load.load_selected(reader, engine.chunks, engine.optimizer, 0, held, lambda _: True)
    is_first = rank % (grid.world // grid.pipeline) == 0
    stage = _plans_of_stage(engine, grid, held, shards) if is_first else []
    return RankPlans(rank, shards, plan, saving.seconds, stage, boxes, loading.seconds)


def rehearse_checkpoint(built):
    """Does rank 0's part of a save, with files that are all holes, and finds what each built rank reads."""
    plans = [plan for each in sorted(built, key=lambda each: each.rank) for plan in each.stage]
    for each in built:
        assert _chunks(plans[each.rank]) == _chunks(each.save), (
            f"rank {each.rank} is unlike its stage's first"
        )
    with TemporaryDirectory() as folder:
        run_dir = RunDir(Path(folder))
        generation = run_dir.fence.claim_first()
        path = run_dir.checkpoints.path_for(1, generation)
        path.mkdir(parents=True)
        files = [
            _hollow_file(path, rank, plan) for rank, plan in enumerate(plans) if len(plan.chunks) or not rank
        ]
        sent = [pickle.dumps(plan) for plan in plans], [pickle.dumps(file) for file in files]
        with stopwatch() as on_rank_0, _linear_work(plans):
            tensors = save_plan.merge_plans([*map(pickle.loads, sent[0])])
            written = {file.name: (file.size, file.checksum) for file in map(pickle.loads, sent[1])}
            written |= torch_dist.write_index(path, tensors, files)
            sizes, checksums = ({name: file[at] for name, file in written.items()} for at in (0, 1))
            committed = run_dir.checkpoints.commit(generation, TrainState(step=1), sizes, checksums)
        with stopwatch() as opening, patch.object(load.CheckpointIndex, "check_the_rest"):
            reader = TensorReader(committed)
    return CheckpointFigures(
        elements={key: prod(tensor.shape) for key, tensor in reader.tensors.items()},
        chunks=sum(len(plan.chunks) for plan in plans),
        files=len(sizes),
        gathered_bytes=max(sum(map(len, parts)) for parts in sent),
        index_bytes=sizes[torch_dist.INDEX_FILE],
        save_seconds=max(each.save_seconds + (0 if each.rank else on_rank_0.seconds) for each in built),
        load_seconds=opening.seconds
        + max(each.load_seconds + _seconds_to_find(reader, each) for each in built),
    )


def _seconds_to_find(reader, plans):
    """At the layout that saved, each box that a rank reads is one chunk."""
    reader._by_corner.clear()
    with stopwatch() as watch:
        missing = [box.key for box in plans.load if not reader._same_box(box)]
    assert not missing, f"rank {plans.rank} finds no chunk of {missing[0]}"
    return watch.seconds


def _hollow_file(folder, rank, plan):
    """Each archive has one byte. Rank 0's first is Megatron's common state."""
    size, name = len(plan.chunks) + (rank == 0), f"__{rank}_0.distcp"
    (folder / name).touch()
    os.truncate(folder / name, size)
    archives = np.stack([np.arange(size), np.ones(size, np.int64), np.full(size, 2**31)], axis=1)
    return torch_dist.WrittenFile(name, size, 0, archives)


def _chunks(plan):
    return sorted((plan.tensors[place].key, *box) for place, *box in plan.chunks.tolist())


def _plans_of_stage(engine, grid, held, shards):
    by_replica = _shards_by_replica(engine, held, shards)
    weight_of = {weight.shards[0].key: weight for weight in held}
    parts = {owner: _Part(its_shards, weight_of, grid) for owner, its_shards in by_replica.items()}
    nothing, plans = _Part([], weight_of, grid), []
    for rank in range(grid.world // grid.pipeline):
        replica, tensor = divmod(rank, grid.tensor)
        dense = parts.get((False, replica), nothing).moved(tensor, 0)
        rest, tensor = divmod(rank, grid.expert_tensor)
        replica, expert = divmod(rest, grid.expert)
        experts = parts.get((True, replica), nothing).moved(tensor, expert)
        experts.chunks[:, 0] += len(dense.tensors)
        plans.append(
            RankPlan(dense.tensors + experts.tensors, np.concatenate([dense.chunks, experts.chunks]))
        )
    return plans


def _shards_by_replica(engine, held, shards):
    """What this rank and each of its replicas write, by whether it is an expert's, and by the replica."""
    found = defaultdict(list)

    def add(replica, its_shards):
        for shard in its_shards:
            if shard.replica_id[0] == 0 and shard.data.numel():
                found[_is_experts(shard), replica].append(shard)

    for share in divide(shard for shard in shards if not isinstance(shard, state_dict.UnreplicatedShard)):
        add(share.owner, share.shards)
    shards_of = {weight.tensor: weight.shards for weight in held}
    for part in engine.optimizer.chained_optimizers:
        if not isinstance(part, DistributedOptimizer) or part.is_stub_optimizer:
            continue
        moments = part.config.exp_avg_dtype, part.config.exp_avg_sq_dtype
        dtypes = dict(zip(("param", *state_dict.MOMENTS), (torch.float32, *moments), strict=True))
        for parameter, replica, start, length in _ranges(part):
            for name, dtype in dtypes.items():
                values, prefix = torch.empty(length, dtype=dtype, device="meta"), f"optimizer.state.{name}."
                cut = state_dict._shards_of_range(
                    prefix, values, start, shards_of[parameter], is_only_copy=True
                )
                add(replica, cut)
    return found


def _ranges(optimizer):
    """Each replica updates an equal part of each bucket, wherever that cuts a parameter."""
    for buffer in optimizer.buffers:
        for parameter, (start, end, number) in buffer.param_index_map.items():
            bucket = buffer.buckets[number]
            size = bucket.grad_data.numel() // buffer.data_parallel_group.size()
            start, end = start - bucket.offset, end - bucket.offset
            for replica in range(start // size, (end - 1) // size + 1):
                first, last = max(start, replica * size), min(end, (replica + 1) * size)
                yield parameter, replica, first - start, last - first


def _is_experts(shard):
    return ".experts." in shard.key


class _Part:
    """Chunks of the first tensor rank and expert rank, and how far those of the next ones lie from them."""

    def __init__(self, shards, weight_of, grid):
        self._plan = plan_rank(shards)
        self._tensor_step, self._expert_step = np.zeros((2, *self._plan.chunks.shape), np.int64)
        for place, whole in enumerate(self._plan.tensors):
            key = whole.key.split(".", 3)[3] if whole.key.startswith("optimizer.state.") else whole.key
            weight, rows = weight_of[key], self._plan.chunks[:, 0] == place
            shard = weight.shards[0]
            first = shard.prepend_axis_num
            for axis, held in enumerate(weight.tensor.shape):
                if held < whole.shape[first + axis]:
                    self._tensor_step[rows, 1 + first + axis] = shard.local_shape[axis]
            if _is_experts(shard):
                self._expert_step[rows, first] = whole.shape[first - 1] // grid.expert

    def moved(self, tensor_rank, expert_rank):
        """What is not split among the tensor ranks, the first of them writes."""
        chunks = self._plan.chunks + tensor_rank * self._tensor_step + expert_rank * self._expert_step
        return RankPlan(self._plan.tensors, chunks[self._tensor_step.any(axis=1)] if tensor_rank else chunks)
