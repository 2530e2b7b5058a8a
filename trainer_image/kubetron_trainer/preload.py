"""Imported by the fork server of CPU workers, so that each starts with its imports done.

Nothing here may start a thread: a fork would copy its locks without it.
"""

import os
from importlib import import_module

from kubetron_trainer import quiet
from kubetron_trainer.kernels.device import stay_on_cpu

SLOW_IMPORTS = (
    "kubetron_trainer.worker",
    "kubetron_trainer.training.start",
    # torch and Megatron import these in the middle of the first step or save.
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.utils.tensorboard",
    "megatron.core.dist_checkpointing.strategies.filesystem_async",
    "megatron.core.models.mimo",
)

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # or importing numpy starts a pool
quiet.hide_noise()
stay_on_cpu()
for name in SLOW_IMPORTS:
    import_module(name)
