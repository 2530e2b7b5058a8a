"""As much of a GPU as Transformer Engine's constructors ask for. No kernel can run on it."""

import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
from transformer_engine.pytorch.module import base

from kubetron_trainer.compat import cpu

HOPPER, BLACKWELL = 9, 10


class Gpu:
    """Make it once Transformer Engine and Megatron are imported, so that their imports see the truth."""

    def __init__(self):
        self.generation = HOPPER
        cpu.adapt_torch()
        _answer("is_available", lambda: True)
        _answer("get_device_properties", self._properties)

    @contextmanager
    def without_memory(self):
        """Tensors land on the meta device, and otherwise on the CPU."""
        meta, named = torch.device("meta"), torch.Tensor.type

        def cuda_type(tensor, *args, **kwargs):
            result = named(tensor, *args, **kwargs)
            return f"torch.cuda.{result.rpartition('.')[2]}" if isinstance(result, str) else result

        with (
            patch.object(cpu, "CPU", meta),
            patch.object(torch.cuda, "current_device", lambda: "meta"),
            patch.object(torch.Tensor, "type", cuda_type),
            patch("kubetron_trainer.models.build.initialize"),  # there are no values to draw
            meta,
        ):
            yield meta

    def _properties(self, device=None):
        return SimpleNamespace(major=self.generation, minor=0, multi_processor_count=132)


@contextmanager
def overlap_buffers():
    """`initialize_ub` would map other devices' memory. Its mock refuses arguments that it does not take."""
    with (
        patch.object(base, "initialize_ub", autospec=True) as mock,
        patch.object(base, "_ub_initialized", False),
    ):
        mock.side_effect = lambda *_, **__: setattr(base, "_ub_initialized", True)
        yield mock


def _answer(question, fake):
    """torch itself must go on believing that there is no GPU."""
    real = getattr(torch.cuda, question)

    def answer(*args, **kwargs):
        caller = sys._getframe(1).f_globals["__name__"]
        return (fake if caller.startswith(("megatron.", "transformer_engine.")) else real)(*args, **kwargs)

    patch.object(torch.cuda, question, answer).start()
