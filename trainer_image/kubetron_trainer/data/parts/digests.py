"""The digests of files' content, which are kept so that a corpus is read for them once."""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple, Self

from kubetron.report import Activity, Cause
from kubetron_trainer.contract import StageListener
from kubetron_trainer.data.parts.tasks import FileTask, share
from kubetron_trainer.data.readers.streams import open_content
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.storage import atomic

EMPTY_DIGEST = sha256().hexdigest()[:16]
READING_THREADS = 16
GROUP_BYTES, GROUP_FILES = 1 << 26, 1024
SMALL_BYTES, SMALL_FILES = 1 << 20, 64  # are read again sooner than they are looked up
BYTES_A_SECOND = 2e8


class FileVersion(NamedTuple):
    """A file as it is now. A tool can restore the time of its last write, but not that of its last change."""

    path: str
    size: int
    written: int
    changed: int

    @classmethod
    def of(cls, path: Path) -> Self:
        status = path.stat()
        return cls(str(path.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def ensure_current(self) -> None:
        """Call it after a read, so that nothing is kept under the name of another version."""
        if self.of(Path(self.path)) != self:
            message = f"{self.path} changed while it was read; wait until it is written"
            raise TrainingError(Cause.STORAGE_ERROR, message)


def digest_of_content(path: Path) -> str:
    """A blank file is as an empty one, which is no copy of another."""
    digest, is_blank = sha256(), True
    with open_content(path, lambda count: None) as content:
        for chunk in iter(partial(content.read, 1 << 20), b""):
            digest.update(chunk)
            is_blank = is_blank and chunk.isspace()
    return EMPTY_DIGEST if is_blank else digest.hexdigest()[:16]


def content_digests(
    sources: Iterable[Sequence[FileVersion]],
    wanted: Collection[FileVersion],
    cache: Path,
    stage: StageListener | None,
) -> dict[FileVersion, str]:
    """The digest of at least each `wanted` file of the sources."""
    groups = {
        group for files in sources for group in _in_groups(files) if any(each in wanted for each in group)
    }
    kept = {
        group: cache / "digests" / f"{sha256(json.dumps(group).encode()).hexdigest()[:32]}.json"
        for group in sorted(groups)
        if len(group) > SMALL_FILES or _size(group) > SMALL_BYTES
    }
    small = [file for group in groups - kept.keys() for file in group]
    found = dict(zip(small, _read(small), strict=True))
    if kept:
        tasks = [
            FileTask(path, partial(_keep, group, path), _size(group), BYTES_A_SECOND)
            for group, path in kept.items()
        ]
        with atomic.writing(cache):
            (cache / "digests").mkdir(parents=True, exist_ok=True)
            share(tasks, Activity.LOADING, stage)
            for group, path in kept.items():
                found.update(zip(group, json.loads(path.read_bytes()), strict=True))
    return found


def _in_groups(files: Sequence[FileVersion]) -> Iterator[tuple[FileVersion, ...]]:
    start = size = 0
    for end, file in enumerate(files, start=1):
        size += file.size
        if size >= GROUP_BYTES or end - start == GROUP_FILES or end == len(files):
            yield tuple(files[start:end])
            start, size = end, 0


def _size(files: Sequence[FileVersion]) -> int:
    return sum(file.size for file in files)


def _read(files: Sequence[FileVersion]) -> list[str]:
    with ThreadPoolExecutor(READING_THREADS) as threads:
        return list(threads.map(digest_of_content, (Path(file.path) for file in files)))


def _keep(files: Sequence[FileVersion], path: Path) -> None:
    digests = _read(files)
    for file in files:
        file.ensure_current()
    with atomic.drafting(path, replace=False) as draft:
        draft.write_text(json.dumps(digests), encoding="ascii")
