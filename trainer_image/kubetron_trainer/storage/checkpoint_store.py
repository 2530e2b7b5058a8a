"""Lists, commits and removes a run's checkpoints. It imports no torch.

A save goes to a folder named by its step and generation. It is committed by writing its marker, and is intact
while every file that the marker lists is there at its size, and no reader has found damage that is still
there. One that is intact and still fails to load, again and again, is given up. One that is noted as diverged
is passed over, unless it is asked for.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field

from kubetron.recipe.pod_contract import CHECKPOINT_MARKER, DIVERGED_NOTE
from kubetron.report import FORMAT_VERSION, Cause, SavedCheckpoint, VersionedRecord, now
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.storage import atomic, pins
from kubetron_trainer.storage.damage import (
    WRONG_CHECKSUM,
    DamagedCheckpointError,
    DamagedContentError,
    DamageNote,
    checksum_of,
)
from kubetron_trainer.storage.fence import Fence
from kubetron_trainer.storage.records import (
    DamagedRecordError,
    NewerRecordError,
    RecordError,
    parse_record,
    read_record,
)
from kubetron_trainer.storage.train_state import TrainState

MARKER = CHECKPOINT_MARKER
FAILED_LOAD = "failed-load-"  # and the generation
DIVERGED, HEALTHY = DIVERGED_NOTE, "healthy"  # what the loss has said of a checkpoint since it was saved
TRIES = 2  # one failure may be the volume's
FREE_FINDINGS = 3  # of damage in one checkpoint; more suggest a node that misreads it
_OWN_CHECKSUM, _FILE_CHECKSUMS = b',\n "markerChecksum": ', b'"fileChecksums":'
_NAME = re.compile(r"step-([0-9]+)-gen-([0-9]+)")
# What Megatron and Kubetron write in a checkpoint's folder. Anything else there is a user's.
_OUR_FILE = re.compile(
    r"__[0-9]+_[0-9]+\.distcp|\.metadata(\.tmp)?|metadata\.json|common\.pt"
    rf"|{DIVERGED}|{HEALTHY}|{FAILED_LOAD}[0-9]+|{pins.PIN}[0-9a-f]+|{atomic.DRAFT_NAME.pattern}"
)
_WITHDRAWN_MARKER = f"{atomic.DRAFT_PREFIX}{0:032}.json"


class CheckpointMarker(VersionedRecord):
    """A checkpoint's `kubetron.json`, which is written last and so commits it."""

    time: datetime
    position: TrainState
    files: dict[Annotated[str, Field(pattern=r"^[\w.-]+$")], int]
    """The size of each."""
    file_checksums: dict[str, int] = Field({})
    """The CRC-32 of each. There are none in a checkpoint of the first release."""

    def to_file(self) -> str:
        return _with_own_checksum(self.model_dump_json(indent=1).removesuffix("\n}").encode()).decode()


@dataclass(frozen=True)
class CommittedCheckpoint:
    """A checkpoint that has its marker and all of its files."""

    path: Path
    marker: CheckpointMarker
    is_diverged: bool = False
    is_healthy: bool = False
    """Whether the loss has vouched for its weights. Of most, that is known a step after the save."""

    @classmethod
    def with_notes(cls, path: Path, marker: CheckpointMarker, has_note: Callable[[str], bool]) -> Self:
        """The checkpoint as its marker and the notes in its folder have it, on a volume or in a store."""
        is_healthy = marker.position.healthy_step >= marker.position.step or has_note(HEALTHY)
        return cls(path, marker, has_note(DIVERGED), is_healthy)

    @property
    def is_suspect(self) -> bool:
        """Whether it has diverged, or was saved in an explosion that is not known to have passed."""
        trend = self.state.loss_trend
        return self.is_diverged or bool(trend and trend.has_exploded and not self.is_healthy)

    @property
    def generation(self) -> int:
        return int(self.path.name.rpartition("-")[2])

    @property
    def state(self) -> TrainState:
        return self.marker.position

    @property
    def step(self) -> int:
        return self.state.step

    def as_report(self) -> SavedCheckpoint:
        return SavedCheckpoint(
            step=self.step,
            path=str(self.path),
            time=self.marker.time,
            trained_seconds=round(self.state.trained_seconds, 3),
        )


