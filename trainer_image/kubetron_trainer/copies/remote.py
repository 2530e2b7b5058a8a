"""Reads a run's copy, which is laid out as the run's folder is.

Each of its folders (a checkpoint, `export`, `origin`, `init-from`) has a list of its files with their
checksums, and is committed by its marker, which is written last and deleted first.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from pydantic import Field, field_validator

from kubetron.recipe.schema.urls import join_url
from kubetron.report import Cause, VersionedRecord
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.storage import atomic
from kubetron_trainer.storage.checkpoint_store import (
    DIVERGED,
    FAILED_LOAD,
    HEALTHY,
    MARKER,
    CommittedCheckpoint,
    is_saved_file,
    parse_marker,
    step_and_generation,
)
from kubetron_trainer.storage.damage import (
    WRONG_CHECKSUM,
    DamagedCheckpointError,
    checksum_in_file,
    checksum_of,
    joined_checksum,
)
from kubetron_trainer.storage.object_store import (
    CONNECTIONS,
    PART_BYTES,
    ObjectMissingError,
    StoreClient,
    StoredObject,
)
from kubetron_trainer.storage.records import DamagedRecordError, NewerRecordError, parse_record
from kubetron_trainer.storage.run_dir import RunDir

SUMS = "kubetron-sums.json"

type Advance = Callable[[int], None]


class CopySums(VersionedRecord):
    """A folder's `kubetron-sums.json`. It is also written before the files, to account for leftovers."""

    of: str
    """What tells this content from any other that the folder may have had."""
    sizes: dict[str, int]
    checksums: dict[str, int] = Field({})
    """The CRC-32 of each file, once it is known."""

    @field_validator("sizes")
    @classmethod
    def _stay_in_the_folder(cls, sizes: dict[str, int]) -> dict[str, int]:
        if any(name.startswith("/") or ".." in PurePosixPath(name).parts for name in sizes):
            raise ValueError("a file is outside the folder")
        return sizes


class DamagedCopyError(TrainingError):
    """An object of a committed folder is not as it was written."""

    def __init__(self, url: str, reason: str) -> None:
        super().__init__(Cause.STORAGE_ERROR, f"{url} {reason}", is_final=True)
        self.url, self.reason = url, reason


@dataclass(frozen=True)
class FolderListing:
    """A committed folder of the copy, whose files all have their sizes."""

    marker: bytes
    sums: CopySums
    objects: dict[str, StoredObject]


@dataclass(frozen=True)
class RemoteFolder:
    """One folder of the copy."""

    client: StoreClient
    url: str

    def url_of(self, name: str) -> str:
        return join_url(self.url, name)

    def objects(self) -> dict[str, StoredObject]:
        return {each.url.removeprefix(self.url_of("")): each for each in self.client.objects(self.url)}

    def sums(self) -> CopySums | None:
        """None if they are missing or damaged."""
        try:
            return parse_record(CopySums, self.client.read(self.url_of(SUMS)), Path(SUMS))
        except (ObjectMissingError, DamagedRecordError):
            return None
        except NewerRecordError:
            raise newer_copy(self.url) from None

    def listing(self) -> FolderListing | None:
        """None if the folder is not committed. Raises DamagedCopyError."""
        try:
            marker = self.client.read(self.url_of(MARKER))
        except ObjectMissingError:
            return None
        sums, objects = self.sums(), self.objects()
        if MARKER not in objects:  # it is being removed
            return None
        if sums is None or sums.checksums.keys() != sums.sizes.keys():
            raise DamagedCopyError(self.url_of(SUMS), "is missing or unreadable")
        for name, size in sums.sizes.items():
            if name not in objects:
                raise DamagedCopyError(self.url_of(name), "is missing")
            if objects[name].size != size:
                reason = f"has {objects[name].size} bytes in place of {size}"
                raise DamagedCopyError(self.url_of(name), reason)
        return FolderListing(marker, sums, objects)

    def fetch(self, target: Path, advance: Advance = lambda count: None) -> FolderListing | None:
        """Downloads the folder, checks its files and writes its marker. None if it is not committed.

        A file that is there already, and right, is kept. Raises DamagedCopyError.
        """
        if (listing := self.listing()) is None:
            return None
        sums = listing.sums

        def is_wrong(name: str) -> bool:
            file, size = target / name, sums.sizes[name]
            has_size = file.exists() and file.stat().st_size == size
            return not has_size or checksum_in_file(file, 0, size) != sums.checksums[name]

        with atomic.writing(target), ThreadPoolExecutor(CONNECTIONS) as pool:
            wrong = list(sums.sizes)
            for may_fetch in (True, True, False):  # the first wrong answer may be the network's
                wrong = [
                    name for name, verdict in zip(wrong, pool.map(is_wrong, wrong), strict=True) if verdict
                ]
                if may_fetch:
                    self.client.download({target / name: listing.objects[name] for name in wrong}, advance)
            if wrong:
                raise DamagedCopyError(self.url_of(wrong[0]), WRONG_CHECKSUM)
            target.mkdir(parents=True, exist_ok=True)
            for note in {HEALTHY, DIVERGED} & listing.objects.keys():
                (target / note).write_bytes(self.client.read(self.url_of(note)))
            with atomic.drafting(target / MARKER) as draft:
                draft.write_bytes(listing.marker)
        return listing

    def remove(self) -> None:
        """Deletes what Kubetron wrote here, the marker first. Any other object stays."""
        if SUMS in (objects := self.objects()):
            names = list(sums.sizes if (sums := self.sums()) else filter(is_saved_file, objects))
            self.client.delete(self.url_of(name) for name in (MARKER, HEALTHY, DIVERGED) if name in objects)
            with ThreadPoolExecutor(CONNECTIONS) as pool:
                list(pool.map(lambda name: self.client.delete([self.url_of(name)]), names))
            self.client.delete([self.url_of(SUMS)])


