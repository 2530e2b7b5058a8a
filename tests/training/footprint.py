"""What one rank of any layout really allocates. Its collectives are faked: values are wrong, sizes right.

Call `measure` in a process of its own.
"""

from collections import Counter
from dataclasses import dataclass


@dataclass
class Footprint:
    """In bytes."""

    weights: int
    gradients: int
    optimizer: int
    saved: int
    """The most that autograd held after any forward pass."""
    peak: int
    """What torch's GPU allocator says."""


class SavedTensors:
    """Counts each storage once, for as long as autograd holds a tensor of it."""

    def __init__(self, parameters):
        self.parameters, self.holders, self.most = parameters, Counter(), 0

    def pack(self, tensor):
        return _Saved(self.holders, tensor.detach(), is_counted=not self._is_weight(tensor))

    def look(self, *_):
        self.most = max(self.most, sum(size for (_, size), count in self.holders.items() if count))

    def _is_weight(self, tensor):
        return id(tensor) in self.parameters or id(tensor._base) in self.parameters


class _Saved:
    def __init__(self, holders, tensor, is_counted):
        storage = tensor.untyped_storage()
        self.holders, self.tensor, self.key = (
            holders,
            tensor,
            (storage.data_ptr(), storage.nbytes() * is_counted),
        )
        holders[self.key] += 1

    def __del__(self):
        self.holders[self.key] -= 1


def measure(recipe, pipeline_rank=0):
    import torch

    engine, batches = start_rank(recipe, pipeline_rank)
    parameters = [parameter for chunk in engine.chunks for parameter in chunk.parameters()]
    if recipe.resources.on_gpu:  # the first step compiles, and tries kernels on copies of their inputs
        while_building = torch.cuda.max_memory_allocated()
        engine.train(1, batches.starting_at(0))
        torch.cuda.reset_peak_memory_stats()
        engine.train(2, batches.starting_at(0))
    peak = max(while_building, torch.cuda.max_memory_allocated()) if recipe.resources.on_gpu else 0
    saved = SavedTensors({id(getattr(parameter, "orig_param", parameter)) for parameter in parameters})
    for chunk in engine.chunks:
        chunk.register_forward_hook(saved.look)
    with torch.autograd.graph.saved_tensors_hooks(saved.pack, lambda held: held.tensor):
        engine.train(3, batches.starting_at(0))
    gradients = [parameter.main_grad for parameter in parameters if hasattr(parameter, "main_grad")]
    state = _optimizer_state(engine, recipe)
    if recipe.parallelism.fsdp:
        parameters = [values for chunk in engine.chunks for _, values, _ in chunk.ranges()]
    return Footprint(_bytes(parameters), _bytes(gradients), _bytes(state), saved.most, peak)


def start_rank(recipe, pipeline_rank):
    import torch
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from kubetron.parallelism.grid import Grid
    from kubetron.recipe.features import without_droppable_options
    from kubetron_trainer import quiet
    from kubetron_trainer.data_formats import mock_splits, open_loader

    quiet.hide_noise()
    from kubetron_trainer.distributed import initialize_model_parallel
    from kubetron_trainer.kernels.local import TorchKernels
    from kubetron_trainer.training.engine import Engine

    recipe, grid = without_droppable_options(recipe), Grid.of(recipe)
    rank = pipeline_rank * grid.world // grid.pipeline
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=grid.world)
    initialize_model_parallel(grid)
    device = torch.device("cuda" if recipe.resources.on_gpu else "cpu")
    return Engine(recipe, TorchKernels(), device), open_loader(mock_splits(recipe).train, recipe, device)


def _optimizer_state(engine, recipe):
    has_copies = recipe.training.precision != "fp32" or recipe.parallelism.fsdp
    for part in engine.optimizer.chained_optimizers:
        for updated in part.get_parameters():
            state = part.optimizer.state[updated]
            yield from [state["exp_avg"], state["exp_avg_sq"], *[updated] * has_copies]


def _bytes(tensors):
    return sum(getattr(tensor, "_local_tensor", tensor).nbytes for tensor in tensors)
