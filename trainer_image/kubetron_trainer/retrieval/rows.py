"""A file with a row for each chunk, which is written block by block and survives an interruption."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kubetron_trainer.retrieval.meter import metered
from kubetron_trainer.storage import atomic

BLOCK = 512
SAVE_SECONDS = 2


def blocks(stop: int, start: int = 0) -> Iterator[slice]:
    return (slice(first, min(first + BLOCK, stop)) for first in range(start, stop, BLOCK))


def complete_rows(
    stage: str, path: Path, shape: tuple[int, int], dtype: str, make: Callable[[slice], NDArray[Any]]
) -> NDArray[Any]:
    """Makes the rows that the file lacks, and maps it. The blocks are the same however often it stopped."""
    (count, width), marker = shape, path.with_suffix(".done")
    row_bytes = width * np.dtype(dtype).itemsize
    # After a power cut a file can be longer than what reached the disk, so its size alone proves nothing.
    done = int(marker.read_text(encoding="ascii")) if marker.exists() else 0
    if done and not (path.exists() and path.stat().st_size >= done * row_bytes):
        done = 0
    if done < count:
        with path.open("ab") as stream, metered(stage, count, done) as advance:
            stream.truncate(done * row_bytes)
            saved = time.monotonic()
            for block in blocks(count, done):
                stream.write(make(block).astype(dtype).tobytes())
                if block.stop == count or time.monotonic() - saved >= SAVE_SECONDS:
                    stream.flush()
                    atomic.sync(path)
                    atomic.write_atomically(marker, str(block.stop))
                    saved = time.monotonic()
                advance(block.stop - block.start)
    return np.asarray(np.memmap(path, dtype, "r", shape=shape))
