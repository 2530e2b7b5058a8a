"""Asynchronous saves: begun on all ranks, written beside training, then committed by rank 0.

A save is planned once, before the first step. After that it holds training up for one copy of each rank's
shards to host memory, and for the commit. Each rank writes its copy on a thread, and takes the checksums on
the way. Megatron's own helper processes import torch again, die with a SIGTERM to their group and can outlive
their worker.
"""

import time
import weakref
from itertools import accumulate
from pathlib import Path
from threading import Thread

import numpy as np
import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer import ChainedOptimizer

from kubetron.report import Cause
from kubetron_trainer.checkpoints import torch_dist
from kubetron_trainer.checkpoints.index import no_gc
from kubetron_trainer.checkpoints.interval import SaveInterval
from kubetron_trainer.checkpoints.replicas import shards_to_write
from kubetron_trainer.checkpoints.save_plan import PlannedTensor, merge_plans, plan_rank
from kubetron_trainer.checkpoints.state_dict import addresses, checkpointed_shards
from kubetron_trainer.compat.checkpointing import copy_all
from kubetron_trainer.contract import LauncherChannel, WorkerContext
from kubetron_trainer.distributed import Communicator, StepFlags
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.storage import atomic
from kubetron_trainer.storage.damage import DamagedCheckpointError
from kubetron_trainer.storage.train_state import TrainState

_ALIGNMENT = 64


class CheckpointSaver:
    """Saves and commits a run's checkpoints, one save at a time.

    All ranks must make one together, and call `begin` and `wait_and_commit` at the same steps.
    """

    def __init__(
        self,
        ctx: WorkerContext,
        channel: LauncherChannel,
        comm: Communicator,
        chunks: list[DistributedDataParallel],
        optimizer: ChainedOptimizer,
    ) -> None:
        self._ctx, self._channel, self._comm = ctx, channel, comm
        self._chunks, self._optimizer = chunks, optimizer
        self._settings = ctx.recipe.checkpoint
        self._pending: tuple[TrainState, ShardWriter] | None = None
        self._begun = self._stall = 0.0
        self._plan()
        self._interval = SaveInterval(self._settings, channel.warn if comm.is_rank_0 else lambda _: None)

    @property
    def is_overdue(self) -> bool:
        """Whether it is time for the next save, by this rank's clock."""
        return self._pending is None and self._interval.has_passed

    @property
    def pending_step(self) -> int | None:
        """The step of the save that has begun and is not yet committed, if there is one."""
        return self._pending[0].step if self._pending else None

    @property
    def is_writing(self) -> bool:
        """Whether this rank is still writing its shards."""
        return self._pending is not None and self._pending[1].is_writing

    def ensure_on_time(self) -> None:
        """Fails a write that hangs. Steps go on beside it, so the launcher would never see it."""
        allowed = self._ctx.recipe.recovery.deadlines.save
        if self._pending and self.is_writing and time.monotonic() - self._begun > allowed:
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
        self._begun = time.monotonic()
        if self._ctx.rank == 0:
            self._ctx.ensure_newest()
        has_moved = addresses(self._chunks, self._optimizer) != self._addresses
        if self._comm.sum_with(StepFlags(), torch.tensor(has_moved, device=self._comm.device))[1][0]:
            del self._copy  # first, so that there are never two
            self._plan()
        self._copy.refresh()
        self._comm.barrier()  # so that the stall is the slowest rank's
        path = self._ctx.run_dir.checkpoints.path_for(state.step, self._ctx.generation)
        self._pending = state, ShardWriter(self._copy.chunks, path, self._comm)
        self._stall = time.monotonic() - self._begun

    def wait_and_commit(self) -> None:
        """Waits for the pending save, if there is one. Then rank 0 commits it."""
        if self._pending is None:
            return
        (state, writer), self._pending, began = self._pending, None, time.monotonic()
        sizes, checksums = writer.finish(self._tensors)
        if self._ctx.rank == 0:
            self._commit(state, sizes, checksums)
        self._comm.barrier()
        self._interval.after_save(state.step, self._stall + time.monotonic() - began)

    @no_gc()
    def _plan(self) -> None:
        """The plan holds for as long as the weights and Adam's state stay where they are in memory."""
        self._addresses = addresses(self._chunks, self._optimizer)
        shards = shards_to_write(checkpointed_shards(self._chunks, self._optimizer))
        plans = self._comm.gather_on_rank_0(plan_rank(shards))
        self._tensors = merge_plans(plans) if plans else []
        self._copy = HostCopy(shards)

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


class HostCopy:
    """A copy of shards in one block of host memory, which every save uses again."""

    def __init__(self, shards: list[ShardedTensor]) -> None:
        self._sources = [shard.data for shard in shards]
        self._is_on_gpu = any(source.is_cuda for source in self._sources)
        rooms = (-(-source.nbytes // _ALIGNMENT) * _ALIGNMENT for source in self._sources)
        *starts, size = accumulate(rooms, initial=0)
        memory = np.empty(size, np.uint8)
        if self._is_on_gpu:
            # torch's own pinned memory comes in powers of two, and so takes up to twice as much.
            runtime, address = torch.cuda.cudart(), memory.ctypes.data
            torch.cuda.check_error(int(runtime.cudaHostRegister(address, size, 0)))
            weakref.finalize(memory, runtime.cudaHostUnregister, address).atexit = False
        self.chunks = [
            torch_dist.ChunkBytes(source.dtype, shard.local_shape, memory.data[start : start + source.nbytes])
            for shard, source, start in zip(shards, self._sources, starts, strict=True)
        ]
        self._targets = [
            torch.frombuffer(chunk.values, dtype=chunk.dtype).view(source.shape)
            for chunk, source in zip(self.chunks, self._sources, strict=True)
        ]

    def refresh(self) -> None:
        """Copies the shards' present values, which may change once it returns."""
        copy_all(self._targets, self._sources)
        if self._is_on_gpu:
            torch.cuda.current_stream().synchronize()


class ShardWriter:
    """Writes this rank's file of one checkpoint, on a thread. All ranks finish theirs together."""

    def __init__(self, chunks: list[torch_dist.ChunkBytes], path: Path, comm: Communicator) -> None:
        self._path, self._comm = path, comm
        self._file: torch_dist.WrittenFile | None = None
        self._failure: Exception | None = None
        with atomic.writing(path):
            path.mkdir(parents=True, exist_ok=True)
        self._thread = Thread(target=self._write, args=(chunks,), daemon=True)
        self._thread.start()

    @property
    def is_writing(self) -> bool:
        return self._thread.is_alive()

    def finish(self, tensors: list[PlannedTensor]) -> tuple[dict[str, int], dict[str, int]]:
        """Waits for every rank's file. Rank 0 writes their index, and gets all sizes and checksums."""
        self._thread.join()
        with atomic.writing(self._path):
            if self._failure:
                raise self._failure
            written = [file for file in self._comm.gather_on_rank_0(self._file) if file]
            if not self._comm.is_rank_0:
                return {}, {}
            files = {file.name: (file.size, file.checksum) for file in written}
            files |= torch_dist.write_index(self._path, tensors, written)
        sizes = {name: size for name, (size, _) in files.items()}
        return sizes, {name: checksum for name, (_, checksum) in files.items()}

    def _write(self, chunks: list[torch_dist.ChunkBytes]) -> None:
        try:
            if chunks or self._comm.is_rank_0:
                self._file = torch_dist.write_shards(self._path, self._comm.rank, chunks)
        except Exception as error:
            self._failure = error
