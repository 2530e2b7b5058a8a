"""`kubetron verify`: checks every byte of a run's checkpoints. It only reads, and imports no torch."""

import json
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Literal

from kubetron.recipe.schema.urls import is_url
from kubetron.report import Record, now
from kubetron_trainer.checkpoints import base_copy
from kubetron_trainer.checkpoints.index import BACKEND_FILE, INDEX_FILE, CheckpointIndex
from kubetron_trainer.copies.remote import DamagedCopyError, RemoteFolder, RemoteRun, checksum_in_store
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.storage.checkpoint_store import (
    MARKER,
    CheckpointMarker,
    CommittedCheckpoint,
    ensure_size,
    parse_marker,
    read_marker,
)
from kubetron_trainer.storage.damage import (
    WRONG_CHECKSUM,
    DamagedCheckpointError,
    checksum_in_file,
    joined_checksum,
)
from kubetron_trainer.storage.object_store import StoreClient
from kubetron_trainer.storage.run_dir import RunDir
from kubetron_trainer.storage.train_state import TrainState

_READERS = 8
_PART_BYTES = 2**26
_WITHOUT_CHECKSUMS = (
    "it was saved without checksums, so its tensors are checked by the CRC-32 in their archives; "
    "the archives' headers and padding, the index and the marker are checked only for their form"
)
_WITHOUT_MARKER = "without the marker, only the tensors that the index leads to are checked"
_ONLY_WEIGHTS = "it is an adapter's copy of its base, of which only the weights are needed and checked"
_WITHOUT_INDEX = "without the index, its tensors cannot be checked"


class NoCheckpointError(Exception):
    """The folder that the command was given has nothing to verify."""


class FileProblem(Record):
    """What is wrong with one file."""

    file: str
    reason: str


class Verification(Record):
    """What was found of one checkpoint."""

    path: str
    status: Literal["whole", "damaged", "unreadable", "unfinished"]
    damaged: list[FileProblem] = []  # noqa: RUF012
    unreadable: list[FileProblem] = []  # noqa: RUF012
    """Files that the volume would not give, or that are of a later format. They may be whole."""
    not_covered: str | None = None

    @property
    def has_failed(self) -> bool:
        return bool(self.damaged or self.unreadable)

    def __str__(self) -> str:
        notes = [f"{problem.file} {problem.reason}" for problem in (*self.damaged, *self.unreadable)]
        return "\n  ".join([f"{self.path}: {self.status}", *notes, *filter(None, [self.not_covered])])


def find_checkpoints(folder: Path) -> list[Path]:
    """A run's saves, the newest first, and its copy of `initFrom`'s; or the checkpoint that `folder` is."""
    if not folder.is_dir():
        raise NoCheckpointError(f"{folder} is not a folder; give a run's folder, or one of its checkpoints")
    if any((folder / name).exists() for name in (INDEX_FILE, BACKEND_FILE)) or any(folder.glob("*.distcp")):
        return [folder]
    run_dir = RunDir(folder.parent if RunDir(folder.parent).checkpoints.path == folder else folder)
    if saves := [path for run in (run_dir, run_dir.base) for _, _, path in run.checkpoints.folders()]:
        return saves
    if run_dir.marker.exists():
        raise NoCheckpointError(f"{run_dir} has no checkpoint yet")
    raise NoCheckpointError(
        f"{folder} is neither a run nor a checkpoint; give the folder that holds checkpoints/"
    )


def verify(path: Path) -> Verification:
    """Checks one checkpoint, which a live run may be writing or pruning."""
    with ThreadPoolExecutor(_READERS) as pool:
        found = _Verifier(path, pool).run()
    # Megatron writes this file last, just before the marker, and pruning removes the marker first.
    if not (path / MARKER).exists() and not (path / BACKEND_FILE).exists():
        return Verification(path=str(path), status="unfinished")
    return found


