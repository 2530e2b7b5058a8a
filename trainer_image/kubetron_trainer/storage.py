"""How a failure of the run's volume is told."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kubetron.report import Cause
from kubetron_trainer.assignment import TrainingError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise write_error(path, error.strerror or str(error)) from error


def write_error(path: Path, reason: str) -> TrainingError:
    return TrainingError(
        Cause.STORAGE_ERROR,
        f"cannot write {path}: {reason}; check that the volume is writable and has room "
        "(storage.size, checkpoint.keepLast)",
    )
