"""Another run's checkpoints in an object store, for `initFrom.checkpoint`. It imports no torch.

A copy in a store has the layout of a run's folder. Its markers and its `origin/` are small, and are all that
choosing and checking a checkpoint take. Only the chosen one's tensors are downloaded.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kubetron.recipe.pod_contract import CHECKPOINTS_FOLDER
from kubetron.recipe.schema.spec import Recipe
from kubetron.report import Cause
from kubetron_trainer.copies.remote import age_of
from kubetron_trainer.data.readers.remote import RemoteFiles, naming
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.storage.checkpoint_store import (
    MARKER,
    CheckpointStore,
    CommittedCheckpoint,
    read_marker,
)
from kubetron_trainer.storage.damage import DamagedCheckpointError
from kubetron_trainer.storage.object_store import ObjectMissingError
from kubetron_trainer.storage.run_dir import RunDir

_FIELD = "initFrom.checkpoint"
_CHECKPOINT = rf"{CHECKPOINTS_FOLDER}/step-[0-9]+-gen-[0-9]+"
_SMALL_FILE = re.compile(rf"recipe\.yaml|history\.json|origin/.+|{_CHECKPOINT}/{re.escape(MARKER)}")


class StoredRun:
    """The run at a URL, which may also be that of one of its checkpoints, as the run in `run_dir` sees it."""

    def __init__(self, recipe: Recipe, run_dir: RunDir) -> None:
        self._remote, self._reader = RemoteFiles.of_run(run_dir, recipe), run_dir
        given = str(recipe.init_from.checkpoint).rstrip("/")
        self._url = re.sub(rf"/({_CHECKPOINT}|{CHECKPOINTS_FOLDER})$", "", given)
        with naming(_FIELD):
            self._objects = {
                name: each
                for name, each in self._remote.names_in(self._url).items()
                if each.url.startswith(f"{given}/") or not name.startswith(f"{CHECKPOINTS_FOLDER}/")
            }
            self._remote.files_in(self._url, filter(_SMALL_FILE.fullmatch, self._objects))
        self.folder = RunDir(self._remote.place_of(self._url))
        """Has what is downloaded of it."""

    @property
    def checkpoints(self) -> CheckpointStore:
        """Of these, only one that has been through `download` can be loaded."""
        store = self._reader.checkpoints_of(self.folder.path)
        return _ListedCheckpoints(store.path, store.fence, store.notes_path, store.other_notes, run=self)

    def download(self, checkpoint: CommittedCheckpoint) -> None:
        with naming(_FIELD):
            try:
                self._fetch(checkpoint.path, list(checkpoint.marker.files))
            except ObjectMissingError as error:  # its run has pruned it, and the next start chooses again
                raise TrainingError(Cause.DOWNLOAD_FAILED, str(error)) from None

    def discard_tensors(self) -> None:
        """Frees the room of every checkpoint that was downloaded."""
        self._remote.discard(self.folder.checkpoints.path.glob("*/*.distcp"))

    def read(self, path: Path) -> CommittedCheckpoint | None:
        """As `read_checkpoint`, with the sizes of the listing."""
        within = path.relative_to(self.folder.path).as_posix()
        if f"{within}/{MARKER}" not in self._objects or (marker := read_marker(path)) is None:
            return None
        for name, size in marker.files.items():
            if (found := self._objects.get(f"{within}/{name}")) is None or found.size != size:
                reason = f"has {found.size} bytes in place of {size}" if found else "is missing"
                raise DamagedCheckpointError(path / name, reason)
        for note in self._reader.checkpoints.damage_notes():
            if note.checkpoint == path.name:
                self._fetch(path, [read.file for read in note.evidence])
                note.ensure_repaired(path)
        return CommittedCheckpoint.with_notes(path, marker, lambda note: f"{within}/{note}" in self._objects)

    def with_urls(self, message: str) -> str:
        """A message about its files, which names them as they are in the store."""
        return message.replace(str(self.folder.path), self._url)

    def _fetch(self, path: Path, names: list[str]) -> None:
        within = path.relative_to(self.folder.path).as_posix()
        self._remote.files_in(self._url, [f"{within}/{name}" for name in names])


@dataclass(frozen=True, kw_only=True)
class _ListedCheckpoints(CheckpointStore):
    run: StoredRun

    def scan(self) -> Iterator[CommittedCheckpoint | DamagedCheckpointError]:
        for _, _, path in self.folders():
            try:
                if checkpoint := self.run.read(path):
                    yield checkpoint
            except DamagedCheckpointError as damage:
                yield damage

    def intact(self) -> Iterator[CommittedCheckpoint]:
        """The last written first, since a copy keeps later steps that its run has gone back from."""
        return iter(sorted(super().intact(), key=lambda found: age_of(found.path.name), reverse=True))
