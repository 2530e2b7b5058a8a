"""Checkpoints whose files all have the right size, and that still fail to load. It imports no torch."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kubetron.report import Cause
from kubetron_trainer.assignment import Assignment, TrainingError
from kubetron_trainer.checkpoints import catalog


class UnreadableError(TrainingError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(Cause.STORAGE_ERROR, f"cannot load {path}: {reason}; check the volume")
        self.path = path


@contextmanager
def noting(assignment: Assignment) -> Iterator[None]:
    """In the checkpoint, where the catalog counts the failures. Another run's folder is only read."""
    try:
        yield
    except UnreadableError as error:
        if error.path.parent == assignment.folder / catalog.FOLDER:
            with suppress(OSError):
                (error.path / f"{catalog.FAILED_LOAD}{assignment.generation}").touch()
        raise


def forgive_if_none_is_left(run_folder: Path) -> None:
    """When every checkpoint fails, the likelier cause is the image or the volume, which may be mended."""
    if catalog.newest(run_folder):
        return
    for found in catalog.survey(run_folder):
        if isinstance(found, catalog.GivenUpError):
            for note in found.path.glob(f"{catalog.FAILED_LOAD}*"):
                note.unlink()
