"""Arrays that are built once, kept in the run's folder, and memory-mapped by every rank."""

from collections.abc import Callable
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
from numpy.typing import NDArray

from kubetron.report import Cause
from kubetron_trainer.contract import TrainingError
from kubetron_trainer.data.stamps import OPEN_FILES
from kubetron_trainer.storage import atomic

FORMAT_VERSION = 1  # part of each name: raise it when the same identity would give another array


def cached(folder: Path, identity: object, build: Callable[[], NDArray[Any]]) -> NDArray[Any]:
    """Rank 0 asks first. A rank that still finds no file builds the same one, so none ever waits."""
    path = folder / f"{sha256(repr((FORMAT_VERSION, identity)).encode()).hexdigest()[:32]}.npy"
    try:
        return _load(path)
    except FileNotFoundError:
        _save(path, build())
        return _load(path)


@lru_cache(OPEN_FILES)
def _load(path: Path) -> NDArray[Any]:
    try:
        return np.asarray(np.load(path, mmap_mode="r"))
    except FileNotFoundError:
        raise
    except (OSError, ValueError, EOFError) as error:
        raise TrainingError(
            Cause.STORAGE_ERROR, f"cannot read the index {path} ({error}); delete it to have it built again"
        ) from error


def _save(path: Path, array: NDArray[Any]) -> None:
    draft = path.with_name(f".draft-{uuid4().hex}.npy")
    with atomic.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            np.save(draft, array)
            atomic.sync(draft)
            if not path.exists():  # on NFS, replacing it would break the mappings of other nodes
                draft.rename(path)
        finally:
            draft.unlink(missing_ok=True)
