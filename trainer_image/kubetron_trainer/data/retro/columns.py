"""Arrays in files: described once by rank 0, and mapped by each rank when it first reads from them."""

from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from kubetron_trainer.data.samples import bad_data
from kubetron_trainer.data.stamps import OPEN_FILES, probe


@dataclass(frozen=True)
class MappedFile:
    path: Path
    size: int
    digest: str
    """Of a few pages, so it stays the same when the file is only touched or moved."""

    @classmethod
    def of(cls, path: Path) -> Self:
        size = path.stat().st_size
        return cls(path, size, sha256(b"%d %b" % (size, probe(path))).hexdigest()[:16])

    def ensure_size(self, size: int) -> None:
        if self.size != size:
            raise bad_data(
                f"{self.path} has {self.size:,} bytes, and should have {size:,}; "
                "it is cut short or belongs to other files, so copy them all again"
            )


@dataclass(frozen=True)
class Column:
    file: MappedFile
    dtype: str
    length: int
    offset: int = 0

    def read(self) -> NDArray[Any]:
        """Search it with `bisect`: numpy would first copy the whole of one that is not aligned."""
        return np.frombuffer(_mapped(self.file), self.dtype, self.length, self.offset)


@lru_cache(OPEN_FILES)
def _mapped(file: MappedFile) -> NDArray[np.uint8]:
    try:
        content = np.memmap(file.path, mode="r")
        is_same = MappedFile.of(file.path) == file
    except (OSError, ValueError) as error:
        raise bad_data(f"cannot open {file.path} ({error}); check that every node sees it") from error
    if not is_same:
        raise bad_data(
            f"{file.path} is not the file that this run started with; "
            "leave it unchanged while it runs, and the same on every node"
        )
    return content