class RepeatedLoadFailureError(DamagedCheckpointError):
    """A checkpoint's files all have the right size, and it has failed to load again and again."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, f"has failed to load {TRIES} times (delete its {FAILED_LOAD}* to try again)")
        self.checkpoint = path


class CheckpointLoadError(TrainingError):
    """An intact checkpoint has failed to load."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(Cause.STORAGE_ERROR, f"cannot load {path}: {reason}; check the volume")
        self.path = path


@dataclass(frozen=True)
class CheckpointStore:
    """A run's `checkpoints/`. Only the newest generation may commit or remove one."""

    path: Path
    fence: Fence
    notes_path: Path
    """Holds a DamageNote for each generation that found damage, in its own checkpoint or another run's."""
    other_notes: tuple[DamageNote, ...] = ()

    @property
    def is_empty(self) -> bool:
        return not any(self.path.glob("*"))

    def path_for(self, step: int, generation: int) -> Path:
        return self.path / f"step-{step:08d}-gen-{generation}"

    def scan(self) -> Iterator[CommittedCheckpoint | DamagedCheckpointError]:
        """Every committed checkpoint, or what is wrong with it, the newest first."""
        notes = self.damage_notes()
        for _, _, path in self.folders():
            try:
                if checkpoint := read_checkpoint(path):
                    for note in notes:
                        note.ensure_repaired(path)
                    yield checkpoint
            except DamagedCheckpointError as damage:
                yield damage

    def damages(
        self, *, step: int = 0, after: CommittedCheckpoint | None = None
    ) -> list[DamagedCheckpointError]:
        """What is wrong with the checkpoints of `step`, or those later than `after`, the newest first."""
        paths = {
            path
            for its_step, generation, path in self.folders()
            if step in (0, its_step)
            and (not after or (its_step, generation) > (after.step, after.generation))
        }
        damages = (found for found in self.scan() if isinstance(found, DamagedCheckpointError))
        return [damage for damage in damages if damage.checkpoint in paths]

    def damage_notes(self) -> list[DamageNote]:
        notes = list(self.other_notes)
        for path in self.notes_path.glob("[0-9]*.json"):
            with suppress(RecordError):  # the next reader finds that damage again
                notes.append(read_record(DamageNote, path))
        return notes

    def intact(self) -> Iterator[CommittedCheckpoint]:
        """The undamaged checkpoints, the newest first."""
        return (found for found in self.scan() if isinstance(found, CommittedCheckpoint))

    def newest(self, *, ignore_divergence: bool = False) -> CommittedCheckpoint | None:
        """The checkpoint that the next launch resumes from."""
        sound = next((found for found in self.intact() if not found.is_diverged), None)
        if not ignore_divergence:
            return sound
        # Not one that a later attempt has left behind.
        diverged = [found for found in self.intact() if found.is_diverged]
        return max(filter(None, [*diverged, sound]), key=lambda it: (it.generation, it.step), default=None)

    def usable(self) -> list[CommittedCheckpoint]:
        """Those that an export or another run may take by default, the newest first.

        They have not diverged, nor are they of an explosion that the run has yet to judge.
        """
        sound = [found for found in self.intact() if not found.is_diverged]
        if sound and sound[0].is_suspect:
            return [found for found in sound if found.is_healthy or found.step <= sound[0].state.healthy_step]
        return sound

    def at_step(self, step: int) -> CommittedCheckpoint | None:
        """The checkpoint of a step that is asked for by its number, and so may have diverged."""
        matches = (found for found in self.intact() if found.step == step)
        return min(matches, key=lambda found: found.is_diverged, default=None)

    def best(self, monitor: str, count: int) -> dict[str, dict[Path, float]]:
        return best_of(self.usable(), monitor, count) if count else {}

    def note_health(self, checkpoint: CommittedCheckpoint, generation: int) -> None:
        self.fence.ensure_newest(generation)
        atomic.write_atomically(checkpoint.path / HEALTHY, "")

    def note_divergence(self, generation: int, healthy_step: int, reason: str) -> None:
        """Notes every save, finished or not, that is later than `healthy_step` and any healthy checkpoint.

        The newest comes last, so that a run which is killed meanwhile resumes from it and fails again.
        """
        self.fence.ensure_newest(generation)
        vouched = (found.step for found in self.intact() if found.is_healthy and not found.is_diverged)
        healthy_step = max(healthy_step, next(vouched, 0))
        for step, _, path in reversed(self.folders()):
            if step > healthy_step and not (path / DIVERGED).exists():
                atomic.write_atomically(path / DIVERGED, f"{reason}\n")

    def forgive(self, checkpoint: CommittedCheckpoint, generation: int) -> None:
        """Takes back the note on a checkpoint that a run goes on from."""
        self.note_health(checkpoint, generation)
        (checkpoint.path / DIVERGED).unlink(missing_ok=True)

    def commit(
        self,
        generation: int,
        state: TrainState,
        sizes: dict[str, int],
        checksums: dict[str, int] | None = None,
    ) -> CommittedCheckpoint:
        """Writes the marker of a save whose ranks have synced the files in `sizes`.

        Raises DamagedCheckpointError if the files have other sizes as this node sees them.
        """
        path = self.path_for(state.step, generation)
        marker = CheckpointMarker(
            time=now(), position=state, files=dict(sorted(sizes.items())), file_checksums=checksums or {}
        )
        atomic.sync(path)
        self.fence.ensure_newest(generation)
        atomic.write_atomically(path / MARKER, marker.to_file())
        atomic.sync(self.path)
        read_checkpoint(path)
        return CommittedCheckpoint(path, marker)

    def remove_unfinished(self, generation: int, *, even_its_own: bool = False) -> None:
        """Removes the saves that earlier generations began and can no longer commit."""
        for _, its_generation, path in self.folders():
            is_over = its_generation < generation or (even_its_own and its_generation == generation)
            if is_over and MARKER not in (entry.name for entry in path.iterdir()):
                self.remove(path, generation)

    @contextmanager
    def noting_failed_loads(self, generation: int) -> Iterator[None]:
        """Leaves the next generation a note of a checkpoint that the block finds damaged, or cannot load."""
        try:
            try:
                yield
            except DamagedContentError as damage:
                raise self._note_damage(damage, generation) from damage
        except CheckpointLoadError as error:
            if error.path.parent == self.path:
                with suppress(OSError):
                    (error.path / f"{FAILED_LOAD}{generation}").touch()
            raise

    def _note_damage(self, damage: DamagedContentError, generation: int) -> TrainingError:
        """Returns the error that ends the generation. Its restart is free, unless that might never end."""
        with atomic.writing(self.notes_path):
            self.notes_path.mkdir(exist_ok=True)
            atomic.write_atomically(
                self.notes_path / f"{generation}.json", damage.note.model_dump_json(indent=1)
            )
            findings = sum(note.checkpoint == damage.checkpoint.name for note in self.damage_notes())
            is_just_saved = (generation, damage.checkpoint) in [folder[1:] for folder in self.folders()[:1]]
        if is_just_saved or findings > FREE_FINDINGS:
            return CheckpointLoadError(damage.checkpoint, str(damage))
        return TrainingError(Cause.DAMAGED_CHECKPOINT, f"a checkpoint is damaged: {damage}")

    def retry_if_all_given_up(self) -> None:
        """Forgets failed loads if no checkpoint is left: the likelier cause is the image or the volume."""
        if self.newest():
            return
        for found in self.scan():
            if isinstance(found, RepeatedLoadFailureError):
                for note in found.checkpoint.glob(f"{FAILED_LOAD}*"):
                    note.unlink()

    def folders(self) -> list[tuple[int, int, Path]]:
        """The step, generation and path of every save, finished or not, the newest first."""
        try:
            names = [(step_and_generation(path.name), path) for path in self.path.iterdir()]
        except FileNotFoundError:
            return []
        return sorted(((*name, path) for name, path in names if name), reverse=True)

    def remove(self, path: Path, generation: int) -> None:
        """Removes a save unless it is pinned. A user's files in it stay, and so their folder."""
        self.fence.ensure_newest(generation)
        if pins.is_pinned(path):
            return
        if path.is_symlink():  # to where a user has moved it
            path.unlink()
            return
        with suppress(FileNotFoundError):  # first, so that a kill leaves an unfinished folder
            (path / MARKER).rename(path / _WITHDRAWN_MARKER)
            if pins.is_pinned(path):
                (path / _WITHDRAWN_MARKER).rename(path / MARKER)
                return
        remove_files(path)


