"""What one export is of, and the folder that it goes to.

What one export is of.

An export is written in a hidden draft, and takes its name only once it is whole.
"""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import torch

from kubetron.huggingface.architectures.base import HfArchitecture
from kubetron.huggingface.architectures.registry import architecture_for
from kubetron.recipe.base import Json
from kubetron.recipe.problems import either
from kubetron.recipe.schema.model import Model
from kubetron.recipe.schema.spec import Recipe
from kubetron.report import Cause, VersionedRecord
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.huggingface.pretrained import Pretrained
from kubetron_trainer.models.config import DTYPES
from kubetron_trainer.storage import atomic
from kubetron_trainer.storage.checkpoint_store import CommittedCheckpoint
from kubetron_trainer.storage.records import DamagedRecordError, NewerRecordError, read_record
from kubetron_trainer.storage.run_dir import RunDir

MARKER = "kubetron.json"


@dataclass(frozen=True)
class ExportJob:
    recipe: Recipe
    run_dir: RunDir
    checkpoint: CommittedCheckpoint
    draft: Path
    """Where the files are until all of them are whole."""
    base: CommittedCheckpoint | Pretrained | None = None
    """The frozen weights to merge an adapter into."""
    ends: tuple[int, ...] = ()
    """The ids at which generation must stop."""

    @property
    def architecture(self) -> HfArchitecture:
        return architecture_for(self.recipe.model)

    @property
    def model(self) -> Model:
        return self.architecture.exported(self.recipe.model)

    @property
    def is_adapter(self) -> bool:
        return self.recipe.peft.is_on and self.recipe.export.lora == "adapter"

    @property
    def dtype(self) -> torch.dtype:
        asked = self.recipe.export.precision
        return DTYPES[self.recipe.training.precision if asked == "auto" else asked]


def choose_checkpoint(
    recipe: Recipe, run_dir: RunDir, warn: Callable[[str], None], step: int = 0
) -> CommittedCheckpoint:
    whole = list(run_dir.checkpoints.whole())
    if not whole:
        raise refusal(f"{run_dir} has no whole checkpoint; give the folder of a run that has saved")
    if step and step not in (steps := sorted({found.step for found in whole})):
        raise refusal(f"{run_dir} has no checkpoint of step {step}; use {either(steps)}")
    last = next(found for found in whole if step in (0, found.step))
    if step or recipe.export.source == "last":
        return last
    monitor = recipe.checkpoint.monitor
    # Only losses on the samples that the run evaluates now compare.
    for path in run_dir.checkpoints.best(monitor, 1).get(last.marker.position.validation_key(monitor), {}):
        return next((found for found in whole if found.path == path), last)
    warn(f"export.from is best, and no checkpoint has a {monitor}, so the last is exported")
    return last


def refusal(message: str) -> TrainingError:
    return TrainingError(Cause.BAD_CONFIGURATION, f"export: {message}")


class ExportMarker(VersionedRecord):
    step: int
    saved: datetime
    """When its checkpoint was."""
    settings: Json


def marker_for(job: ExportJob) -> ExportMarker:
    checkpoint = job.checkpoint
    return ExportMarker(
        step=checkpoint.step, saved=checkpoint.marker.time, settings=job.recipe.export.to_json()
    )


def marker_in(target: Path) -> ExportMarker | None:
    """None if there is nothing to lose. Only what an export wrote may be replaced."""
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return None
    try:
        return read_record(ExportMarker, target / MARKER)
    except (FileNotFoundError, NotADirectoryError, DamagedRecordError):
        raise refusal(f"{target} is there, and is not an export of Kubetron's; move it away") from None
    except NewerRecordError as error:
        raise refusal(f"{error}; move {target} away, or export elsewhere") from None


def ensure_replaceable(target: Path, recipe: Recipe, run_dir: RunDir) -> None:
    marker_in(target)
    base = recipe.init_from.huggingface
    if recipe.peft.is_on and base and (run_dir.root / base).resolve() == target.resolve():
        raise refusal(f"{target} holds the weights that the adapter needs; move them, or export elsewhere")


def draft_for(target: Path, owner: str) -> Path:
    return target.with_name(f".{target.name}-draft-{owner}")


def remove_drafts(target: Path, owners: str) -> None:
    """`owners` is a pattern."""
    for draft in target.parent.glob(draft_for(target, owners).name):
        shutil.rmtree(draft, ignore_errors=True)


def publish(job: ExportJob, target: Path) -> None:
    atomic.write_atomically(job.draft / MARKER, marker_for(job).model_dump_json(indent=2) + "\n")
    replaced = job.draft.with_name(f"{job.draft.name}-replaced")
    if marker_in(target):
        atomic.sync_all(job.draft)  # now, so that the name is free for only a moment
        target.rename(replaced)
    atomic.publish(job.draft, target)
    shutil.rmtree(replaced, ignore_errors=True)
