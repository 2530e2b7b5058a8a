"""Asynchronous saves: begun on all ranks, written beside training, then committed by rank 0.

The format is Megatron's `torch_dist`. Each rank writes its shards on a thread, from a copy in host memory.
Megatron's own helper processes import torch again, die with a SIGTERM to their group and can outlive their
worker. A thread does none of that, and holds the interpreter's lock only between tensors. It also takes
the checksums, of the bytes on their way to the file.
"""

import io
import os
import time
from collections.abc import Buffer
from pathlib import Path
from threading import Thread
from typing import Any, BinaryIO

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.dist_checkpointing.strategies.fully_parallel import FullyParallelSaveStrategyWrapper
from megatron.core.dist_checkpointing.strategies.torch import TorchDistSaveShardedStrategy
from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer import ChainedOptimizer
from torch.distributed.checkpoint.planner import WriteItem
from torch.distributed.checkpoint.storage import WriteResult

from kubetron.report import Cause
from kubetron_trainer.checkpoints.index import BACKEND_FILE, INDEX_FILE
from kubetron_trainer.checkpoints.state_dict import checkpointed_weights, model_shards, optimizer_shards
from kubetron_trainer.compat.checkpointing import use_local_results_queue, write_result
from kubetron_trainer.contract import LauncherChannel, WorkerContext
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.storage import atomic
from kubetron_trainer.storage.damage import (
    DamagedCheckpointError,
    checksum_in_file,
    checksum_of,
    joined_checksum,
)
from kubetron_trainer.storage.train_state import TrainState


class CheckpointSaver:
    """Saves and commits a run's checkpoints, one save at a time.

    All ranks must call `begin` and `wait_and_commit` at the same steps.
    """

    def __init__(
        self,
        ctx: WorkerContext,
        channel: LauncherChannel,
        chunks: list[DistributedDataParallel],
        optimizer: ChainedOptimizer,
    ) -> None:
        self._ctx, self._channel, self._chunks, self._optimizer = ctx, channel, chunks, optimizer
        self._settings = ctx.recipe.checkpoint
        self._strategy = _save_strategy()
        self._pending: tuple[TrainState, ShardWriter] | None = None
        self._last_begun = time.monotonic()

    @property
    def is_overdue(self) -> bool:
        """Whether `checkpoint.everyMinutes` have passed since the last save began, by this rank's clock."""
        return 0 < self._settings.every_minutes * 60 <= time.monotonic() - self._last_begun

    @property
    def is_pending(self) -> bool:
        """Whether a save has begun and is not yet committed."""
        return self._pending is not None

    @property
    def is_writing(self) -> bool:
        """Whether this rank is still writing its shards."""
        return self._pending is not None and self._pending[1].is_writing

    def ensure_on_time(self) -> None:
        """Fails a write that hangs. Steps go on beside it, so the launcher would never see it."""
        allowed = self._ctx.recipe.recovery.deadlines.save
        if self._pending and self.is_writing and time.monotonic() - self._last_begun > allowed:
            raise TrainingError(
                Cause.STALLED,
                f"step {self._pending[0].step} has not been written in {allowed} s "
                "(recovery.deadlines.save); check the volume, and this node's mount of it",
            )

    def would_be_among_best(self, state: TrainState) -> bool:
        """Whether `checkpoint.keepBest` would keep a checkpoint of `state`. Only one rank may ask."""
        with atomic.writing(self._ctx.run_dir.checkpoints.path):
            best_scores = self._best().get(state.validation_key(self._settings.monitor), {}).values()
        score = state.score(self._settings.monitor)
        return score is not None and (len(best_scores) < self._settings.keep_best or score < max(best_scores))

    def begin(self, state: TrainState) -> None:
        """Commits the save before, copies the tensors to the host, and starts to write them."""
        self.wait_and_commit()
        store, generation = self._ctx.run_dir.checkpoints, self._ctx.generation
        if self._ctx.rank == 0:
            self._ctx.ensure_newest()
        weights = checkpointed_weights(self._chunks)
        shards = [*model_shards(self._chunks, weights), *optimizer_shards(self._optimizer, weights)]
        path = store.path_for(state.step, generation)
        self._pending = state, ShardWriter(shards, path, self._strategy)
        self._last_begun = time.monotonic()

    def wait_and_commit(self) -> None:
        """Waits for the pending save, if there is one. Then rank 0 commits it."""
        if self._pending is None:
            return
        (state, writer), self._pending = self._pending, None
        sizes, checksums = writer.finish()
        if self._ctx.rank == 0:
            self._commit(state, sizes, checksums)

    def _commit(self, state: TrainState, sizes: dict[str, int], checksums: dict[str, int]) -> None:
        store, generation = self._ctx.run_dir.checkpoints, self._ctx.generation
        with atomic.writing(store.path):
            try:
                checkpoint = store.commit(generation, state, sizes, checksums)
            except DamagedCheckpointError as damage:
                raise TrainingError(
                    Cause.STORAGE_ERROR,
                    f"{damage} just after it was written; `storage` must be one volume that all nodes share",
                ) from None
            self._channel.send(checkpoint.as_report())
            print(f"saved {checkpoint.path}\n", end="", flush=True)  # one write: a thread prints the steps

    def _best(self) -> dict[str, dict[Path, float]]:
        return self._ctx.run_dir.checkpoints.best(self._settings.monitor, self._settings.keep_best)


