"""Writes to the run's volume: atomic files, retries and the errors of a failed write.

Writes that survive a crash.

How a failure of the run's volume is told.

A shared file system fails now and then, for a moment. That must not end a run.
"""

import errno
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from kubetron.report import Cause
from kubetron_trainer.errors import TrainingError

PASSING_ERRORS = {errno.ESTALE, errno.EIO, errno.EAGAIN, errno.ETIMEDOUT, errno.ENOTCONN}
PAUSES_SECONDS = (0.1, 0.5, 1, 2, 4)


def write_atomically(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, whole."""
    draft = path.with_name(f".{path.name}.{uuid4().hex}")
    try:
        draft.write_text(text, encoding="utf-8")
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    sync(path.parent)


def sync(path: Path) -> None:
    """Flushes a file, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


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


def retry_transient[**P, T](action: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    for pause in PAUSES_SECONDS:
        try:
            return action(*args, **kwargs)
        except OSError as error:
            if error.errno not in PASSING_ERRORS:
                raise
            time.sleep(pause)
    return action(*args, **kwargs)
