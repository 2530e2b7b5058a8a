"""As much of a GPU as Transformer Engine's constructors ask for. No kernel can run on it."""

import sys
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock, patch

import torch
import torch.distributed as dist
from transformer_engine.pytorch import quantization, utils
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
    def of_generation(self, generation):
        """Transformer Engine keeps what it has learned of a GPU, so it is made to forget."""
        utils._get_device_compute_capability.cache_clear()
        known = ("_FP8_SUPPORT", "_MXFP8_SUPPORT", "_NVFP4_SUPPORT", "_FP8_BLOCK_SCALING_SUPPORT")
        with (
            patch.object(self, "generation", generation),
            patch.multiple(quantization, **dict.fromkeys(known)),
        ):
            yield
        utils._get_device_compute_capability.cache_clear()

    def _properties(self, device=None):
        return SimpleNamespace(major=self.generation, minor=0, multi_processor_count=132)


@contextmanager
def overlap_buffers():
    """Lets `initialize_ub` run for one rank after another, all but its mapping of other devices' memory."""
    initialize, new_group = base.initialize_ub, dist.new_group

    def afresh(*args, **kwargs):
        base.destroy_ub()
        with (
            patch.object(dist, "new_group", group := partial(fake_group, new_group)),
            patch.object(dist.distributed_c10d, "new_group", group),
        ):
            initialize(*args, **kwargs)

    def fake_group(make, *args, backend=None, **kwargs):
        return make(*args, **kwargs)

    with (
        patch.object(base, "initialize_ub", side_effect=afresh) as spy,
        patch.multiple(
            base.tex,
            device_supports_multicast=lambda: True,
            get_stream_priority_range=lambda: (0, -1),
            **{name: Mock() for name in ("CommOverlap", "CommOverlapP2P", "CommOverlapHelper")},
        ),
    ):
        try:
            yield spy
        finally:
            base.destroy_ub()


def _answer(question, fake):
    """torch itself must go on believing that there is no GPU."""
    real = getattr(torch.cuda, question)

    def answer(*args, **kwargs):
        caller = sys._getframe(1).f_globals["__name__"]
        return (fake if caller.startswith(("megatron.", "transformer_engine.")) else real)(*args, **kwargs)

    patch.object(torch.cuda, question, answer).start()