class ShardWriter:
    """Writes this rank's shards of one checkpoint, on a thread.

    All ranks make one together, and finish it together. The tensors may change once it is made.
    """

    def __init__(
        self, shards: list[ShardedTensor], path: Path, strategy: FullyParallelSaveStrategyWrapper
    ) -> None:
        self._path = path
        self._files: dict[str, tuple[int, int]] = {}
        """The size and the checksum of each."""
        self._failure: Exception | None = None
        use_local_results_queue()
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
        self._thread = Thread(target=self._write, args=(request, _copy_to_host(request)), daemon=True)
        self._thread.start()

    @property
    def is_writing(self) -> bool:
        return self._thread.is_alive()

    def finish(self) -> tuple[dict[str, int], dict[str, int]]:
        """Waits for every rank's files and writes their index. Rank 0 gets their sizes and checksums."""
        self._thread.join()
        with atomic.writing(self._path):
            if self._failure:
                raise self._failure
            for finalize in self._finalizers:
                finalize()
            # Each writer measures its own files: another node's view of them may lag.
            gathered: list[Any] | None = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
            dist.gather_object(self._files, gathered)
            if gathered is None:
                return {}, {}
            files = {name: file for its_files in gathered for name, file in its_files.items()}
            for name in (INDEX_FILE, BACKEND_FILE):  # which Megatron has written
                atomic.sync(self._path / name)
                size = (self._path / name).stat().st_size
                files[name] = size, checksum_in_file(self._path / name, 0, size)
        sizes = {name: size for name, (size, _) in files.items()}
        return sizes, {name: checksum for name, (_, checksum) in files.items()}

    def _write(self, request: Any, buckets: list[Any]) -> None:
        if not buckets:
            return
        try:
            written = {}
            for number, (path, name, (objects, tensors)) in enumerate(buckets):
                with Path(path).open("wb") as stream:
                    file = _ShardFile(name, stream)
                    written[number] = file.add_all([*objects, *tensors])
                    stream.flush()
                    os.fsync(stream.fileno())
                self._files[name] = file.size, file.checksum
            _, _, results = request.async_fn_args
            results.put(written)  # where Megatron's own writer would, for its finalizers
        except Exception as error:
            self._failure = error


class _ShardFile(io.RawIOBase):
    """A `.distcp` file that is being written: a row of `torch.save` archives, each with its checksum."""

    def __init__(self, name: str, stream: BinaryIO) -> None:
        self._name, self._stream = name, stream
        self.size = self.checksum = self._archive_checksum = 0
        self._failure: OSError | None = None

    def add_all(self, contents: list[tuple[WriteItem, torch.Tensor | io.BytesIO]]) -> list[WriteResult]:
        with io.BufferedWriter(self) as writer:  # it joins the many small parts of an archive
            return [self._add(item, content, writer) for item, content in contents]

    def _add(self, item: WriteItem, content: torch.Tensor | io.BytesIO, writer: BinaryIO) -> WriteResult:
        offset, self._archive_checksum = self.size, 0
        if isinstance(content, io.BytesIO):
            writer.write(content.getbuffer())
        else:
            torch.save(content, writer)
        writer.flush()
        if self._failure:
            raise self._failure
        self.checksum = joined_checksum(self.checksum, self._archive_checksum, self.size - offset)
        return write_result(item, self._name, offset, self.size - offset, self._archive_checksum)

    def writable(self) -> bool:
        return True

    def write(self, content: Buffer) -> int:
        """Holds back the system's error, which `torch.save` would replace with one of its own."""
        self._archive_checksum = checksum_of(content, self._archive_checksum)
        try:
            self.size += self._stream.write(content)
        except OSError as error:
            self._failure = self._failure or error
        return memoryview(content).nbytes


def _copy_to_host(request: Any) -> list[Any]:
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


def _save_strategy() -> FullyParallelSaveStrategyWrapper:
    """Data-parallel ranks share the writing of the weights that they all hold."""
    replicas = parallel_state.get_data_parallel_group(with_context_parallel=True)
    return FullyParallelSaveStrategyWrapper(
        TorchDistSaveShardedStrategy(), replicas, do_cache_distribution=True
    )
