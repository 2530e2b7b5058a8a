"""The entry points of a worker, which is one rank. Megatron is imported only once the device is ready."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module

from kubetron.report import Activity, Cause
from kubetron_trainer import hub, quiet
from kubetron_trainer.contract import LauncherChannel, WorkerContext
from kubetron_trainer.device import bind_to_numa_node, hide_libraries, select_device, stay_on_cpu
from kubetron_trainer.errors import TrainingError

OUT_OF_MEMORY_ADVICE = (
    "lower training.microBatchSize, set training.recompute.granularity, "
    "or raise parallelism.tensor, pipeline or context"
)
SLOW_IMPORTS = (
    "kubetron_trainer.training.run",
    # torch and Megatron import these in the middle of the first step or save.
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.utils.tensorboard",
    "megatron.core.dist_checkpointing.strategies.filesystem_async",
    "megatron.core.models.mimo",
)


@cache
def warm_up(*, on_gpu: bool) -> None:
    """Does the slow imports ahead of training. It takes no device, so it can run beside a live worker."""
    quiet.hide_noise()
    hide_libraries()
    gc.disable()  # imports make many objects and free few, so collecting among them is wasted
    try:
        if not on_gpu:
            stay_on_cpu()
        elif not import_module("torch").cuda.is_available():
            return  # `train` will say so
        for name in SLOW_IMPORTS:
            import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def record_collectives(ctx: WorkerContext) -> int:
    """Dumps the flight recorder in a stall, and returns how many collectives this rank waits for."""
    from kubetron_trainer import flight_recorder

    return flight_recorder.dump(ctx)


def train(ctx: WorkerContext, channel: LauncherChannel) -> bool:
    """Trains this rank. Returns True once the last step is saved, or False after a requested stop.

    A rank that raises leaves its connections open, so that the others wait and the true error is the first.
    """
    if ctx.rank == 0:
        channel.send(Activity.STARTING)
    quiet.hide_noise()
    device = select_device(ctx)

    from kubetron_trainer.checkpoints.base_copy import released_on_refusal
    from kubetron_trainer.training.progress import WaitReporter
    from kubetron_trainer.training.run import run_rank

    bind_to_numa_node(device)
    reporter = WaitReporter(channel)
    with (
        hub.waiting(ctx.recipe.recovery.deadlines.download, reporter.report_wait),
        _wrap_out_of_memory(),
        released_on_refusal(ctx.run_dir, ctx.generation),
        ctx.run_dir.checkpoints.noting_failed_loads(ctx.generation),
    ):
        return run_rank(ctx, reporter, device)


@contextmanager
def _wrap_out_of_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # Only torch's GPU allocator has an error type. NCCL, cuBLAS and the CPU's allocator have words.
        signs = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")
        if not isinstance(error, MemoryError) and not any(sign in str(error) for sign in signs):
            raise
        detail = str(error).partition("\n")[0][:300]
        raise TrainingError(
            Cause.OUT_OF_MEMORY, f"out of memory ({detail}); {OUT_OF_MEMORY_ADVICE}"
        ) from error
