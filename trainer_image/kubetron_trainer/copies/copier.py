"""Brings a run's copy up to date with its folder: the checkpoints, what they need, and the export.

It is level-triggered. Each round compares the folder with the store and copies one thing, the newest
checkpoint first, so it goes on from wherever a kill, an outage or an edit has left the two.
"""

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from kubetron.recipe.launch import Launch, digest
from kubetron.report import CopyStatus, now
from kubetron_trainer.copies.lease import CopyLease
from kubetron_trainer.copies.remote import CopySums, DamagedCopyError, RemoteRun, age_of, lineage
from kubetron_trainer.copies.upload import FolderUpload, UploadTask
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.storage import atomic, pins, retention
from kubetron_trainer.storage.checkpoint_store import DIVERGED, HEALTHY, MARKER, CommittedCheckpoint
from kubetron_trainer.storage.copy_state import CopyState
from kubetron_trainer.storage.damage import DamagedCheckpointError
from kubetron_trainer.storage.object_store import PART_BYTES, StoreClient, StoreError, StoreUnreachableError
from kubetron_trainer.storage.run_dir import RunDir

logger = logging.getLogger(__name__)

MAX_ERROR_LENGTH = 800  # it must fit a termination message
RETRY_SECONDS = 15  # of one request, after which the status shows the error


def remote_of(launch: Launch, run_dir: RunDir, retry_seconds: float | None = None) -> RemoteRun:
    """The copy of a launch that has `checkpoint.copyTo`."""
    client = StoreClient(launch.recipe.object_store, retry_seconds or RETRY_SECONDS)
    return RemoteRun(client, launch.recipe.checkpoint.copy_to or "", run_dir)


