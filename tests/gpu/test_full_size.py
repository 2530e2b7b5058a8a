"""One rank of a preset at its full size, with faked collectives: its memory, and what a save stalls it for.

A case needs the GPU to itself. On the CPU the models are shrunk, and the allocator has no figures.
"""

import os
import shutil
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import reduce
from multiprocessing import get_context

import pytest

from kubetron.manifests.pod import default_variables
from kubetron.parallelism.grid import Grid
from kubetron.planning.memory.estimate import memory_by_rank
from kubetron.planning.storage import GIB
from kubetron.recipe.launch import Launch
from kubetron.recipe.merge import merge
from kubetron.recipe.resolve import find_basis, resolve
from kubetron_trainer.contract import WorkerContext
from kubetron_trainer.launcher.agent.gpu_variables import gpu_variables
from kubetron_trainer.storage.run_dir import RunDir
from kubetron_trainer.storage.train_state import TrainState
from tests.gpu.runs import DEVICE, training
from tests.gpu.test_memory import EVEN_EXPERTS
from tests.training.footprint import start_rank
from tests.training.harness import RecordingChannel

FIXED_SEGMENTS = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False"}
# The preset, the pipeline rank, and the variables that differ from the launcher's.
CASES = {
    "llama3_70b": ("llama3_70b", 1, {}),
    "qwen3_235b_a22b": ("qwen3_235b_a22b", 1, {}),
    "llama3_8b": ("llama3_8b", 0, {}),
    "llama3_70b-fixed-segments": ("llama3_70b", 1, FIXED_SEGMENTS),
}
NARROW = {
    "model": {"hiddenSize": 64, "ffnHiddenSize": 32, "headDim": 8, "vocabSize": 1000},
    "training": {"sequenceLength": 16},
}


@dataclass
class Figures:
    """In seconds and bytes."""

    first_step: float
    allocated: int
    reserved: int
    planning: float
    stall: float
    saved: int
    copy: float
    """One plain copy of as many bytes to the host."""


def recipe_for(preset):
    """With just enough micro-batches to fill the pipeline: more would add time, and no memory."""

    def resolved(*changes):
        spec = reduce(merge, changes, {"preset": preset, "resources": {"device": DEVICE}})
        return resolve(spec, find_basis(spec, {}), folder="test")

    whole = resolved()
    grid, settings, has_experts = Grid.of(whole), whole.training, whole.model.moe.experts
    batch = min(settings.global_batch_size, 2 * grid.pipeline * grid.data * settings.micro_batch_size)
    changes = [training(kernels="torch", globalBatchSize=batch), EVEN_EXPERTS if has_experts else {}]
    if DEVICE == "cpu":
        changes += [NARROW, {"model": {"moe": {"ffnHiddenSize": 8}}} if has_experts else {}]
    return resolved(*changes)


def measure(recipe, pipeline_rank, variables, folder):
    os.environ.update(default_variables(recipe))
    os.environ.update(gpu_variables(recipe) | variables)
    if DEVICE == "cpu":
        import kubetron_trainer.preload  # noqa: F401
    import torch

    from kubetron_trainer.checkpoints.save import CheckpointSaver
    from kubetron_trainer.distributed import Communicator

    on_gpu = recipe.resources.on_gpu

    def timed(function, *args):
        began = time.monotonic()
        result = function(*args)
        if on_gpu:
            torch.cuda.synchronize()
        return time.monotonic() - began, result

    class LoneRank(Communicator):
        """Any rank but the first, which alone needs the others' answers."""

        def __init__(self):
            self.device = torch.device("cuda" if on_gpu else "cpu")
            self.rank, self.size, self.is_rank_0 = 1, recipe.resources.devices, False

        def gather_on_rank_0(self, mine):
            return []

    engine, batches = start_rank(recipe, pipeline_rank)
    comm, launch = LoneRank(), Launch.as_given(recipe)
    ctx = WorkerContext(launch, recipe, RunDir(folder), 1, comm.rank, 0, comm.size)
    planning, saver = timed(CheckpointSaver, ctx, RecordingChannel(), comm, engine.chunks, engine.optimizer)
    first_step, _ = timed(engine.train, 1, batches.starting_at(0))
    if on_gpu:  # the first step compiles, and tries kernels on copies of their inputs
        torch.cuda.reset_peak_memory_stats()
    timed(engine.train, 2, batches.starting_at(0))
    stall, _ = timed(saver.begin, TrainState(step=2))
    peaks = (torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()) if on_gpu else (0, 0)
    saver.wait_and_commit()
    saved = sum(file.stat().st_size for file in folder.rglob("*.distcp"))

    source = torch.zeros(min(saved, GIB // 4), dtype=torch.uint8, device=comm.device)
    target = torch.zeros(len(source), dtype=torch.uint8, pin_memory=on_gpu)
    copy = min(timed(target.copy_, source)[0] for _ in range(3)) * saved / len(source)
    return Figures(first_step, *peaks, planning, stall, saved, copy)


@pytest.mark.parametrize("case", CASES)
def test_a_rank_has_the_planned_peak_and_saves(case, tmp_path):
    preset, rank, variables = CASES[case]
    recipe = recipe_for(preset)
    planned = memory_by_rank(recipe)[rank].total
    try:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            real = pool.submit(measure, recipe, rank, variables, tmp_path).result()
    finally:
        shutil.rmtree(tmp_path)  # tens of GB
    print(
        f"\nmemory of {Grid.of(recipe)}, pipeline rank {rank}: planned {planned / GIB:.2f}, allocated "
        f"{real.allocated / GIB:.2f}, reserved {real.reserved / GIB:.2f} GiB; "
        f"first step {real.first_step:.0f} s"
        f"\nsave of {real.saved / GIB:.2f} GiB: planned and pinned in {real.planning:.1f} s, "
        f"stall {real.stall:.3f} s, {real.stall / real.copy:.2f} times one copy"
    )
    assert real.saved > 0
    if DEVICE == "gpu":
        assert planned == pytest.approx(real.allocated, rel=0.05)
