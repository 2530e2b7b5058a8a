"""The internals of Megatron's asynchronous save."""

from queue import SimpleQueue

from megatron.core.dist_checkpointing.strategies import filesystem_async
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.planner import WriteItem
from torch.distributed.checkpoint.storage import WriteResult


def use_local_results_queue() -> None:
    """Gives the next save a fresh queue in this process. Megatron would start a process to serve one."""
    filesystem_async._results_queue = SimpleQueue()


def write_result(item: WriteItem, file: str, offset: int, length: int, checksum: int) -> WriteResult:
    """An archive's entry in `.metadata`. torch pickles the checksum with it, and its reader ignores that."""
    place = filesystem._StorageInfo(file, offset, length)
    vars(place)["checksum"] = checksum
    return WriteResult(item.index, length, place)
