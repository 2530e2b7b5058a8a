"""Writes to a volume that survive a crash, and what becomes of those that fail.

A file or folder is written as a hidden draft beside its place, synced, and then renamed. So a reader sees
the old one or the new one, whole.
"""

import errno
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path
from uuid import uuid4

from kubetron.report import Cause
from kubetron_trainer.errors import TrainingError

DRAFT_PREFIX = ".draft-"
DRAFT_NAME = re.compile(r"\.draft-[0-9a-f]{32}(\.[^.]+)?")
TRANSIENT_ERRORS = {errno.ESTALE, errno.EIO, errno.EAGAIN, errno.ETIMEDOUT, errno.ENOTCONN}
PAUSES_SECONDS = (0.1, 0.5, 1, 2, 4)


def write_atomically(path: Path, text: str) -> None:
    """Writes a text file, which a reader sees whole or not at all."""
    with drafting(path) as draft:
        draft.write_text(text, encoding="utf-8")


@contextmanager
def drafting(path: Path, *, replace: bool = True) -> Iterator[Path]:
    """Gives a path at which to make a file or folder, which becomes `path` if the block ends well.

    Without `replace`, the draft is dropped if another writer has made `path` meanwhile.
    """
    draft = path.with_name(f"{DRAFT_PREFIX}{uuid4().hex}{path.suffix}")
    try:
        yield draft
        publish(draft, path, replace=replace)
    finally:
        _remove(draft)


def publish(draft: Path, path: Path, *, replace: bool = True) -> None:
    """Syncs a finished file, or a folder of files, and renames it to `path`."""
    sync_all(draft)
    if replace or not path.exists():
        draft.replace(path)
        sync(path.parent)


def set_aside(file: Path, folder: Path) -> Path:
    """Moves a user's file out of the way, to a free name in `folder`, and returns where it is."""
    folder.mkdir(parents=True, exist_ok=True)
    numbered = (folder / f"{file.name}.{number}" for number in count(2))
    return file.rename(
        next(path for path in chain([folder / file.name], numbered) if not os.path.lexists(path))
    )


def remove_drafts(folder: Path) -> None:
    """Removes what killed writers have left. No other may be writing in the folder."""
    for draft in folder.glob(f"{DRAFT_PREFIX}*"):
        if DRAFT_NAME.fullmatch(draft.name):
            _remove(draft)


def discard(path: Path) -> None:
    """Removes a file or folder. It is renamed first, so that another writer cannot add to it meanwhile."""
    _remove(path.rename(path.with_name(f"{DRAFT_PREFIX}{uuid4().hex}")))


def _remove(draft: Path) -> None:
    if draft.is_dir():
        shutil.rmtree(draft, ignore_errors=True)
    else:
        draft.unlink(missing_ok=True)


def sync_all(path: Path) -> None:
    """Flushes a file, or a folder and the files in it."""
    if path.is_dir():
        for file in path.iterdir():
            sync(file)
    sync(path)


def sync(path: Path) -> None:
    """Flushes a file, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Reports an OSError in the block as a `StorageError` that names `path`."""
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
    """Retries an action when a shared file system fails for a moment, which must not end a run."""
    for pause in PAUSES_SECONDS:
        try:
            return action(*args, **kwargs)
        except OSError as error:
            if error.errno not in TRANSIENT_ERRORS:
                raise
            time.sleep(pause)
    return action(*args, **kwargs)
