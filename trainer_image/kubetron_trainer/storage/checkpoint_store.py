"""Lists, commits and prunes the checkpoints in a run's folder. It imports no torch.

What a checkpoint's marker says of the run. It imports no torch.

Which checkpoints a run's folder holds. It imports no torch.

A save goes to a folder named by step and generation, and counts once its marker is written and every
file that the marker lists is there at its size.

Checkpoints whose files all have the right size, and that still fail to load. It imports no torch.
"""

import json
import re
import shutil
from collections import defaultdict
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from kubetron.recipe.base import Json
from kubetron.report import Cause, Record, SavedCheckpoint, now
from kubetron_trainer.contract import WorkerContext
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.storage import atomic, fence

FOLDER = "checkpoints"
MARKER = "kubetron.json"
FORMAT_VERSION = 1
FAILED_LOAD = "failed-load-"  # and the generation
TRIES = 2  # one failure may be the volume's
_NAME = re.compile(r"step-([0-9]+)-gen-([0-9]+)")


class LossScaleState(Record):
    scale: float
    good_steps: int
    """Since the last overflow or doubling."""
    overflows_left: int
    """Until the scale halves."""


class TrainState(Record):
    """How far a run has come. With the weights and Adam's moments, it is all that a resume needs."""

    step: int = 0
    skipped_steps: int = 0
    """Those that made no update, and that Adam has not counted."""
    samples: int = 0
    trained_seconds: float = 0
    """The time that these steps took."""
    decay_steps: int = 0
    """Of the schedule so far. With `epochs`, no recipe holds it."""
    data_order: str = ""
    vocabulary: str = ""
    """A digest of the tokenizer's, where the run tokenizes text."""
    validation_set: str = ""
    """A digest of the samples that an evaluation reads. Only losses on the same ones compare."""
    origin: Json = {}  # noqa: RUF012
    """The recipe's `initFrom`, as it was when the run began."""
    architecture: Json = {}  # noqa: RUF012  # pydantic copies it
    """What `megatron.transformer` adds to `model`."""
    adapter: Json = {}  # noqa: RUF012
    """The shape of `peft`, in a checkpoint that holds only an adapter."""
    base_digest: str = ""
    """Of the frozen weights beneath that adapter."""
    base_step: int = 0
    """Of the checkpoint that they came from, with initFrom.checkpoint."""
    loss_scale: LossScaleState | None = None
    loss: float | None = None
    validation_loss: float | None = None
    validated_step: int | None = None

    def score(self, monitor: str) -> float | None:
        """What ranks a checkpoint among the best: only a value that was measured at its own step."""
        if monitor == "trainLoss":
            return self.loss
        return self.validation_loss if self.validated_step == self.step else None

    def validation_key(self, monitor: str) -> str:
        """Scores compare only where this is equal."""
        return "" if monitor == "trainLoss" else self.validation_set


class CheckpointMarker(Record):
    format_version: int = FORMAT_VERSION
    time: datetime
    position: TrainState
    files: dict[str, int]


@dataclass(frozen=True)
class CommittedCheckpoint:
    path: Path
    marker: CheckpointMarker

    @property
    def step(self) -> int:
        return self.marker.position.step

    def as_news(self) -> SavedCheckpoint:
        return SavedCheckpoint(
            step=self.step,
            path=str(self.path),
            time=self.marker.time,
            trained_seconds=round(self.marker.position.trained_seconds, 3),
        )


class DamagedError(Exception):
    """A checkpoint was committed, and is no longer whole."""


