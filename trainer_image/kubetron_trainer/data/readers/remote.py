"""The files that URLs name, in a bucket or in one of the hub's data sets.

Text and records are read as they arrive, in ranges and ahead of their reader, and take no room on the volume.
What is mapped or loaded by name, such as tokens and weights, is downloaded once.

Each listing is kept. A later start lists again, to notice a change, and goes by the kept one if the store
does not answer. So a run that has its tokens does not depend on the store.
"""

import io
import shutil
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from hashlib import sha256
from itertools import islice
from pathlib import Path, PurePosixPath
from threading import Lock
from typing import Any, Self

from kubetron.recipe.schema.data_paths import WILDCARD
from kubetron.recipe.schema.runtime import ObjectStore
from kubetron.recipe.schema.spec import Recipe
from kubetron.recipe.schema.urls import HUB_DATASETS, is_url, join_url, split_url, why_unusable
from kubetron.report import Cause, VersionedRecord
from kubetron_trainer import hub
from kubetron_trainer.data.errors import bad_data
from kubetron_trainer.data.readers.hub_datasets import DatasetClient, DatasetCommit, resolve_dataset
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.storage import atomic
from kubetron_trainer.storage.object_store import (
    CONNECTIONS,
    StoreClient,
    StoredObject,
    StoreError,
    StoreUnreachableError,
)
from kubetron_trainer.storage.records import RecordError, read_record
from kubetron_trainer.storage.run_dir import RunDir

BLOCK_BYTES = 4 << 20
BLOCKS_AHEAD = 8
FILES_AHEAD = 16
RETRY_SECONDS = 10  # after which `hub.patiently` takes over, and says that it waits
RELISTING_SECONDS = 2
_MOST_BLOCKS = 48
_MID_READ_SECONDS = 600  # which even a command waits, since it would lose its work
_GIB = 2**30

type _Lister = Callable[[StoreClient], list[StoredObject]]


class KeptListing(VersionedRecord):
    """What a URL named when it was last listed."""

    url: str
    objects: list[StoredObject]


@dataclass(frozen=True)
class RemoteFile:
    """One version of an object, which the readers take in place of a path."""

    stored: StoredObject
    remote: "RemoteFiles" = field(compare=False, repr=False)

    def __str__(self) -> str:
        return self.stored.url

    @property
    def name(self) -> str:
        return self.stored.url.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def digest(self) -> str:
        """Stands for that of the content, which only a read would tell."""
        return _digest(self.stored.size, self.stored.version or self.stored.url)[:16]

    def open(self) -> io.RawIOBase:
        """A stream that can seek, and fetches little more than is read."""
        return _RemoteStream(self.stored, self.remote.blocks)


type DataFile = Path | RemoteFile


