"""The rehearsal of one recipe: a rank of each role is built, loads, trains and saves."""

from contextlib import contextmanager, redirect_stdout
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest.mock import Mock, patch

import torch
import torch.distributed as dist

from kubetron.parallelism.grid import Grid
from kubetron.planning.parameters import rank_parameters, rank_trained_parameters
from kubetron.recipe.launch import Launch
from kubetron_trainer import distributed
from kubetron_trainer.checkpoints import save, torch_dist
from kubetron_trainer.contract import WorkerContext
from kubetron_trainer.data.loader import MicroBatchLoader
from kubetron_trainer.data.types import Splits
from kubetron_trainer.data_formats import mock_splits
from kubetron_trainer.storage.run_dir import RunDir
from kubetron_trainer.storage.train_state import TrainState
from kubetron_trainer.training.engine import Engine
from kubetron_trainer.training.progress import ProgressReporter
from kubetron_trainer.training.stragglers import WINDOW_STEPS
from kubetron_trainer.training.trainer import Trainer
from tests.rehearsal.checkpoint import plan_on_rank, rehearse_checkpoint
from tests.rehearsal.matching import Trace, match
from tests.rehearsal.meta import META, elements, leave_groups, without_memory
from tests.rehearsal.recorder import Recorder
from tests.rehearsal.results import Rehearsal
from tests.rehearsal.shortcuts import even_routing, one_pass_a_chunk
from tests.rehearsal.variants import edited
from tests.training.harness import RecordingChannel

# Megatron overlaps its reductions from a run's second step on. The last also compares the ranks' speeds.
LAST_STEP, STEPS = WINDOW_STEPS, 2
SHORT = {
    "training": {"steps": LAST_STEP, "gcEverySteps": 0},
    "evaluation": {"everySteps": LAST_STEP, "batches": 2, "testBatches": 0},
    "logging": {"tensorboard": False},
}


class BuiltRank(NamedTuple):
    ctx: WorkerContext
    comm: distributed.Communicator
    engine: Engine
    trace: Trace
    shards: list


def roles(grid):
    """The first rank of each pipeline stage, and the last of the two that have more than layers.

    A stage's last rank differs from its first in each of its groups. The last stage comes first, since it has
    every kind of parameter, of which Megatron's optimizer tells all ranks.
    """
    size = grid.world // grid.pipeline
    return sorted({*range(0, grid.world, size), size - 1, grid.world - 1}, reverse=True)


def rehearse(recipe, kernels, work):
    """Calls `work` with a `BuiltRank` of each role. Raises unless their collectives and plans fit."""
    recipe, grid = edited(recipe, SHORT), Grid.of(recipe)
    traces, plans, heard = [], [], {}
    for rank in roles(grid):
        recorder = Recorder(grid, rank, heard)
        with _worker(recipe, rank) as (ctx, comm), without_memory(), recorder.recording():
            with META:
                engine = Engine(recipe, kernels, META)
            _check_parameters(recipe, engine.chunks, recorder.trace.stage)
            plans.append(plan_on_rank(engine, grid, rank))
            work(BuiltRank(ctx, comm, engine, recorder.trace, plans[-1].shards))
        traces.append(recorder.trace)
    match(traces)
    return Rehearsal(traces, rehearse_checkpoint(plans))


def train(rank):
    """Runs the real loop through two steps, an evaluation and a save."""
    ctx, comm, engine, trace, shards = rank
    samples, channel = _Repeated(ctx.recipe), RecordingChannel()

    def gather_own(mine, gather=comm.gather_on_rank_0):
        with patch.object(comm, "size", 1):
            return gather(mine)

    with (
        redirect_stdout(StringIO()),  # a loss of 0
        one_pass_a_chunk(trace),
        even_routing(),
        patch.object(MicroBatchLoader, "_to_device", _to_meta),
        patch.object(save, "checkpointed_shards", lambda *_: shards),
        # `rehearse_checkpoint` does these, once all ranks have been heard.
        patch.object(comm, "gather_on_rank_0", gather_own),
        patch.multiple(save, merge_plans=Mock(), HostCopy=Mock()),
        patch.multiple(torch_dist, write_shards=lambda *_: None, write_index=lambda *_: {}),
        patch.object(save.CheckpointSaver, "_commit"),
    ):
        splits, state = Splits(samples, samples, order=""), TrainState(step=LAST_STEP - STEPS)
        assert Trainer(ctx, channel, comm, ProgressReporter(ctx, channel), engine, splits, state).run()


def _check_parameters(recipe, chunks, stage):
    trained = sum(each.numel() for chunk in chunks for each in chunk.parameters() if each.requires_grad)
    frozen = rank_parameters(recipe, stage) if recipe.peft.is_on else 0
    assert trained == rank_trained_parameters(recipe, stage) == elements(chunks) - frozen


@contextmanager
def _worker(recipe, rank):
    join = dist.init_process_group
    with (
        TemporaryDirectory() as folder,
        patch.object(distributed, "_open_store", lambda *_: dist.HashStore()),
        patch.object(dist, "init_process_group", lambda _, **options: join("fake", **options)),
    ):
        run_dir, world = RunDir(Path(folder)), recipe.resources.devices
        generation = run_dir.fence.claim_first()
        ctx = WorkerContext(Launch.as_given(recipe), recipe, run_dir, generation, rank, 0, world, key=b"key")
        try:
            yield ctx, distributed.Communicator(ctx, META)
        finally:
            leave_groups()


class _Repeated:
    """A dataset of one sample, of the full length."""

    def __init__(self, recipe):
        self._sample = mock_splits(recipe).train[0]
        if recipe.data.is_sft:
            self._sample["lengths"] = torch.tensor([recipe.training.sequence_length])

    def __getitem__(self, index):
        return self._sample


def _to_meta(loader, tensors):
    return {name: rows.to(META) for name, rows in tensors.items()}
