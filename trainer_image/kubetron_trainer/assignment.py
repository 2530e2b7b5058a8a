"""The contract between a launcher and its workers. It imports no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from kubetron.recipe.spec import Recipe
from kubetron.report import Activity, Cause, Progress, SavedCheckpoint


@dataclass(frozen=True)
class Assignment:
    """One rank's part in one generation. torch's `env://` variables are set to match."""

    recipe: Recipe
    folder: Path
    generation: int
    rank: int
    local_rank: int
    world_size: int


class Link(Protocol):
    """A worker's line to its launcher. It passes on what rank 0 tells, and every rank's warnings."""

    @property
    def stop_requested(self) -> bool:
        """Whether this rank was asked to save and stop. Other ranks may not have been."""

    def tell(self, news: Activity | Progress | SavedCheckpoint) -> None: ...

    def warn(self, message: str) -> None: ...


class TrainingError(Exception):
    """A failure whose cause is known. The message names what to change."""

    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(message)
        self.cause = cause
