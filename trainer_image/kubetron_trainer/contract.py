"""The contract between a launcher and its workers. It imports no torch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from kubetron.recipe.launch import Launch
from kubetron.recipe.schema.spec import Recipe
from kubetron.report import Activity, Progress, Record, SavedCheckpoint
from kubetron_trainer.storage.run_dir import RunDir
from kubetron_trainer.storage.train_state import TrainState

NO_GENERATION = -1  # of a stage that only adds to caches, which needs no fence


class TaskLoad(NamedTuple):
    """How much is left of some work that processes can share."""

    seconds: float
    """About what it takes one core."""
    most_processes: int


class StageListener(Protocol):
    """What a stage's pod learns of the work that it shares with others. It may raise to end the pod."""

    workers: int
    """The processes that the pod may keep busy."""

    def before_tasks(self, activity: Activity, load: TaskLoad) -> None: ...

    def on_progress(self, done_bytes: int, total_bytes: int) -> None: ...

    def after_tokenizing(self) -> None: ...


@dataclass(frozen=True)
class WorkerContext:
    """What a worker is given to train with: the recipe, the run's folder and its rank in one generation.

    A generation is one start of all workers. torch's `env://` variables are set to match.
    """

    launch: Launch
    recipe: Recipe
    """The launch's, with what the worker has settled since, such as the steps that `epochs` come to."""
    run_dir: RunDir
    generation: int
    rank: int
    local_rank: int
    world_size: int
    key: bytes = field(default=b"", repr=False, kw_only=True)
    """What this generation's ranks sign their pickles with. A launcher always gives one."""
    done: TrainState = field(default_factory=TrainState, repr=False, kw_only=True)
    """The state that the run goes on from, once the worker has found it."""
    stage: StageListener | None = field(default=None, repr=False, kw_only=True)
    """Only in the pod of a stage, which is a lone rank."""

    def ensure_newest(self) -> None:
        """Raises SupersededError if a later generation has the run's folder. Call it before a write."""
        if self.generation != NO_GENERATION:
            self.run_dir.fence.ensure_newest(self.generation)


class Heartbeat(Record):
    """A rank's sign of progress: it has begun another activity or made a step. It restarts its deadline."""

    activity: Activity
    step: int | None = None
    """The last step done. The first that a generation reports is the step that it resumes from."""
    trained_seconds: float = 0


@dataclass(frozen=True)
class Exported:
    """The event of a finished export."""

    folder: Path


@dataclass(frozen=True)
class Continued:
    """The event of a run that goes on from an earlier run's checkpoint."""

    description: str


type WorkerEvent = Heartbeat | Activity | Progress | SavedCheckpoint | Exported | Continued


class LauncherChannel(Protocol):
    """A worker's connection to its launcher."""

    @property
    def stop_requested(self) -> bool:
        """Whether this rank was asked to save and stop. Other ranks may not have been."""

    def send(self, event: WorkerEvent) -> None:
        """Passes on every rank's heartbeats, and the other events of rank 0 only."""

    def warn(self, message: str) -> None:
        """Adds a warning to the run's report, from any rank."""


class OnRankZero(Protocol):
    """A collective call by which all ranks agree on what rank 0 finds."""

    def __call__[T](self, decide: Callable[[], T]) -> T:
        """Runs `decide` on rank 0 alone, and gives every rank its answer."""


def alone[T](decide: Callable[[], T]) -> T:
    """The `OnRankZero` of a process that is the only rank."""
    return decide()
