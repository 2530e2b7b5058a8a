"""The fence of a copy: one run's folder at a time may write to it.

A writer takes the next number in `leases/` by a conditional create, and checks that its lease is still the
newest before it commits or deletes. In a store that has no conditional create, two writers may take one
number; the later one's record stands, and the other stops at that same check.

A lease is taken from another folder only if that one has stopped renewing it, and if the copy's newest
checkpoint is known here. So a run never adds to a line of checkpoints that is not its own.
"""

import re
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from uuid import uuid4

from kubetron.recipe.launch import Owner
from kubetron.recipe.schema.urls import join_url
from kubetron.report import Cause, VersionedRecord, now
from kubetron_trainer.copies.remote import RemoteRun, newer_copy
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.storage.checkpoint_store import CommittedCheckpoint, read_marker
from kubetron_trainer.storage.copy_state import CopyState
from kubetron_trainer.storage.object_store import StoreError
from kubetron_trainer.storage.records import DamagedRecordError, NewerRecordError, parse_record

RENEW_SECONDS = 10
LAPSE_SECONDS = 30
_KEPT = 4  # leases in the store, and tokens in the folder
_NAME = re.compile(r".*/([0-9]{8})\.json")


class CopyLeaseRecord(VersionedRecord):
    """An object in `leases/`. Its version is that of the copy as a whole."""

    token: str
    name: str = ""
    """The recipe's, for whoever reads the bucket."""
    renewed: datetime | None = None
    """None while no process is copying."""


class CopyLease:
    """One process's right to write to a run's copy."""

    def __init__(self, remote: RemoteRun, owner: Owner) -> None:
        self._remote, self._client, self._folder = remote, remote.client, join_url(remote.url, "leases")
        self._record = CopyLeaseRecord(token=uuid4().hex, name=owner.name)
        self._number = 0

    def hold(self) -> None:
        """Takes the lease, or checks that the run's folder still has it. Raises TrainingError."""
        number, newest = self._newest()
        if self._number and self._is_of_this_folder(newest):
            return
        self._number = 0
        self._ensure_unused(number, newest)
        self._ensure_same_run()
        self._take(number + 1)

    def ensure_unused(self) -> None:
        """Refuses a copy that another run is writing, and a folder that holds somebody else's files."""
        self._ensure_unused(*self._newest())

    def renew(self, *, is_active: bool = True) -> None:
        """Tells other runs whether the copy is in use. A failure shows in the next copy."""
        if self._number:
            with suppress(TrainingError, OSError):
                number, newest = self._newest()
                # The stage of an edit takes a later number while this process copies on.
                if newest and self._is_of_this_folder(newest) and (is_active or number == self._number):
                    record = newest.model_copy(update={"renewed": now() if is_active else None})
                    self._client.write(self._url_of(number), record.model_dump_json().encode())

    def _take(self, number: int) -> None:
        run_dir, url, content = self._remote.run_dir, self._url_of(number), self._record.model_dump_json()
        tokens = dict.fromkeys([*self._state().tokens, self._record.token])
        CopyState.update(run_dir, self._remote.url, tokens=list(tokens)[-_KEPT:])
        try:
            self._client.create(url, content.encode())
        except StoreError:  # perhaps at the condition; any other cause shows again
            if not self._client.find(url):
                self._client.write(url, content.encode())
        if not self._is_of_this_folder(self._newest()[1]):
            raise self._in_use()
        self._number = number
        CopyState.update(run_dir, self._remote.url, is_proven=True)
        with suppress(StoreError):  # the keys need not allow it
            self._client.delete(map(self._url_of, self._numbers()[:-_KEPT]))

    def _ensure_unused(self, number: int, newest: CopyLeaseRecord | None) -> None:
        if newest is None:
            self._ensure_empty()
        elif newest.renewed and not self._is_of_this_folder(newest):
            age = max(0, (now() - newest.renewed).total_seconds())
            deadline = time.monotonic() + LAPSE_SECONDS - age
            while time.monotonic() < deadline:  # its writer may have been killed
                time.sleep(RENEW_SECONDS / 10)
                if (latest := self._newest()) != (number, newest):
                    if latest[1] and latest[1].renewed:
                        raise self._in_use()
                    return

    def _ensure_empty(self) -> None:
        remote, run_dir = self._remote, self._remote.run_dir
        files = (run_dir.marker, run_dir.recipe, run_dir.history, run_dir.metrics)
        folders = (run_dir.checkpoints.path, run_dir.export, run_dir.origin, run_dir.base.path)
        taken = [url for url in map(remote.url_of, files) if self._client.find(url)]
        taken += [url for url in map(remote.url_of, folders) if self._client.objects(url)]
        if taken and not self._state().known:
            raise _refusal(f"{taken[0]} is there, and is not part of a copy that Kubetron made")

    def _ensure_same_run(self) -> None:
        remote, state = self._remote, self._state()
        for name in remote.names():
            if name in (*state.known, state.copying):
                return
            remote.forget([name])
            if found := remote.look(name):
                if isinstance(found, CommittedCheckpoint) and found.marker == read_marker(found.path):
                    return
                raise _refusal(f"{remote.url} holds checkpoints of another run, up to {name}")

    def _newest(self) -> tuple[int, CopyLeaseRecord | None]:
        if not (number := max(self._numbers(), default=0)):
            return 0, None
        try:
            return number, parse_record(CopyLeaseRecord, self._client.read(self._url_of(number)), Path())
        except DamagedRecordError:
            return number, CopyLeaseRecord(token="")
        except NewerRecordError:
            raise newer_copy(self._remote.url) from None

    def _numbers(self) -> list[int]:
        names = (_NAME.fullmatch(each.url) for each in self._client.objects(self._folder))
        return [int(name[1]) for name in names if name]

    def _url_of(self, number: int) -> str:
        return join_url(self._folder, f"{number:08d}.json")

    def _is_of_this_folder(self, record: CopyLeaseRecord | None) -> bool:
        return record is not None and record.token in self._state().tokens

    def _state(self) -> CopyState:
        return CopyState.load(self._remote.run_dir, self._remote.url)

    def _in_use(self) -> TrainingError:
        return _refusal(f"another run is copying to {self._remote.url}")


def _refusal(problem: str) -> TrainingError:
    return TrainingError(Cause.FOLDER_MISMATCH, f"{problem}; give each run a checkpoint.copyTo of its own")
