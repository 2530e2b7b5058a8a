"""Writes one checkpoint in Megatron's `torch_dist` format, from a copy in host memory, on a thread.

Megatron's own helper processes import torch again, die with a SIGTERM to their group and can outlive their
worker. A thread does none of that, and holds the interpreter's lock only between tensors.
"""

import shutil
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.dist_checkpointing.strategies import filesystem_async
from megatron.core.dist_checkpointing.strategies.fully_parallel import FullyParallelSaveStrategyWrapper
from megatron.core.dist_checkpointing.strategies.torch import TorchDistSaveShardedStrategy

from kubetron_trainer.storage import atomic

INDEX_FILES = (".metadata", "metadata.json")


def save_strategy() -> FullyParallelSaveStrategyWrapper:
    """Data-parallel ranks share the writing of the weights that they all hold."""
    replicas = parallel_state.get_data_parallel_group(with_context_parallel=True)
    return FullyParallelSaveStrategyWrapper(
        TorchDistSaveShardedStrategy(), replicas, do_cache_distribution=True
    )


class Writer:
    """All ranks make one together, and finish it together. The tensors may change once it is made."""

    def __init__(
        self, shards: list[ShardedTensor], path: Path, strategy: FullyParallelSaveStrategyWrapper
    ) -> None:
        self._path = path
        self._sizes: dict[str, int] = {}
        self._failure: Exception | None = None
        # Finding no queue for its results, Megatron would start a process to serve one.
        filesystem_async._results_queue = SimpleQueue()
        with atomic.writing(path):
            path.mkdir(parents=True, exist_ok=True)
        request = dist_checkpointing.save(
            {"shards": shards},
            str(path),
            strategy,
            validate_access_integrity=False,  # the strategy does, at its first save
            async_sharded_save=True,
            async_strategy="mcore",
        )
        self._finalizers = request.finalize_fns
        self._thread = Thread(target=self._write, args=(request, _snapshot(request)), daemon=True)
        self._thread.start()

    @property
    def is_writing(self) -> bool:
        return self._thread.is_alive()

    def finish(self) -> dict[str, int]:
        """Waits for every rank's files and writes their index. Rank 0 gets the size of each file."""
        self._thread.join()
        with atomic.writing(self._path):
            if self._failure:
                raise self._failure
            for finalize in self._finalizers:
                finalize()
            # Each writer measures its own files: another node's view of them may lag.
            gathered: list[Any] | None = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
            dist.gather_object(self._sizes, gathered)
            if gathered is None:
                return {}
            for name in INDEX_FILES:
                atomic.sync(self._path / name)
            index = {name: (self._path / name).stat().st_size for name in INDEX_FILES}
        return index | {name: size for sizes in gathered for name, size in sizes.items()}

    def _write(self, request: Any, buckets: list[Any]) -> None:
        if not buckets:
            return
        try:
            rank, _, results = request.async_fn_args
            request.async_fn(rank, buckets, results)  # it syncs each file
            outcome = results.get_nowait()
            if isinstance(outcome, Exception):  # Megatron has logged the system's error, and dropped it
                free = shutil.disk_usage(self._path).free / 2**30
                raise OSError(f"a shard failed, with {free:.1f} GiB free (the log has the system's error)")
            results.put(outcome)
            self._sizes = {name: Path(file).stat().st_size for file, name, _ in buckets}
        except Exception as error:
            self._failure = error


def _snapshot(request: Any) -> list[Any]:
    if request.preload_fn is None:  # this rank has nothing to write
        return []
    buckets: list[Any] = request.preload_fn()
    if torch.cuda.is_available():
        return buckets
    # Moving a CPU tensor to the host copies nothing.
    return [
        (file, name, (objects, [(item, tensor.clone()) for item, tensor in tensors]))
        for file, name, (objects, tensors) in buckets
    ]