def step_and_generation(name: str) -> tuple[int, int] | None:
    """Those in the name of a save's folder, or None for any other name."""
    return (int(found[1]), int(found[2])) if (found := _NAME.fullmatch(name)) else None


def is_saved_file(name: str) -> bool:
    """Whether Megatron or Kubetron writes a file of that name in a checkpoint's folder."""
    return _OUR_FILE.fullmatch(name) is not None


def remove_files(path: Path) -> None:
    """Removes what was saved in a folder that has no marker, and the folder if it holds nothing else."""
    with suppress(OSError):  # a stale writer may hold files; the next start tries again
        for file in path.iterdir():
            if is_saved_file(file.name):
                file.unlink(missing_ok=True)
        path.rmdir()


def best_of(
    checkpoints: Iterable[CommittedCheckpoint], monitor: str, count: int
) -> dict[str, dict[Path, float]]:
    """For each validation key, the checkpoints with the lowest scores. The older wins a tie."""
    scores: defaultdict[str, list[tuple[float, Path]]] = defaultdict(list)
    for found in checkpoints:
        if (score := found.state.score(monitor)) is not None:
            scores[found.state.validation_key(monitor)].append((score, found.path))
    return {key: {path: score for score, path in sorted(ranks)[:count]} for key, ranks in scores.items()}


