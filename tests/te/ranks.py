"""Makes this process one rank of a run."""

import os
from contextlib import contextmanager

import torch.distributed as dist
from megatron.core import parallel_state
from torch.testing._internal.distributed.fake_pg import FakeStore

from kubetron.parallelism.grid import Grid
from kubetron_trainer.distributed import initialize_model_parallel


@contextmanager
def rank_of(recipe, pipeline_rank=0):
    """Where the run has other ranks they are imagined, and collectives do nothing."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    grid = Grid.of(recipe)
    backend, store = ("fake", FakeStore()) if grid.world > 1 else ("gloo", dist.HashStore())
    rank = pipeline_rank * grid.world // grid.pipeline
    dist.init_process_group(backend, store=store, rank=rank, world_size=grid.world)
    try:
        initialize_model_parallel(grid)
        yield
    finally:
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()