class GivenUpError(DamagedError):
    """Its files all have the right size, and it has failed to load again and again."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} has failed to load {TRIES} times (delete its {FAILED_LOAD}* to try again)")
        self.path = path


def path_for(run_folder: Path, step: int, generation: int) -> Path:
    return run_folder / FOLDER / f"step-{step:08d}-gen-{generation}"


def newest(run_folder: Path) -> CommittedCheckpoint | None:
    return next((found for found in survey(run_folder) if isinstance(found, CommittedCheckpoint)), None)


def survey(run_folder: Path) -> Iterator[CommittedCheckpoint | DamagedError]:
    """Every committed checkpoint, the newest first."""
    for _, _, path in _folders(run_folder):
        try:
            if checkpoint := read(path):
                yield checkpoint
        except DamagedError as damage:
            yield damage


def read(path: Path) -> CommittedCheckpoint | None:
    """None if it was never committed. A volume that fails raises OSError, and is not taken for damage."""
    try:
        fields = json.loads((path / MARKER).read_bytes())
        if fields["formatVersion"] > FORMAT_VERSION:
            raise TrainingError(
                Cause.FOLDER_MISMATCH,
                f"{path} has format {fields['formatVersion']}, and this trainer reads {FORMAT_VERSION}; "
                "set `image` to the release that wrote it, or a later one",
            )
        marker = CheckpointMarker.model_validate(fields)
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError):
        raise DamagedError(f"{path / MARKER} is unreadable") from None
    for name, size in marker.files.items():
        try:
            found = (path / name).stat().st_size
        except FileNotFoundError:
            raise DamagedError(f"{path / name} is missing") from None
        if found != size:
            raise DamagedError(f"{path / name} has {found} bytes in place of {size}")
    if len(list(path.glob(f"{FAILED_LOAD}*"))) >= TRIES:
        raise GivenUpError(path)
    return CommittedCheckpoint(path, marker)


def commit(
    run_folder: Path, generation: int, position: TrainState, sizes: dict[str, int]
) -> CommittedCheckpoint:
    """`sizes` lists the files, which their writers have synced. Raises DamagedError if they differ here."""
    path = path_for(run_folder, position.step, generation)
    marker = CheckpointMarker(time=now(), position=position, files=dict(sorted(sizes.items())))
    atomic.sync(path)
    fence.ensure_newest(run_folder, generation)
    atomic.write_atomically(path / MARKER, marker.model_dump_json(indent=1))
    atomic.sync(path.parent)
    read(path)
    return CommittedCheckpoint(path, marker)


def best(run_folder: Path, monitor: str, count: int) -> dict[str, dict[Path, float]]:
    """For each yardstick, the whole checkpoints with the lowest scores. The older wins a tie."""
    scores: defaultdict[str, list[tuple[float, Path]]] = defaultdict(list)
    for found in survey(run_folder) if count else ():
        if (
            isinstance(found, CommittedCheckpoint)
            and (score := found.marker.position.score(monitor)) is not None
        ):
            scores[found.marker.position.validation_key(monitor)].append((score, found.path))
    return {key: {path: score for score, path in sorted(ranked)[:count]} for key, ranked in scores.items()}


def prune(run_folder: Path, generation: int, step: int, keep: int, spared: Container[Path] = ()) -> None:
    """Keeps the newest `keep` whole checkpoints up to this writer's at `step`, and all that is above it."""
    kept = 0
    for its_step, its_generation, path in _folders(run_folder):
        if (its_step, its_generation) > (step, generation):
            continue
        if kept < keep and _is_whole(path):
            kept += 1
        elif kept and path not in spared:
            _remove(path, run_folder, generation)


def remove_unfinished(run_folder: Path, generation: int, *, even_its_own: bool = False) -> None:
    """Earlier generations can no longer commit what they began."""
    for _, its_generation, path in _folders(run_folder):
        is_over = its_generation < generation or (even_its_own and its_generation == generation)
        if is_over and MARKER not in (entry.name for entry in path.iterdir()):
            _remove(path, run_folder, generation)


def _folders(run_folder: Path) -> list[tuple[int, int, Path]]:
    try:
        names = [(_NAME.fullmatch(path.name), path) for path in (run_folder / FOLDER).iterdir()]
    except FileNotFoundError:
        return []
    return sorted(((int(name[1]), int(name[2]), path) for name, path in names if name), reverse=True)


def _is_whole(path: Path) -> bool:
    try:
        return read(path) is not None
    except DamagedError:
        return False


def _remove(path: Path, run_folder: Path, generation: int) -> None:
    fence.ensure_newest(run_folder, generation)
    (path / MARKER).unlink(missing_ok=True)  # first, so that a kill leaves an unfinished folder
    shutil.rmtree(path, ignore_errors=True)  # a stale writer may still hold files; the next start tries again


class UnreadableError(TrainingError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(Cause.STORAGE_ERROR, f"cannot load {path}: {reason}; check the volume")
        self.path = path


@contextmanager
def noting(ctx: WorkerContext) -> Iterator[None]:
    """In the checkpoint, where the catalog counts the failures. Another run's folder is only read."""
    try:
        yield
    except UnreadableError as error:
        if error.path.parent == ctx.folder / FOLDER:
            with suppress(OSError):
                (error.path / f"{FAILED_LOAD}{ctx.generation}").touch()
        raise


def forgive_if_none_is_left(run_folder: Path) -> None:
    """When every checkpoint fails, the likelier cause is the image or the volume, which may be mended."""
    if newest(run_folder):
        return
    for found in survey(run_folder):
        if isinstance(found, GivenUpError):
            for note in found.path.glob(f"{FAILED_LOAD}*"):
                note.unlink()