def read_checkpoint(path: Path) -> CommittedCheckpoint | None:
    """Reads the checkpoint at `path` and checks its files' sizes. None if it was never committed.

    A volume that fails raises OSError, and is not taken for damage.
    """
    if (marker := read_marker(path)) is None:
        return None
    for name, size in marker.files.items():
        ensure_size(path / name, size)
    if len(list(path.glob(f"{FAILED_LOAD}*"))) >= TRIES:
        raise RepeatedLoadFailureError(path)
    return CommittedCheckpoint.with_notes(path, marker, lambda note: (path / note).exists())


def read_marker(path: Path) -> CheckpointMarker | None:
    """The checked marker of the checkpoint at `path`, or None if it has none."""
    try:
        return parse_marker((path / MARKER).read_bytes(), path)
    except FileNotFoundError:
        return None


def parse_marker(content: bytes, path: Path) -> CheckpointMarker:
    """The marker in `content`, which is that of the checkpoint at `path`. Raises DamagedCheckpointError."""
    # By either key, so that damage to one does not make it pass for a marker of the first release.
    has_checksum = _OWN_CHECKSUM in content or _FILE_CHECKSUMS in content
    if has_checksum and content != _with_own_checksum(content.rpartition(_OWN_CHECKSUM)[0]):
        raise DamagedCheckpointError(path / MARKER, WRONG_CHECKSUM)
    try:
        return parse_record(CheckpointMarker, content, path / MARKER)
    except DamagedRecordError:
        raise DamagedCheckpointError(path / MARKER, "is unreadable") from None
    except NewerRecordError as error:
        raise TrainingError(
            Cause.FOLDER_MISMATCH,
            f"{path} has format {error.version}, and this trainer reads {FORMAT_VERSION}; "
            "set `image` to the release that wrote it, or a later one",
        ) from None


def ensure_size(file: Path, size: int) -> None:
    try:
        found = file.stat().st_size
    except FileNotFoundError:
        raise DamagedCheckpointError(file, "is missing") from None
    if found != size:
        raise DamagedCheckpointError(file, f"has {found} bytes in place of {size}")


def _with_own_checksum(start: bytes) -> bytes:
    """Ends a marker with the checksum of its text so far, which so covers whatever fields it has."""
    return b"%b%b%d\n}" % (start, _OWN_CHECKSUM, checksum_of(start))