class RemoteFiles:
    """The listings and downloads that are kept in one folder. Threads may share it."""

    def __init__(self, folder: Path, settings: ObjectStore | None = None) -> None:
        self.folder, self._settings = folder.absolute(), settings
        self.warnings: dict[str, str] = {}
        """By bucket: why a kept listing was taken."""
        self.blocks = _Blocks(self.client_for)
        self._store, self._quick = (
            StoreClient(settings, RETRY_SECONDS),
            StoreClient(settings, RELISTING_SECONDS),
        )
        self._datasets = DatasetClient(self._pinned_dataset)
        self._listings: dict[Path, list[StoredObject]] = {}

    def __reduce__(self) -> tuple[object, ...]:
        """Another process makes connections of its own."""
        return RemoteFiles, (self.folder, self._settings)

    @classmethod
    def of_run(cls, run_dir: RunDir, recipe: Recipe) -> Self:
        return cls(run_dir.data_cache / "downloads", recipe.object_store)

    def client_for(self, url: str) -> StoreClient:
        return self._datasets if url.startswith(HUB_DATASETS) else self._store

    def listing(self, url: str) -> list[StoredObject]:
        """The object of that name, or all that is in that folder, or at least all that a glob could match."""
        url = url.rstrip("/")
        return self._kept(url, "all", partial(_list, url))

    def names_in(self, url: str) -> dict[str, StoredObject]:
        """What a folder holds, by the path within it."""
        start = join_url(url, "")
        return {each.url[len(start) :]: each for each in self.listing(url) if each.url.startswith(start)}

    def find(self, url: str) -> StoredObject | None:
        return next((each for each in self.listing(url) if each.url == url), None)

    def beside(self, url: str) -> dict[str, StoredObject]:
        """The objects in the same folder as this one, by name."""
        folder = url.rpartition("/")[0]
        found = self._kept(folder, "children", lambda client: client.children(folder)[0])
        return {each.url.rpartition("/")[2]: each for each in found}

    def place_of(self, url: str) -> Path:
        """Where an object, or a folder of them, lies once it is downloaded."""
        return self.folder.joinpath(*split_url(url))

    def name_of(self, path: Path) -> str:
        """The URL of a download, and the path of any other file."""
        if not path.is_relative_to(self.folder):
            return str(path)
        return path.relative_to(self.folder).as_posix().replace("/", "://", 1)

    def file(self, path: str) -> str:
        """A path as it is, or the path of a URL's download."""
        if not is_url(path):
            return path
        if (stored := self.find(path)) is None:
            raise bad_data(f"there is no object {path}; check the URL")
        return str(self.download([stored])[0])

    def files_in(self, url: str, names: Iterable[str]) -> Path:
        """Downloads those of the names that a folder has, and gives the folder that holds them."""
        found = self.names_in(url)
        self.download([found[name] for name in names if name in found])
        return self.place_of(url)

    def download(self, objects: Sequence[StoredObject]) -> list[Path]:
        """The path of each object, which is fetched unless that very version is there."""
        places = {self.place_of(each.url): each for each in objects}
        if absent := {path: each for path, each in places.items() if not _holds(path, each)}:
            with atomic.writing(self.folder):
                self._clear_room(absent)
                client = self.client_for(objects[0].url)

                def fetch_the_rest() -> None:
                    client.download({path: each for path, each in absent.items() if not path.exists()})

                hub.patiently(fetch_the_rest, otherwise=_MID_READ_SECONDS)
        return [self.place_of(each.url) for each in objects]

    def discard(self, paths: Iterable[Path]) -> None:
        """Removes downloads that are needed no more."""
        for path in paths:
            path.unlink(missing_ok=True)
            _version_of(path).unlink(missing_ok=True)

    def _clear_room(self, absent: dict[Path, StoredObject]) -> None:
        """Removes other versions first, so that a file which then appears is of the version beside it."""
        needed = 0
        for path, stored in absent.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.exists() or not _is_meant_for(path, stored):
                path.unlink(missing_ok=True)
                atomic.write_atomically(_version_of(path), stored.version)
            needed += stored.size
        drafts = (draft for folder in {path.parent for path in absent} for draft in folder.glob(".draft-*"))
        with suppress(FileNotFoundError):  # another thread's has just been finished
            needed -= sum(draft.stat().st_size for draft in drafts)
        if needed > (free := shutil.disk_usage(self.folder).free):
            raise TrainingError(
                Cause.STORAGE_ERROR,
                f"{max(absent.values(), key=lambda each: each.size).url} needs {needed / _GIB:,.1f} GiB, and "
                f"{self.folder} has {free / _GIB:,.1f} free; make the claim larger (storage.size)",
                is_final=True,
            )

    def _kept(self, url: str, kind: str, list_with: _Lister) -> list[StoredObject]:
        if why := why_unusable(url, takes_datasets=True):
            raise bad_data("; ".join(why))
        path = self.folder / "listings" / f"{_digest(url, kind)}.json"
        if path not in self._listings:
            kept = None
            with suppress(FileNotFoundError, RecordError):
                kept = read_record(KeptListing, path).objects
            if kept is None or url.startswith(HUB_DATASETS):
                found = hub.patiently(partial(list_with, self.client_for(url)))
            else:
                found = self._relisted(url, kept, list_with)
            if found != kept:
                _write(path, KeptListing(url=url, objects=found))
            self._listings[path] = found
        return self._listings[path]

    def _relisted(self, url: str, kept: list[StoredObject], list_with: _Lister) -> list[StoredObject]:
        bucket = split_url(url)[1]
        if bucket in self.warnings:
            return kept
        try:
            return list_with(self._quick) or kept  # a source may be cleared away once it is tokenized
        except StoreError as error:
            self.warnings[bucket] = f"the files are taken to be as they were last listed: {error}"
            return kept

    def _pinned_dataset(self, root: str) -> DatasetCommit:
        path = self.folder / "listings" / f"{_digest(root, 'commit')}.json"
        with suppress(FileNotFoundError, RecordError):
            return read_record(DatasetCommit, path)
        _write(path, found := resolve_dataset(root))
        return found


