"""The internals of Megatron's asynchronous save."""

from queue import SimpleQueue

from megatron.core.dist_checkpointing.strategies import filesystem_async


def use_local_results_queue() -> None:
    """Gives the next save a fresh queue in this process. Megatron would start a process to serve one."""
    filesystem_async._results_queue = SimpleQueue()
