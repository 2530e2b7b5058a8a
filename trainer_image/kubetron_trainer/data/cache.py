"""Arrays that are built once in the run's folder, and the fingerprints of the files that they come from.

An array's name is a digest of all that it depends on, and every rank maps it into memory. A fingerprint reads
only a few pages of a file, so it costs the same however large the file is.
"""

from collections.abc import Callable
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kubetron.report import Cause
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.storage import atomic

FORMAT_VERSION = 1  # part of each name: raise it when the same identity would give another array

OPEN_FILES = 4096  # of each kind, which keeps any blend within Linux's 65,530 mappings
SAMPLED_PAGES, PAGE_BYTES = 16, 1 << 14


def cached(folder: Path, identity: object, build: Callable[[], NDArray[Any]]) -> NDArray[Any]:
    """The array that `identity` stands for, which is built if `folder` does not have it.

    The name hashes the `repr` of `identity`. Rank 0 asks first. A rank that still finds no file builds the
    same one, so none ever waits.
    """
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
    with atomic.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        # On NFS, replacing it would break the mappings of other nodes.
        with atomic.drafting(path, replace=False) as draft:
            np.save(draft, array)


class Stamp(NamedTuple):
    """The fingerprint of a .bin and .idx pair.

    Its `repr` is hashed into the names of cached indices. With another name for the class or a field,
    running jobs would build them all again.
    """

    written: tuple[tuple[int, int], ...]
    """The time and the size of each file."""
    digest: str

    @classmethod
    def of(cls, prefix: str) -> Self:
        written, data = _written(prefix), Path(f"{prefix}.bin")
        content = b"%d %b %b" % (data.stat().st_size, sample_pages(data), sample_pages(Path(f"{prefix}.idx")))
        return cls(written, sha256(content).hexdigest()[:16])

    def matches(self, prefix: str) -> bool:
        """Whether the pair is unchanged. Other times alone are no change: each node may have its own copy."""
        return _written(prefix) == self.written or self.of(prefix).digest == self.digest


def _written(prefix: str) -> tuple[tuple[int, int], ...]:
    found = (Path(f"{prefix}.{end}").stat() for end in ("idx", "bin"))
    return tuple((status.st_mtime_ns, status.st_size) for status in found)


def sample_pages(path: Path) -> bytes:
    """A few pages from all over the file, with its first and its last."""
    pages = max(1, -(-path.stat().st_size // PAGE_BYTES))
    found = b""
    with path.open("rb") as stream:
        for page in sorted({(pages - 1) * each // (SAMPLED_PAGES - 1) for each in range(SAMPLED_PAGES)}):
            stream.seek(page * PAGE_BYTES)
            found += stream.read(PAGE_BYTES)
    return found
