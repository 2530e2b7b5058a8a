"""Notices a file that changes under a run.

A file is read for its digest when a run first sees it, and again only if its size or its time has changed.
Files that are mapped, and not tokenized, may be terabytes. Of those, a start reads `MOST_MAPPED_BYTES` at
most, in pieces from all over each file. An object that is read from its store is known by its version.
"""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from kubetron.recipe.schema.urls import is_url
from kubetron_trainer.data.errors import bad_data
from kubetron_trainer.data.parts.digests import EMPTY_DIGEST, READING_THREADS, FileVersion, digest_of_content
from kubetron_trainer.data.parts.tokens import TokenCache
from kubetron_trainer.data.readers.remote import DataFile, RemoteFile
from kubetron_trainer.data.types import EpochDataset, Sample
from kubetron_trainer.storage.data_state import DataState, FileStamp

MOST_MAPPED_BYTES = 1 << 32
PIECE_BYTES = 1 << 16
NAMED_FILES = 3


class TrackedFiles(NamedTuple):
    """The files of a source."""

    paths: Sequence[DataFile]
    is_mapped: bool
    """Whether training reads them where they lie. The first then holds the tokens."""


def stamp_files(
    listed: dict[str, TrackedFiles],
    before: DataState,
    name_of: Callable[[Path], str],
    cache: TokenCache | None,
) -> dict[str, list[FileStamp]]:
    """The stamps of each source's files. One that is missing is left out, for its reader to name.

    `name_of` gives a download its URL, which stays the same when the run's folder is moved. Without `cache`,
    no file's time is trusted, and each is read.
    """
    recorded = [*before.files.values(), *(source.files for source in before.former)]
    known = {(each.path, each.size, each.time): each for files in recorded for each in files}
    # Digests compare only at one stride, so a file that may be a known one's copy takes that one's.
    strides = {each.size: each.stride for each in reversed(known.values())}
    is_mapped = {path: files.is_mapped for files in listed.values() for path in files.paths}
    found = {path: status for path in is_mapped if (status := _status(path))}
    unknown = sum(size for path, (size, _) in found.items() if is_mapped[path] and size not in strides)
    usual = max(1, -(-unknown // MOST_MAPPED_BYTES))

    texts = [
        [each for each in some.paths if each in found and isinstance(each, Path)]
        for some in listed.values()
        if not some.is_mapped
    ]
    new = {path for some in texts for path in some if (name_of(path), *found[path]) not in known}
    versions = {path: FileVersion.of(path) for some in texts if not new.isdisjoint(some) for path in some}
    sources = ([versions[path] for path in some] for some in texts if not new.isdisjoint(some))
    kept = cache.digests(sources, {versions[path] for path in new}) if cache else {}

    def stamp(path: DataFile) -> FileStamp:
        size, time = found[path]
        if isinstance(path, RemoteFile):
            return FileStamp(str(path), size, time, 1, path.digest if size else EMPTY_DIGEST)
        if cache and (same := known.get((name_of(path), size, time))):
            return same
        stride = strides.get(size, usual) if is_mapped[path] else 1
        if is_mapped[path]:
            digest = _digest_of_pieces(path, size, stride)
        else:
            digest = kept[versions[path]] if cache else digest_of_content(path)
        return FileStamp(name_of(path), size, time, stride, digest)

    with ThreadPoolExecutor(READING_THREADS) as threads:
        stamps = dict(zip(found, threads.map(stamp, found), strict=True))
    return {name: [stamps[path] for path in files.paths if path in stamps] for name, files in listed.items()}


def ensure_unchanged(before: DataState, now: dict[str, list[FileStamp]], step: int, also: str = "") -> None:
    """Refuses a source that is named as it was, and has other files or other content."""
    changes = [
        change
        for name, files in before.files.items()
        if now.get(name)  # one that is gone altogether is named by whatever needs it
        for change in _changes(files, now[name])
    ]
    if changes:
        raise bad_data(
            f"the data is not what step {step} was trained with: {first_few(changes)}; "
            f"restore it, or if that is meant, {also and f'{also}, and '}set data.revision to "
            f"{(before.revision or 0) + 1}"
        )


def first_few(findings: list[str]) -> str:
    more = len(findings[NAMED_FILES:])
    return ", ".join(findings[:NAMED_FILES]) + (f", and {more:,} more" if more else "")


def has_newer(listed: Iterable[TrackedFiles], time: int) -> bool:
    return any((status := _status(path)) and status[1] > time for files in listed for path in files.paths)


def unproven_files(before: DataState, now: dict[str, list[FileStamp]]) -> Iterable[str]:
    """A warning, if a file has a new time and is too large to be compared whole."""
    times = {each.path: each.time for files in before.files.values() for each in files}
    stamps = (each for files in now.values() for each in files)
    if touched := [
        each for each in stamps if each.stride > 1 and times.get(each.path, each.time) != each.time
    ]:
        more = f" and {len(touched) - 1:,} more files" if touched[1:] else ""
        yield (
            f"the time of {touched[0].path}{more} has changed; the data is too large to compare whole, and "
            f"one piece in {touched[0].stride:,} is the same, so training goes on"
        )


@dataclass(frozen=True)
class WatchedDataset:
    """A dataset of mapped files, which gives no sample from one that has changed."""

    dataset: EpochDataset
    files: list[FileStamp]

    @property
    def samples_per_epoch(self) -> int:
        return self.dataset.samples_per_epoch

    def build_indices(self, samples: int) -> None:
        self.dataset.build_indices(samples)

    def __getitem__(self, index: int) -> Sample:
        self._check()  # or a read past the end of a file that was cut short would kill the process
        sample = self.dataset[index]
        self._check()
        return sample

    def _check(self) -> None:
        for stamp in self.files:
            # A file that is deleted stays mapped as it was.
            if (status := _status(Path(stamp.path))) not in (None, (stamp.size, stamp.time)):
                _ensure_same_content(stamp, status)


@lru_cache(1 << 16)
def _ensure_same_content(stamp: FileStamp, status: tuple[int, int]) -> None:
    """Another time alone is no change: each node may have a copy of its own."""
    if (
        status[0] != stamp.size
        or _digest_of_pieces(Path(stamp.path), stamp.size, stamp.stride) != stamp.digest
    ):
        raise bad_data(
            f"{stamp.path} is not the file that this run started with; restore it, and keep it the same on "
            "every node, or if the change is meant, raise data.revision"
        )


def _changes(before: list[FileStamp], now: list[FileStamp]) -> list[str]:
    old, new = ({each.path: each for each in files} for files in (before, now))
    return [f"{path} {what}" for path in old | new if (what := _change(old.get(path), new.get(path)))]


def _change(old: FileStamp | None, new: FileStamp | None) -> str | None:
    if old is None or new is None:
        return "is new" if new else "is gone"
    if old.digest == new.digest:
        return None
    if is_url(new.path) and not new.time and old.size == new.size:  # only its ETag is known
        return "has changed or was uploaded again (with the same text, the run would keep its place)"
    return "has changed"


def _status(path: DataFile) -> tuple[int, int] | None:
    if isinstance(path, RemoteFile):
        return path.stored.size, 0
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def _digest_of_pieces(path: Path, size: int, stride: int) -> str:
    digest, starts = sha256(), range(0, size, PIECE_BYTES)
    try:
        with path.open("rb") as file:
            for start in sorted({*starts[::stride], *starts[-1:]}):
                file.seek(start)
                digest.update(file.read(PIECE_BYTES))
    except OSError as error:
        raise bad_data(f"cannot read {path} ({error.strerror}); check the path and `volumes`") from error
    return digest.hexdigest()[:16]
