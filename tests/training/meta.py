"""Megatron's own model for any rank of any recipe, on the meta device. Call these inside a worker."""

from contextlib import contextmanager
from unittest.mock import patch


@contextmanager
def as_rank(recipe, rank):
    import torch
    from megatron.core import parallel_state, tensor_parallel
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from kubetron.parallelism.grid import Grid
    from kubetron_trainer.distributed import initialize_model_parallel

    grid = Grid.of(recipe)
    patch.object(torch.cuda, "current_device", lambda: torch.device("meta")).start()
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=grid.world)
    try:
        initialize_model_parallel(grid)
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        yield
    finally:
        parallel_state.destroy_model_parallel()
        torch.distributed.destroy_process_group()


def meta_chunks(recipe):
    import torch

    from kubetron.recipe.features import without_droppable_options
    from kubetron_trainer.families.registry import family_of
    from kubetron_trainer.kernels.local import TorchKernels
    from kubetron_trainer.models.build import bare_chunks
    from kubetron_trainer.models.config import transformer_config

    recipe, kernels = without_droppable_options(recipe), TorchKernels()
    with torch.device("meta"):
        return bare_chunks(recipe, family_of(recipe).chunk, transformer_config(recipe, kernels), kernels)


def elements(chunks):
    return sum(parameter.numel() for chunk in chunks for parameter in chunk.parameters())
