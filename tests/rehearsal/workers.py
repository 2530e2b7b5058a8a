"""What the tests call in a worker, since their own process never imports Megatron."""

import gc
import warnings

from tests.rehearsal.variants import for_torch_kernels


def under_torch(recipe, before=None, *, trains=True):
    """The rehearsal under the torch kernels. `before` may break something first."""
    from kubetron_trainer.kernels.local import TorchKernels
    from tests.rehearsal.ranks import rehearse, train

    warnings.filterwarnings("ignore", "Using a large number of experts")
    gc.disable()  # the worker is short-lived, and its millions of objects are slow to go through
    if before:
        before()
    return rehearse(for_torch_kernels(recipe), TorchKernels(), train if trains else lambda _: None)
