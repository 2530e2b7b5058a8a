"""One rank, from its start to its end. Megatron is imported only once the device is ready for it."""

from collections.abc import Iterator
from contextlib import contextmanager

from kubetron.report import Activity, Cause
from kubetron_trainer import quiet
from kubetron_trainer.assignment import Assignment, Link, TrainingError
from kubetron_trainer.kernels.device import claim_device

SAVE_MEMORY = (
    "lower training.microBatchSize, set training.recompute.granularity, "
    "or raise parallelism.tensor, pipeline or context"
)


def train(assignment: Assignment, link: Link) -> bool:
    """True once the last step is trained and saved; False after saving and stopping on request.

    A rank that raises leaves its connections open, so that the others wait and the true error is the first.
    """
    if assignment.rank == 0:
        link.tell(Activity.STARTING)
    quiet.hide_noise()
    device = claim_device(assignment)

    from kubetron_trainer.training.start import run

    with _naming_out_of_memory():
        return run(assignment, link, device)


@contextmanager
def _naming_out_of_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # Only torch's GPU allocator has an error type. NCCL, cuBLAS and the CPU's allocator have words.
        signs = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")
        if not isinstance(error, MemoryError) and not any(sign in str(error) for sign in signs):
            raise
        detail = str(error).partition("\n")[0][:300]
        raise TrainingError(Cause.OUT_OF_MEMORY, f"out of memory ({detail}); {SAVE_MEMORY}") from error