class _Blocks:
    """The pieces of objects that are on their way, or were read lately."""

    def __init__(self, client_for: Callable[[str], StoreClient]) -> None:
        self._client_for, self._pool, self._lock = client_for, ThreadPoolExecutor(CONNECTIONS), Lock()
        self._held: OrderedDict[tuple[StoredObject, int], Future[memoryview]] = OrderedDict()

    def ask_for(self, stored: StoredObject, number: int) -> Future[memoryview]:
        start, key = number * BLOCK_BYTES, (stored, number)
        with self._lock:
            if key not in self._held:
                read, end = self._client_for(stored.url).read_range, min(start + BLOCK_BYTES, stored.size)
                self._held[key] = self._pool.submit(read, stored, start, end)
            self._held.move_to_end(key)
            if len(self._held) > _MOST_BLOCKS:
                self._held.popitem(last=False)
            return self._held[key]

    def get(self, stored: StoredObject, number: int) -> memoryview:
        """One block. If the one before it was read, so will the next ones be."""
        is_in_order, wanted = (stored, number - 1) in self._held, self.ask_for(stored, number)
        if is_in_order:
            for later in range(-(-stored.size // BLOCK_BYTES))[number + 1 :][:BLOCKS_AHEAD]:
                self.ask_for(stored, later)
        if wanted.exception():
            self.forget(stored)
        return wanted.result()

    def forget(self, stored: StoredObject) -> None:
        with self._lock:
            for key in [key for key in self._held if key[0] == stored]:
                del self._held[key]


class _RemoteStream(io.RawIOBase):
    def __init__(self, stored: StoredObject, blocks: _Blocks) -> None:
        self._stored, self._blocks, self._position = stored, blocks, 0
        self._number, self._block = -1, memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._position = (0, self._position, self._stored.size)[whence] + offset
        return self._position

    def readinto(self, buffer: Any, /) -> int:
        if self._position >= self._stored.size:
            return 0
        number, start = divmod(self._position, BLOCK_BYTES)
        if number != self._number:
            get = partial(self._blocks.get, self._stored, number)
            with hub.wrap_errors(self._stored.url):
                self._number, self._block = number, hub.patiently(get, otherwise=_MID_READ_SECONDS)
        piece = self._block[start : start + len(buffer)]
        memoryview(buffer).cast("B")[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)

    def close(self) -> None:
        self._blocks.forget(self._stored)
        super().close()


def read_ahead(files: Sequence[DataFile]) -> Iterator[DataFile]:
    """The files in turn, with the start of the next ones on its way, so that many small ones are quick."""
    coming = iter(files)
    for at, file in enumerate(files):
        for later in islice(coming, 1 if at else FILES_AHEAD):
            if isinstance(later, RemoteFile) and later.stored.size:
                later.remote.blocks.ask_for(later.stored, 0)
        yield file


def folder_of_url(url: str) -> str:
    """The folder that holds all that a glob can match. A URL without wildcards is its own."""
    return url[: found.start()].rpartition("/")[0] if (found := WILDCARD.search(url)) else url


@contextmanager
def naming(field: str) -> Iterator[None]:
    """Begins the message of a failure with the field that gave the URL."""
    with hub.wrap_errors(field):
        try:
            yield
        except TrainingError as error:
            raise TrainingError(error.cause, f"{field}: {error}", is_final=error.is_final) from None


def _list(url: str, client: StoreClient) -> list[StoredObject]:
    if (folder := folder_of_url(url)) != url:
        part = url[len(folder) + 1 :].partition("/")[0]
        objects, folders = client.children(folder)
        names = (each.rpartition("/")[2] for each in folders)
        return (
            client.objects(folder)
            if any(name == part or fnmatchcase(name, part) for name in names)
            else objects
        )
    try:
        itself = client.find(url)
    except StoreUnreachableError:
        raise
    except StoreError:  # a policy may grant all that is in a folder, and not its name
        if found := client.objects(url):
            return found
        raise
    if itself and itself.size:
        return [itself]
    return client.objects(url) or ([itself] if itself else [])  # Azure has an empty object for each folder


def _digest(*values: object) -> str:
    return sha256(repr(values).encode()).hexdigest()[:32]


def _version_of(path: Path) -> Path:
    return path.with_name(f".version-{_digest(path.name)}")


def _is_meant_for(path: Path, stored: StoredObject) -> bool:
    with suppress(FileNotFoundError):
        return _version_of(path).read_text(encoding="utf-8") == stored.version
    return False


def _holds(path: Path, stored: StoredObject) -> bool:
    return _is_meant_for(path, stored) and path.is_file() and path.stat().st_size == stored.size


def _write(path: Path, record: VersionedRecord) -> None:
    with atomic.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        atomic.write_atomically(path, record.model_dump_json())