class RemoteRun:
    """A run's copy. Its checkpoints have the paths that they have, or would have, in `run_dir`."""

    def __init__(self, client: StoreClient, url: str, run_dir: RunDir) -> None:
        self.client, self.url, self.run_dir = client, url.rstrip("/"), run_dir
        self._seen: dict[str, CommittedCheckpoint | DamagedCopyError | None] = {}

    def url_of(self, path: Path) -> str:
        """Of a file or folder in `run_dir`."""
        return join_url(self.url, path.relative_to(self.run_dir.path).as_posix())

    def folder(self, path: Path) -> RemoteFolder:
        return RemoteFolder(self.client, self.url_of(path))

    def checkpoint_folder(self, name: str) -> RemoteFolder:
        return self.folder(self.run_dir.checkpoints.path / name)

    def names(self) -> list[str]:
        """Those of the checkpoints' folders, committed or not, the last written first."""
        _, folders = self.client.children(self.url_of(self.run_dir.checkpoints.path))
        names = {url.rstrip("/").rpartition("/")[2] for url in folders}
        self.forget(self._seen.keys() - names)
        return sorted(filter(step_and_generation, names), key=age_of, reverse=True)

    def look(self, name: str) -> CommittedCheckpoint | DamagedCopyError | None:
        """A checkpoint, what is wrong with it, or None if it is not committed. The store is asked once."""
        if name not in self._seen:
            try:
                self._seen[name] = self._read(name)
            except DamagedCopyError as damage:
                self._seen[name] = damage
        return self._seen[name]

    def forget(self, names: Iterable[str]) -> None:
        for name in list(names):
            self._seen.pop(name, None)

    def sound(self, names: Iterable[str]) -> Iterator[CommittedCheckpoint]:
        """Of those, the ones that a run may go on from, the newest first."""
        return lineage(found for name in names if isinstance(found := self.look(name), CommittedCheckpoint))

    def fetch_checkpoint(
        self, checkpoint: CommittedCheckpoint, advance: Advance = lambda count: None
    ) -> None:
        """Puts it at its path. Raises DamagedCopyError."""
        folder = self.folder(checkpoint.path)
        if not folder.fetch(checkpoint.path, advance):
            raise DamagedCopyError(folder.url_of(MARKER), "is missing")
        for note in checkpoint.path.glob(f"{FAILED_LOAD}*"):
            note.unlink()

    def fetch_sources(self, checkpoint: CommittedCheckpoint, advance: Advance = lambda count: None) -> None:
        """Fetches what it is of no use without: the first model's tokenizer, and an adapter's base."""
        self.folder(self.run_dir.origin).fetch(self.run_dir.origin)
        if checkpoint.state.base_digest:
            self.folder(self.run_dir.base.path).fetch(self.run_dir.base.path, advance)

    def fetch_file(self, path: Path) -> None:
        """Fetches one of the run's records, if the copy has it."""
        with suppress(ObjectMissingError):
            if stored := self.client.find(self.url_of(path)):
                self.client.download({path: stored})

    def _read(self, name: str) -> CommittedCheckpoint | None:
        path, folder = self.run_dir.checkpoints.path / name, self.checkpoint_folder(name)
        if (listing := folder.listing()) is None:
            return None
        try:
            marker = parse_marker(listing.marker, path)
        except DamagedCheckpointError as damage:
            raise DamagedCopyError(folder.url_of(MARKER), damage.reason) from None
        return CommittedCheckpoint.with_notes(path, marker, lambda note: note in listing.objects)


def age_of(name: str) -> tuple[int, int]:
    """Orders checkpoints as they were written, which is not by step once a run has gone back."""
    step, generation = step_and_generation(name) or (0, 0)
    return generation, step


def lineage(checkpoints: Iterable[CommittedCheckpoint]) -> Iterator[CommittedCheckpoint]:
    """Leaves out those that diverged, and those that a later one has gone back from. The newest is first."""
    floor = None
    for found in checkpoints:
        if not found.is_diverged and (floor is None or found.step < floor):
            floor = found.step
            yield found


def checksum_in_store(client: StoreClient, stored: StoredObject) -> int:
    """The checksum of an object, which is read in ranges, side by side."""

    def of_part(start: int) -> tuple[int, int]:
        content = client.read_range(stored, start, min(start + PART_BYTES, stored.size))
        return checksum_of(content), len(content)

    checksum = 0
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        for part in pool.map(of_part, range(0, stored.size, PART_BYTES)):
            checksum = joined_checksum(checksum, *part)
    return checksum


def newer_copy(url: str) -> TrainingError:
    return TrainingError(Cause.FOLDER_MISMATCH, f"{url} was written by a newer Kubetron; use a newer trainer")
