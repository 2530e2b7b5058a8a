"""Any rank of any recipe at full size: on the meta device, over torch's fake process group.

Import it in a worker, or in the environment of `make test-te`.
"""

from contextlib import contextmanager
from unittest.mock import patch

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

from kubetron.parallelism.grid import Grid
from kubetron.recipe.features import without_droppable_options
from kubetron_trainer.compat import cpu
from kubetron_trainer.distributed import initialize_model_parallel
from kubetron_trainer.families.registry import family_of
from kubetron_trainer.kernels import attention
from kubetron_trainer.kernels.local import TorchKernels
from kubetron_trainer.models.build import bare_chunks
from kubetron_trainer.models.config import transformer_config
from kubetron_trainer.training.optimizer import LossScaler

META = torch.device("meta")
aten = torch.ops.aten


@contextmanager
def as_rank(recipe, rank):
    """Makes this process one rank of a run. The others are imagined, and collectives do nothing."""
    grid = Grid.of(recipe)
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=grid.world)
    try:
        initialize_model_parallel(grid)
        yield
    finally:
        leave_groups()


def leave_groups():
    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()


@contextmanager
def without_memory():
    """What asks for a GPU gets the meta device. Its values read as 0."""
    named = torch.Tensor.type

    def cuda_type(tensor, *args, **kwargs):
        result = named(tensor, *args, **kwargs)
        return f"torch.cuda.{result.rpartition('.')[2]}" if isinstance(result, str) else result

    def read_scale(scaler):
        with patch.object(scaler._scalers[0], "_scale", torch.ones(1, device="cpu")):
            return real_read(scaler)

    def mask(*shape):
        return torch.empty(shape, dtype=torch.bool, device=META)

    real_read = LossScaler._read
    with (
        patch.object(cpu, "CPU", META),
        patch.object(torch.cuda, "current_device", lambda: "meta"),
        patch.object(torch.Tensor, "type", cuda_type),
        patch.object(torch.Tensor, "cuda", lambda tensor, *_, **__: tensor.to(META)),
        patch.object(LossScaler, "_read", read_scale),  # 0 is no scale
        patch("kubetron_trainer.models.build.initialize", lambda *_: None),  # there are no values to draw
        patch.object(attention, "causal_lower_right", mask),  # a dispatch mode cannot make its subclass
        _Shapes(),
    ):
        yield


def meta_chunks(recipe):
    """The rank's model alone, under the torch kernels."""
    recipe, kernels = without_droppable_options(recipe), TorchKernels()
    with without_memory(), META:
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        return bare_chunks(recipe, family_of(recipe).chunk, transformer_config(recipe, kernels), kernels)


def elements(chunks):
    return sum(parameter.numel() for chunk in chunks for parameter in chunk.parameters())


class _Shapes(TorchDispatchMode):
    """Reads meta tensors as zeros, and remembers what each operation makes of each set of shapes.

    torch works most of them out in Python, which takes ten times as long, and every layer asks the same.
    """

    _results = {}  # noqa: RUF012  # for all ranks that a process plays

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled, and the guard against it is slow

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        if func is aten._local_scalar_dense.default and args[0].is_meta:
            return torch.zeros((), dtype=args[0].dtype, device="cpu").item()
        if func is aten._to_copy.default and args[0].is_meta and kwargs.get("device", META) != META:
            return torch.zeros(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype), device="cpu")
        if func is aten.copy_.default and args[1].is_meta and not args[0].is_meta:
            return args[0].zero_()
        try:
            key = func, _described(args), _described(kwargs.items())
            return self._results[key](args)
        except TypeError:  # not on the meta device
            return func(*args, **kwargs)
        except KeyError:
            result = func(*args, **kwargs)
        if remake := _remaker(func, args, result):
            self._results[key] = remake
        return result


def _described(values):
    return tuple(map(_describe, values))


def _describe(value):
    if isinstance(value, torch.Tensor):
        if not value.is_meta:
            raise TypeError
        return value.shape, value.stride(), value.dtype
    return _described(value) if isinstance(value, list | tuple) else (type(value), value)


def _remaker(func, args, result):
    """A function that gives a result like this one, or None if only the operation itself can."""
    if func._schema.is_mutable:
        is_plain = torch.Tag.inplace_view not in func.tags and args and result is args[0]
        return (lambda args: args[0]) if is_plain else None
    results = result if isinstance(result, list | tuple) else [result]
    if not all(isinstance(each, torch.Tensor) and each.is_meta for each in results):
        return None
    layouts, kind = _described(results), type(result)

    def remake(_):
        made = [
            aten.empty_strided.default(shape, strides, dtype=dtype, device=META)
            for shape, strides, dtype in layouts
        ]
        return kind(made) if kind in (list, tuple) else made[0]

    return remake