class Copier:
    """The one writer of a run's copy. Any thread may read `status`."""

    def __init__(
        self, launch: Launch, run_dir: RunDir, pods: int = 1, ensure_newest: Callable[[], None] = lambda: None
    ) -> None:
        """`ensure_newest` raises once another process has the run's folder."""
        self._recipe, self._run_dir, self._pods, self._ensure_newest = (
            launch.recipe,
            run_dir,
            pods,
            ensure_newest,
        )
        self._remote = remote_of(launch, run_dir)
        self.lease = CopyLease(self._remote, launch.owner)
        known = self._state()
        self.status = CopyStatus(url=self._remote.url, step=known.step, time=known.time)
        self._damages: dict[str, DamagedCheckpointError] = {}
        self._delete_error: str | None = None
        self._copied: dict[Path, bytes] = {}  # the marker of each folder that is no checkpoint

    def catch_up(self) -> bool:
        """Copies until nothing is left, and returns True. An error goes to the status and the log."""
        try:
            while self._copy_next():
                pass
        except TrainingError as error:
            self._set_error(str(error))
        except (OSError, DamagedCheckpointError) as error:
            self._set_error(f"cannot copy {self._run_dir}: {error}; check the volume")
        else:
            return True
        with suppress(OSError):
            self._note(copying=None)
        return False

    def prune_folder(self) -> None:
        """Removes the checkpoints that a finished run has kept only until they were copied."""
        store = self._run_dir.checkpoints
        with suppress(OSError, TrainingError):
            if newest := store.newest():
                retention.prune(store, store.fence.newest(), newest.step, self._recipe, 0)

    def _copy_next(self) -> bool:
        """One round. Returns False if there was nothing to copy."""
        remote, store = self._remote, self._run_dir.checkpoints
        local = sorted(store.intact(), key=lambda found: age_of(found.path.name), reverse=True)
        usable = {found.path for found in store.usable() if not found.state.is_untrained}
        wanted = [found for found in local if found.path in usable and found.path.name not in self._damages]
        if wanted and wanted[0].step != self.status.step:
            self._set_pending()
        if _marker_in(self._run_dir.export) != self._copied.get(self._run_dir.export):
            self._update(export=None)
        self._ensure_may_write()
        names = remote.names()
        self._copy_notes(local, names)
        missing = self._missing(wanted, names)
        waiting = {found.path for found in missing}
        self._note(
            settled=[found.path.name for found in local if found.path in usable - waiting],
            copying=missing[0].path.name if missing else None,
        )
        newest = next(remote.sound(self._undamaged(names)), None)
        reached = {"step": newest and newest.step, "time": newest and newest.marker.time}
        self._note(**reached)
        self._update(**reached)
        if newest and wanted and newest.path == wanted[0].path:
            self._update(pending_since=None)
        self._tidy(names, missing)
        if missing:
            self._set_pending()
            self._copy_checkpoint(missing[0])
            return True
        if local:
            self._copy_records()
            self._copy_export()
        self._update(pending_since=None)
        self._set_error(self._damage_since(newest) or self._delete_error)
        return False

    def _missing(self, wanted: list[CommittedCheckpoint], names: list[str]) -> list[CommittedCheckpoint]:
        """Those that the copy lacks, and that `keepCopies` would not delete at once."""
        whole = self._undamaged(names)
        missing = [
            found
            for found in wanted
            if found.path.name not in whole
            or not isinstance(copy := self._remote.look(found.path.name), CommittedCheckpoint)
            or copy.marker != found.marker
        ]
        if not isinstance(keep := self._recipe.checkpoint.keep_copies, int):
            return missing
        both = {found.path.name: found for found in (*self._remote.sound(whole), *wanted)}
        line = lineage(both[name] for name in sorted(both, key=age_of, reverse=True))
        kept = {found.path for found in retention.kept_copies(list(line), keep, self._recipe)}
        return [found for found in missing if found.path in kept]

    def _copy_checkpoint(self, checkpoint: CommittedCheckpoint) -> None:
        path, run_dir, marker = checkpoint.path, self._run_dir, checkpoint.marker
        self._copy_whole(run_dir.origin)
        if checkpoint.state.base_digest:
            self._copy_whole(run_dir.base.path, of=checkpoint.state.base_digest)
        self._remote.forget([path.name])
        try:
            content = (path / MARKER).read_bytes()
            self._upload(
                path, CopySums(of=digest(content.hex()), sizes=marker.files, checksums=marker.file_checksums)
            )
        except FileNotFoundError:
            if (path / MARKER).exists():
                raise
            return  # pruned, since the volume had no room to keep it
        except DamagedCheckpointError as damage:
            self._damages[path.name] = damage
            logger.warning("warning: step %d is not copied: %s", checkpoint.step, damage)
            return
        self._copy_records()
        self._commit(path, content)
        state = self._state()
        self._note(known=sorted({*state.known, path.name}), damaged=sorted({*state.damaged} - {path.name}))
        self._set_error(self._delete_error)
        logger.info("copied step %d to %s", checkpoint.step, self._remote.url_of(path))

    def _copy_export(self) -> None:
        folder = self._run_dir.export
        try:
            marker = json.loads((folder / MARKER).read_bytes())
        except (FileNotFoundError, ValueError):
            return
        if not marker.get("isWhole", True):
            return
        if self._copy_whole(folder, names=marker.get("files")):
            logger.info("copied the export to %s", self._remote.url_of(folder))
        self._update(export=self._remote.url_of(folder))

    def _copy_whole(self, folder: Path, of: str | None = None, names: list[str] | None = None) -> bool:
        """Copies a folder that has a marker, unless the store has it. Returns whether it had to."""
        if (marker := _marker_in(folder)) is None or marker == self._copied.get(folder):
            return False
        of, listing = of or digest(marker.hex()), None
        with suppress(DamagedCopyError):
            listing = self._remote.folder(folder).listing()
        if is_new := listing is None or listing.sums.of != of:
            self._set_pending()
            names = names or _files_in(folder)
            self._upload(
                folder, CopySums(of=of, sizes={name: (folder / name).stat().st_size for name in names})
            )
        if is_new or (listing and listing.marker != marker):
            self._commit(folder, marker)
        self._copied[folder] = marker
        return is_new

    def _upload(self, folder: Path, sums: CopySums) -> None:
        task = UploadTask(url=self._remote.url, folder=str(folder.relative_to(self._run_dir.path)), sums=sums)
        FolderUpload(self._remote, task).lead(self._pods, self._ensure_may_write)

    def _commit(self, folder: Path, marker: bytes) -> None:
        if _marker_in(folder) not in (marker, None):  # one that has been pruned is still good
            raise DamagedCheckpointError(folder, "has been replaced meanwhile")
        self._ensure_newest()
        self._remote.client.write(self._remote.url_of(folder / MARKER), marker)

    def _copy_records(self) -> None:
        """Copies the record and the metrics as far as they are written. Each object is replaced whole."""
        remote, run_dir = self._remote, self._run_dir
        for file in (run_dir.marker, run_dir.recipe, run_dir.history):
            if file.exists() and (content := file.read_bytes()) != self._copied.get(file):
                remote.client.write(remote.url_of(file), content)
                self._copied[file] = content
        for file in filter(Path.is_file, (run_dir.metrics, *run_dir.tensorboard.glob("events.*"))):
            size = file.stat().st_size
            if self._copied.get(file) != (stamp := b"%d" % size):
                with file.open("rb") as log:
                    parts = (log.read(min(PART_BYTES, size - at)) for at in range(0, size, PART_BYTES))
                    remote.client.upload(remote.url_of(file), parts, size)
                self._copied[file] = stamp

    def _copy_notes(self, local: list[CommittedCheckpoint], names: list[str]) -> None:
        """Tells the copy what the loss has said since, also of checkpoints that the folder has pruned."""
        remote, here = self._remote, {found.path.name: found for found in local}
        given_up: set[str] = set()
        if last := max((age_of(name) for name, found in here.items() if found.is_diverged), default=None):
            sound = (age_of(name) for name, found in here.items() if not found.is_diverged)
            since = max((age for age in sound if age < last), default=(0, 0))
            given_up = {name for name in names if since < age_of(name) < last and name not in here}
        for name in (name for name in names if name in here or name in given_up):
            if not isinstance(copy := remote.look(name), CommittedCheckpoint):
                continue
            folder, found = remote.checkpoint_folder(name), here.get(name)
            is_diverged = found.is_diverged if found else not copy.is_healthy or copy.is_diverged
            if found and found.is_healthy and not copy.is_healthy:
                remote.forget([name])
                remote.client.write(folder.url_of(HEALTHY), b"")
            if is_diverged != copy.is_diverged:
                remote.forget([name])
                if is_diverged:
                    remote.client.write(folder.url_of(DIVERGED), b"")
                else:
                    remote.client.delete([folder.url_of(DIVERGED)])

    def _tidy(self, names: list[str], missing: list[CommittedCheckpoint]) -> None:
        """A store that refuses to delete still gets the new checkpoints."""
        self._delete_error = None
        try:
            self._remove_leftovers(names, keep=missing)
            self._prune(names)
        except StoreUnreachableError:
            raise
        except StoreError as error:
            self._delete_error = str(error)

    def _remove_leftovers(self, names: list[str], keep: list[CommittedCheckpoint]) -> None:
        """Removes the unfinished copies that will not be finished."""
        known = {*self._state().known} & {*names}
        for name in {*names} - known - {found.path.name for found in keep}:
            if self._remote.look(name):
                known.add(name)
            else:
                self._remote.checkpoint_folder(name).remove()
        self._note(known=sorted(known))

    def _prune(self, names: list[str]) -> None:
        """Deletes what `keepCopies` does not keep, once the store is seen to have a later healthy one."""
        remote, keep = self._remote, self._recipe.checkpoint.keep_copies
        if not isinstance(keep, int):
            return
        sound = list(remote.sound(self._undamaged(names)))
        kept = [found.path.name for found in retention.kept_copies(sound, keep, self._recipe)]
        healthy = next((found.path.name for found in sound if found.is_healthy), None)
        line = {found.path.name for found in sound}
        spare = [
            name
            for name in names
            if name not in kept
            and remote.look(name)
            and healthy
            and (name in line or age_of(name) < age_of(healthy))
        ]
        if spare:
            remote.forget(kept)
            if len(list(remote.sound(sorted(kept, key=age_of, reverse=True)))) == len(kept):
                self._ensure_may_write()
                self._note(known=sorted({*self._state().known} - {*spare}))  # a kill leaves a leftover
                for name in reversed(spare):
                    remote.forget([name])
                    remote.checkpoint_folder(name).remove()

    def _damage_since(self, newest: CommittedCheckpoint | None) -> str | None:
        for name, damage in reversed(self._damages.items()):
            if newest is None or age_of(name) > age_of(newest.path.name):
                return f"a damaged checkpoint is not copied: {damage}; check the volume"
        return None

    def _undamaged(self, names: list[str]) -> list[str]:
        damaged = self._state().damaged
        return [name for name in names if name not in damaged]

    def _ensure_may_write(self) -> None:
        self._ensure_newest()
        self.lease.hold()

    def _state(self) -> CopyState:
        return CopyState.load(self._run_dir, self._remote.url)

    def _note(self, **changes: object) -> None:
        CopyState.update(self._run_dir, self._remote.url, **changes)

    def _set_pending(self) -> None:
        self._update(pending_since=self.status.pending_since or now())

    def _set_error(self, error: str | None) -> None:
        error = error and error[:MAX_ERROR_LENGTH]
        if error and error != self.status.error:
            logger.warning("warning: checkpoint.copyTo: %s", error)
        elif self.status.error and not error:
            logger.info("copying to %s works again", self._remote.url)
        self._update(error=error)

    def _update(self, **fields: object) -> None:
        self.status = self.status.model_copy(update=fields)


def _marker_in(folder: Path) -> bytes | None:
    with suppress(FileNotFoundError):
        return (folder / MARKER).read_bytes()
    return None


def _files_in(folder: Path) -> list[str]:
    """All but its marker, and the drafts and pins of others."""
    files = (file for file in folder.rglob("*") if file.is_file() and file != folder / MARKER)
    return [
        file.relative_to(folder).as_posix()
        for file in files
        if not file.name.startswith((atomic.DRAFT_PREFIX, pins.PIN))
    ]
