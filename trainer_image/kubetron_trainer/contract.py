"""The contract between a launcher and its workers. It imports no torch."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from kubetron.recipe.schema.spec import Recipe
from kubetron.report import Activity, Progress, Record, SavedCheckpoint
from kubetron_trainer.storage.run_dir import RunDir


@dataclass(frozen=True)
class WorkerContext:
    """One rank's part in one generation. torch's `env://` variables are set to match."""

    recipe: Recipe
    run_dir: RunDir
    generation: int
    rank: int
    local_rank: int
    world_size: int

    def ensure_newest(self) -> None:
        """Raises SupersededError if a later generation has the run's folder. It goes before each write."""
        self.run_dir.fence.ensure_newest(self.generation)


class Heartbeat(Record):
    """Every rank's sign of progress: it has begun another activity, or has made a step."""

    activity: Activity
    step: int | None = None
    """The last one done. A generation's first is the one that it goes on from."""
    trained_seconds: float = 0


@dataclass(frozen=True)
class Exported:
    folder: Path


type WorkerEvent = Heartbeat | Activity | Progress | SavedCheckpoint | Exported


class LauncherChannel(Protocol):
    """A worker's line to its launcher. It passes on what rank 0 tells, and all pulses and warnings."""

    @property
    def stop_requested(self) -> bool:
        """Whether this rank was asked to save and stop. Other ranks may not have been."""

    def tell(self, news: WorkerEvent) -> None: ...

    def warn(self, message: str) -> None: ...


class OnRankZero(Protocol):
    def __call__[T](self, decide: Callable[[], T]) -> T:
        """Runs `decide` on rank 0 alone, and gives every rank its answer."""
