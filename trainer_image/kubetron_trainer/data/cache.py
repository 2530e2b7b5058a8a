"""Arrays that are built once in the run's folder, and the fingerprints of the files that they come from.

Arrays that are built once, kept in the run's folder, and memory-mapped by every rank.

Tells one .bin and .idx pair from another by a few pages of each, however large they are.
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
PROBES, PROBE_BYTES = 16, 1 << 14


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
    with atomic.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        # On NFS, replacing it would break the mappings of other nodes.
        with atomic.drafting(path, replace=False) as draft:
            np.save(draft, array)


class Stamp(NamedTuple):
    written: tuple[tuple[int, int], ...]
    """The time and the size of each file."""
    digest: str

    @classmethod
    def of(cls, prefix: str) -> Self:
        written, data = _written(prefix), Path(f"{prefix}.bin")
        content = b"%d %b %b" % (data.stat().st_size, probe(data), probe(Path(f"{prefix}.idx")))
        return cls(written, sha256(content).hexdigest()[:16])

    def fits(self, prefix: str) -> bool:
        """Other times alone are no change: each node may have a copy of its own."""
        return _written(prefix) == self.written or self.of(prefix).digest == self.digest


def _written(prefix: str) -> tuple[tuple[int, int], ...]:
    found = (Path(f"{prefix}.{end}").stat() for end in ("idx", "bin"))
    return tuple((status.st_mtime_ns, status.st_size) for status in found)


def probe(path: Path) -> bytes:
    pages = max(1, -(-path.stat().st_size // PROBE_BYTES))
    found = b""
    with path.open("rb") as stream:
        for page in sorted({(pages - 1) * each // (PROBES - 1) for each in range(PROBES)}):
            stream.seek(page * PROBE_BYTES)
            found += stream.read(PROBE_BYTES)
    return found
