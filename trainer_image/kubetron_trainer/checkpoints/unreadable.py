"""Checkpoints whose files all have the right size, and that still fail to load. It imports no torch."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kubetron.report import Cause
from kubetron_trainer import generations
from kubetron_trainer.assignment import Assignment, TrainingError

FILE = "unreadable.txt"
TRIES = 2  # one failure may be the volume's


class UnreadableError(TrainingError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(Cause.STORAGE_ERROR, f"cannot load {path}: {reason}; check the volume")
        self.path = path


@contextmanager
def noting(assignment: Assignment) -> Iterator[None]:
    """For the generations that follow."""
    try:
        yield
    except UnreadableError as error:
        with suppress(OSError):
            (generations.path(assignment.folder, assignment.generation) / FILE).write_bytes(bytes(error.path))
        raise


def is_given_up(path: Path, assignment: Assignment) -> bool:
    """Whether the generations just before this one all failed on it."""
    before = range(assignment.generation - TRIES, assignment.generation)
    try:
        return all(
            (generations.path(assignment.folder, n) / FILE).read_bytes() == bytes(path) for n in before
        )
    except FileNotFoundError:
        return False
