"""Lists, commits and removes a run's checkpoints. It imports no torch.

A save goes to a folder named by its step and generation. It is committed by writing its marker, and is intact
while every file that the marker lists is there at its size. One that is intact and still fails to load, again
and again, is given up.
"""

import re
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from kubetron.report import FORMAT_VERSION, Cause, SavedCheckpoint, VersionedRecord, now
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.storage import atomic
from kubetron_trainer.storage.fence import Fence
from kubetron_trainer.storage.records import DamagedRecordError, NewerRecordError, read_record
from kubetron_trainer.storage.train_state import TrainState

MARKER = "kubetron.json"
FAILED_LOAD = "failed-load-"  # and the generation
TRIES = 2  # one failure may be the volume's
_NAME = re.compile(r"step-([0-9]+)-gen-([0-9]+)")


class CheckpointMarker(VersionedRecord):
    """A checkpoint's `kubetron.json`, which is written last and so commits it."""

    time: datetime
    position: TrainState
    files: dict[str, int]
    """The size of each."""


@dataclass(frozen=True)
class CommittedCheckpoint:
    """A checkpoint that has its marker and all of its files."""

    path: Path
    marker: CheckpointMarker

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


class DamagedCheckpointError(Exception):
    """A checkpoint was committed, and is no longer whole."""


class RepeatedLoadFailureError(DamagedCheckpointError):
    """A checkpoint's files all have the right size, and it has failed to load again and again."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} has failed to load {TRIES} times (delete its {FAILED_LOAD}* to try again)")
        self.path = path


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

    @property
    def is_empty(self) -> bool:
        return not any(self.path.glob("*"))

    def path_for(self, step: int, generation: int) -> Path:
        return self.path / f"step-{step:08d}-gen-{generation}"

    def scan(self) -> Iterator[CommittedCheckpoint | DamagedCheckpointError]:
        """Every committed checkpoint, or what is wrong with it, the newest first."""
        for _, _, path in self.folders():
            try:
                if checkpoint := read_checkpoint(path):
                    yield checkpoint
            except DamagedCheckpointError as damage:
                yield damage

    def intact(self) -> Iterator[CommittedCheckpoint]:
        """The undamaged checkpoints, the newest first."""
        return (found for found in self.scan() if isinstance(found, CommittedCheckpoint))

    def newest(self) -> CommittedCheckpoint | None:
        return next(self.intact(), None)

    def best(self, monitor: str, count: int) -> dict[str, dict[Path, float]]:
        """For each validation key, the intact checkpoints with the lowest scores. The older wins a tie."""
        if not count:
            return {}
        scores: defaultdict[str, list[tuple[float, Path]]] = defaultdict(list)
        for found in self.intact():
            state = found.state
            if (score := state.score(monitor)) is not None:
                scores[state.validation_key(monitor)].append((score, found.path))
        return {key: {path: score for score, path in sorted(ranks)[:count]} for key, ranks in scores.items()}

    def commit(self, generation: int, state: TrainState, sizes: dict[str, int]) -> CommittedCheckpoint:
        """Writes the marker of a save whose ranks have synced the files in `sizes`.

        Raises DamagedError if the files have other sizes as this node sees them.
        """
        path = self.path_for(state.step, generation)
        marker = CheckpointMarker(time=now(), position=state, files=dict(sorted(sizes.items())))
        atomic.sync(path)
        self.fence.ensure_newest(generation)
        atomic.write_atomically(path / MARKER, marker.model_dump_json(indent=1))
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
    def counting_failed_loads(self, generation: int) -> Iterator[None]:
        """Notes an UnreadableError in its checkpoint, unless that is another run's, which is only read."""
        try:
            yield
        except CheckpointLoadError as error:
            if error.path.parent == self.path:
                with suppress(OSError):
                    (error.path / f"{FAILED_LOAD}{generation}").touch()
            raise

    def retry_if_all_given_up(self) -> None:
        """Forgets failed loads if no checkpoint is left: the likelier cause is the image or the volume."""
        if self.newest():
            return
        for found in self.scan():
            if isinstance(found, RepeatedLoadFailureError):
                for note in found.path.glob(f"{FAILED_LOAD}*"):
                    note.unlink()

    def folders(self) -> list[tuple[int, int, Path]]:
        """The step, generation and path of every save, finished or not, the newest first."""
        try:
            names = [(_NAME.fullmatch(path.name), path) for path in self.path.iterdir()]
        except FileNotFoundError:
            return []
        return sorted(((int(name[1]), int(name[2]), path) for name, path in names if name), reverse=True)

    def remove(self, path: Path, generation: int) -> None:
        self.fence.ensure_newest(generation)
        (path / MARKER).unlink(missing_ok=True)  # first, so that a kill leaves an unfinished folder
        shutil.rmtree(path, ignore_errors=True)  # a stale writer may hold files; the next start tries again


def read_checkpoint(path: Path) -> CommittedCheckpoint | None:
    """Reads the checkpoint at `path` and checks its files' sizes. None if it was never committed.

    A volume that fails raises OSError, and is not taken for damage.
    """
    try:
        marker = read_record(CheckpointMarker, path / MARKER)
    except FileNotFoundError:
        return None
    except DamagedRecordError:
        raise DamagedCheckpointError(f"{path / MARKER} is unreadable") from None
    except NewerRecordError as error:
        raise TrainingError(
            Cause.FOLDER_MISMATCH,
            f"{path} has format {error.version}, and this trainer reads {FORMAT_VERSION}; "
            "set `image` to the release that wrote it, or a later one",
        ) from None
    for name, size in marker.files.items():
        try:
            found = (path / name).stat().st_size
        except FileNotFoundError:
            raise DamagedCheckpointError(f"{path / name} is missing") from None
        if found != size:
            raise DamagedCheckpointError(f"{path / name} has {found} bytes in place of {size}")
    if len(list(path.glob(f"{FAILED_LOAD}*"))) >= TRIES:
        raise RepeatedLoadFailureError(path)
    return CommittedCheckpoint(path, marker)