class _Verifier:
    """Goes through a checkpoint's files, and keeps the first problem of each."""

    def __init__(self, path: Path, pool: Executor) -> None:
        self._path, self._pool = path, pool
        self._holds_only_weights = base_copy.holds_only_weights(path)
        self._damaged: dict[Path, str] = {}
        self._unreadable: dict[Path, str] = {}
        self._not_covered: str | None = None

    def run(self) -> Verification:
        marker = self._read_marker()
        for name, size in marker.files.items():
            with self._checking(name):
                ensure_size(self._path / name, size)
        if self._holds_only_weights:
            self._not_covered = self._not_covered or _ONLY_WEIGHTS
        else:
            self._compare_checksums(marker)
        self._read_through_index(marker)
        return Verification(
            path=str(self._path),
            status="damaged" if self._damaged else "unreadable" if self._unreadable else "whole",
            damaged=_listed(self._damaged),
            unreadable=_listed(self._unreadable),
            not_covered=self._not_covered,
        )

    def _read_marker(self) -> CheckpointMarker:
        """The marker, or in its place one that lists the files as they are."""
        with self._checking(MARKER):
            if (marker := read_marker(self._path)) is None:
                raise DamagedCheckpointError(self._path / MARKER, "is missing")
            self._not_covered = None if marker.file_checksums else _WITHOUT_CHECKSUMS
            return marker
        self._not_covered, sizes = _WITHOUT_MARKER, {}
        for file in self._path.glob("*.distcp"):
            with self._checking(file.name):
                sizes[file.name] = file.stat().st_size
        return CheckpointMarker(time=now(), position=TrainState(), files=sizes)

    def _compare_checksums(self, marker: CheckpointMarker) -> None:
        """Of whole files, each read in parts so that a large one is shared among the threads."""
        parts = {
            name: [
                (self._pool.submit(checksum_in_file, self._path / name, offset, length), length)
                for offset in range(0, size, _PART_BYTES)
                for length in [min(_PART_BYTES, size - offset)]
            ]
            for name, size in marker.files.items()
            if name in marker.file_checksums and self._is_sound(name)
        }
        for name, its_parts in parts.items():
            with self._checking(name):
                checksum = 0
                for part, length in its_parts:
                    checksum = joined_checksum(checksum, part.result(), length)
                if checksum != marker.file_checksums[name]:
                    raise DamagedCheckpointError(self._path / name, WRONG_CHECKSUM)

    def _read_through_index(self, marker: CheckpointMarker) -> None:
        """Reads the index as a load would, and unless whole files were compared, all that it leads to."""
        index, checkpoint = None, CommittedCheckpoint(self._path, marker)
        if self._is_sound(INDEX_FILE) and self._path / MARKER not in self._unreadable:
            with self._checking(INDEX_FILE):
                index = CheckpointIndex(checkpoint)
        if marker.file_checksums and not self._holds_only_weights:
            return
        if index is None:
            self._not_covered = _WITHOUT_INDEX
            return
        chunks = (
            chunk for chunk in index.chunks() if not (self._holds_only_weights and chunk.is_optimizer_state)
        )
        self._check_all(
            [
                (BACKEND_FILE, index.check_backend),
                *((archive.file, partial(index.check_archive, archive)) for archive in index.others),
                *((chunk.archive.file, partial(index.check_chunk, chunk)) for chunk in chunks),
            ]
        )

    def _check_all(self, checks: Iterable[tuple[str, Callable[[], None]]]) -> None:
        begun = [(name, self._pool.submit(check)) for name, check in checks if self._is_sound(name)]
        for name, check in begun:
            with self._checking(name):
                check.result()

    def _is_sound(self, name: str) -> bool:
        return self._path / name not in self._damaged and self._path / name not in self._unreadable

    @contextmanager
    def _checking(self, name: str) -> Iterator[None]:
        try:
            yield
        except DamagedCheckpointError as damage:
            self._damaged.setdefault(damage.file, damage.reason)
        except FileNotFoundError:
            self._damaged.setdefault(self._path / name, "is missing")
        except (OSError, TrainingError) as error:
            reason = getattr(error, "strerror", None) or error
            self._unreadable.setdefault(self._path / name, f"cannot be read: {reason}")


def verify_copy(url: str) -> Iterator[Verification]:
    """Checks a run's copy in an object store: its checkpoints, then its other folders. Or one such folder."""
    remote = RemoteRun(StoreClient(), url, RunDir(Path()))
    others = map(remote.folder, (remote.run_dir.export, remote.run_dir.origin, remote.run_dir.base.path))
    folders = [*map(remote.checkpoint_folder, remote.names()), *(each for each in others if each.objects())]
    for folder in folders or [RemoteFolder(remote.client, remote.url)]:
        try:
            yield _verify_stored(folder)
        except DamagedCopyError as damage:
            problem = FileProblem(file=damage.url, reason=damage.reason)
            yield Verification(path=folder.url, status="damaged", damaged=[problem])


def _verify_stored(folder: RemoteFolder) -> Verification:
    if (listing := folder.listing()) is None:
        return Verification(path=folder.url, status="unfinished")
    reasons = {
        name: WRONG_CHECKSUM
        for name, checksum in listing.sums.checksums.items()
        if checksum_in_store(folder.client, listing.objects[name]) != checksum
    }
    if INDEX_FILE in listing.objects:
        try:
            parse_marker(listing.marker, Path(folder.url))
        except DamagedCheckpointError as damage:
            reasons[MARKER] = damage.reason
    damaged = [FileProblem(file=folder.url_of(name), reason=reason) for name, reason in reasons.items()]
    return Verification(path=folder.url, status="damaged" if damaged else "whole", damaged=damaged)


def _listed(problems: dict[Path, str]) -> list[FileProblem]:
    return [FileProblem(file=str(file), reason=reason) for file, reason in sorted(problems.items())]


def main(folder: str, output: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    found = []
    try:
        results = (
            verify_copy(folder) if is_url(folder) else map(verify, find_checkpoints(Path(folder).absolute()))
        )
        for result in results:
            found.append(result)
            if output != "json":
                print(found[-1], flush=True)
    except (NoCheckpointError, TrainingError) as error:
        sys.exit(str(error))
    except OSError as error:
        sys.exit(f"cannot read {error.filename or folder}: {error.strerror}")
    if output == "json":
        print(json.dumps({"checkpoints": [each.to_json() for each in found]}, indent=2))
    finished = [each for each in found if each.status != "unfinished"]
    if not finished:
        sys.exit(f"{folder} has no finished checkpoint")
    if failed := sum(each.has_failed for each in finished):
        sys.exit(f"checkpoints that are damaged or unreadable: {failed} of {len(finished)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
