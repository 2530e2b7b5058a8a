"""Uploads one folder of a run, with the help of every pod that is up.

Pod 0 posts the task on the volume, and each pod uploads the files of its own share. A file is taken by
creating a receipt for it, which is filled in once the object has been read back and has the right checksum.
Pod 0 then takes whatever has no receipt, or one that has lapsed, so no other pod is ever needed.
"""

import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Event, Thread

from kubetron.recipe.launch import digest
from kubetron.report import Cause, VersionedRecord
from kubetron_trainer.copies.remote import SUMS, CopySums, RemoteFolder, RemoteRun, checksum_in_store
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.storage import atomic
from kubetron_trainer.storage.checkpoint_store import MARKER
from kubetron_trainer.storage.damage import WRONG_CHECKSUM, DamagedCheckpointError, checksum_in_file
from kubetron_trainer.storage.object_store import CONNECTIONS, PART_BYTES, StoredObject, StoreError
from kubetron_trainer.storage.records import RecordError, read_record

POLL_SECONDS = 1.0
RENEW_SECONDS = 15
LAPSE_SECONDS = 120
LARGE_FILES = 2  # at a time; each has `CONNECTIONS` parts in memory


class UploadTask(VersionedRecord):
    """`copy/task.json`: the folder that is being uploaded."""

    url: str
    """The copy's."""
    folder: str
    """Its path in the run's folder."""
    sums: CopySums
    """With the checksums that the files are known to have."""


class UploadReceipt(VersionedRecord):
    """That this version of an object has been read back. The file is empty until then."""

    version: str
    checksum: int


@dataclass(frozen=True)
class FolderUpload:
    """The upload of a task's files, as any pod sees it."""

    remote: RemoteRun
    task: UploadTask

    @property
    def _source(self) -> Path:
        return self.remote.run_dir.path / self.task.folder

    @property
    def _target(self) -> RemoteFolder:
        return self.remote.folder(self._source)

    @property
    def _receipts(self) -> Path:
        return self.remote.run_dir.copy / f"receipts-{digest(self.task.to_json())}"

    def lead(self, pods: int, ensure_may_write: Callable[[], None]) -> None:
        """Sees that every file is in the store, and writes their sums. The marker is left to the caller.

        Raises DamagedCheckpointError for a file on the volume, or FileNotFoundError if one is removed.
        """
        target, sums, posted = self._target, self.task.sums, _task_file(self.remote)
        ensure_may_write()
        if (earlier := target.sums()) and earlier.of != sums.of:
            target.remove()
        target.client.delete([target.url_of(MARKER)] if target.client.find(target.url_of(MARKER)) else [])
        target.client.write(target.url_of(SUMS), sums.model_dump_json(indent=1).encode())
        self._reset_receipts()
        atomic.write_atomically(posted, self.task.model_dump_json())
        try:
            self.upload_share(0, pods)
            checksums = self._finish()
        finally:
            posted.unlink(missing_ok=True)
        ensure_may_write()
        sums = sums.model_copy(update={"checksums": checksums})
        target.client.write(target.url_of(SUMS), sums.model_dump_json(indent=1).encode())
        shutil.rmtree(self._receipts, ignore_errors=True)

    def upload_share(self, index: int, pods: int) -> None:
        self._upload_all(sorted(self.task.sums.sizes)[index::pods])

    def _reset_receipts(self) -> None:
        """Keeps those of objects that are still there, so that a copy which was killed goes on."""
        for other in self._receipts.parent.glob("receipts-*"):
            if other != self._receipts:
                shutil.rmtree(other, ignore_errors=True)
        if self._receipts.exists():
            objects = self._target.objects()
            for name in self.task.sums.sizes:
                if not self._vouches(name, objects.get(name)):
                    self._receipt_of(name).unlink(missing_ok=True)
        self._receipts.mkdir(parents=True, exist_ok=True)

    def _finish(self) -> dict[str, int]:
        left, checksums = list(self.task.sums.sizes), {}
        while True:
            self._upload_all(reversed(left))  # from the end, where the other pods come last
            for name in left:
                if receipt := self._read_receipt(name):
                    checksums[name] = receipt.checksum
                else:
                    with suppress(FileNotFoundError):
                        if time.time() - self._receipt_of(name).stat().st_mtime > LAPSE_SECONDS:
                            self._receipt_of(name).unlink()
            if not (left := [name for name in left if name not in checksums]):
                return checksums
            time.sleep(POLL_SECONDS / 4)

    def _upload_all(self, names: Iterable[str]) -> None:
        sizes, names = self.task.sums.sizes, list(names)
        for is_large, threads in ((True, LARGE_FILES), (False, CONNECTIONS)):
            with ThreadPoolExecutor(threads) as pool:
                list(
                    pool.map(self._upload, [name for name in names if (sizes[name] > PART_BYTES) == is_large])
                )

    def _upload(self, name: str) -> None:
        receipt = self._receipt_of(name)
        try:
            receipt.touch(exist_ok=False)
        except FileExistsError:
            return
        try:
            with repeating(RENEW_SECONDS, lambda: os.utime(receipt)):
                receipt.write_text(self._upload_and_check(name).model_dump_json())
        except BaseException:
            receipt.unlink(missing_ok=True)
            raise

    def _upload_and_check(self, name: str) -> UploadReceipt:
        client, url = self.remote.client, self._target.url_of(name)
        file, size, known = (
            self._source / name,
            self.task.sums.sizes[name],
            self.task.sums.checksums.get(name),
        )
        with file.open("rb"):  # obstore's error for a missing file is that of a missing object
            client.upload(url, file, size)
        stored = client.find(url)
        arrived = checksum_in_store(client, stored) if stored and stored.size == size else None
        here = known if known is not None and arrived == known else checksum_in_file(file, 0, size)
        if known not in (None, here):
            raise DamagedCheckpointError(file, WRONG_CHECKSUM)
        if stored is None or arrived != here:
            raise StoreError(Cause.STORAGE_ERROR, f"{url} has arrived with other bytes; check the store")
        return UploadReceipt(version=stored.version, checksum=here)

    def _vouches(self, name: str, stored: StoredObject | None) -> bool:
        receipt = self._read_receipt(name)
        return receipt is not None and stored is not None and receipt.version == stored.version

    def _read_receipt(self, name: str) -> UploadReceipt | None:
        with suppress(FileNotFoundError, RecordError):
            return read_record(UploadReceipt, self._receipt_of(name))
        return None

    def _receipt_of(self, name: str) -> Path:
        return self._receipts / digest(name)


def help_upload(remote: RemoteRun, index: int, pods: int, is_over: Event) -> None:
    """Uploads a follower's share of each task. What fails here is left to pod 0, which reports it."""
    posted, seen = _task_file(remote), None
    while not is_over.wait(POLL_SECONDS):
        with suppress(OSError, RecordError, TrainingError, DamagedCheckpointError):
            if seen != (seen := posted.stat().st_mtime_ns):
                task = read_record(UploadTask, posted)
                if task.url == remote.url:
                    FolderUpload(remote, task).upload_share(index, pods)


@contextmanager
def repeating(seconds: float, action: Callable[[], None]) -> Iterator[None]:
    """Calls `action` at that interval, on a thread, while the block lasts."""
    is_over = Event()

    def repeat() -> None:
        while not is_over.wait(seconds):
            with suppress(OSError):
                action()

    Thread(target=repeat, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


def _task_file(remote: RemoteRun) -> Path:
    return remote.run_dir.copy / "task.json"
