"""The life of a save: begun on all ranks, written beside training, then committed by rank 0."""

import time
from pathlib import Path

from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer import ChainedOptimizer

from kubetron.report import Cause
from kubetron_trainer.checkpoints.model_state import layout, model_shards
from kubetron_trainer.checkpoints.optimizer_state import optimizer_shards
from kubetron_trainer.checkpoints.writer import Writer, save_strategy
from kubetron_trainer.contract import Assignment, Link, TrainingError
from kubetron_trainer.storage import atomic, checkpoint_store, fence
from kubetron_trainer.storage.checkpoint_store import Position


class Saver:
    """All ranks must call `begin` and `finish` at the same steps."""

    def __init__(
        self,
        assignment: Assignment,
        link: Link,
        chunks: list[DistributedDataParallel],
        optimizer: ChainedOptimizer,
    ) -> None:
        self._assignment, self._link, self._chunks, self._optimizer = assignment, link, chunks, optimizer
        self._settings = assignment.recipe.checkpoint
        self._strategy = save_strategy()
        self._pending: tuple[Position, Writer] | None = None
        self._last_begun = time.monotonic()

    @property
    def is_overdue(self) -> bool:
        """By this rank's clock."""
        return 0 < self._settings.every_minutes * 60 <= time.monotonic() - self._last_begun

    @property
    def is_pending(self) -> bool:
        return self._pending is not None

    @property
    def is_writing(self) -> bool:
        """On this rank."""
        return self._pending is not None and self._pending[1].is_writing

    def ensure_on_time(self) -> None:
        """Steps go on beside a write that hangs, so the launcher would never see it."""
        allowed = self._assignment.recipe.recovery.deadlines.save
        if self._pending and self.is_writing and time.monotonic() - self._last_begun > allowed:
            raise TrainingError(
                Cause.STALLED,
                f"step {self._pending[0].step} has not been written in {allowed} s "
                "(recovery.deadlines.save); check the volume, and this node's mount of it",
            )

    def would_rank(self, position: Position) -> bool:
        """Whether a checkpoint at `position` would be one of the best. Only one rank may ask."""
        with atomic.writing(self._assignment.folder / checkpoint_store.FOLDER):
            rivals = self._best().get(position.yardstick(self._settings.monitor), {}).values()
        score = position.score(self._settings.monitor)
        return score is not None and (len(rivals) < self._settings.keep_best or score < max(rivals))

    def begin(self, position: Position) -> None:
        self.finish()
        folder, generation = self._assignment.folder, self._assignment.generation
        if self._assignment.rank == 0:
            fence.ensure_newest(folder, generation)
        held = layout(self._chunks)
        shards = [*model_shards(self._chunks, held), *optimizer_shards(self._optimizer, held)]
        path = checkpoint_store.path_for(folder, position.step, generation)
        self._pending = position, Writer(shards, path, self._strategy)
        self._last_begun = time.monotonic()

    def finish(self) -> None:
        """Waits for the save in progress, if there is one."""
        if self._pending is None:
            return
        (position, writer), self._pending = self._pending, None
        sizes = writer.finish()
        if self._assignment.rank == 0:
            self._commit(position, sizes)

    def _commit(self, position: Position, sizes: dict[str, int]) -> None:
        folder, generation = self._assignment.folder, self._assignment.generation
        with atomic.writing(folder / checkpoint_store.FOLDER):
            try:
                checkpoint = checkpoint_store.commit(folder, generation, position, sizes)
            except checkpoint_store.DamagedError as damage:
                raise TrainingError(
                    Cause.STORAGE_ERROR,
                    f"{damage} just after it was written; `storage` must be one volume that all nodes share",
                ) from None
            self._link.tell(checkpoint.as_news())
            print(f"saved {checkpoint.path}\n", end="", flush=True)  # one write: a thread prints the steps
            if self._settings.keep_last != "all":
                spared = {path for ranked in self._best().values() for path in ranked}
                checkpoint_store.prune(folder, generation, position.step, self._settings.keep_last, spared)

    def _best(self) -> dict[str, dict[Path, float]]:
        return checkpoint_store.best(
            self._assignment.folder, self._settings.monitor, self._settings.keep_best
        )
