"""The folder that an export goes to.

An export is written in a hidden draft beside it, and takes its name only once it is whole. It replaces
nothing but an earlier export, which it knows by its marker.
"""

import shutil
from datetime import datetime
from pathlib import Path

from kubetron.recipe.base import Json
from kubetron.recipe.schema.spec import Recipe
from kubetron.report import VersionedRecord
from kubetron_trainer.export.plan import ExportPlan, refusal
from kubetron_trainer.storage import atomic
from kubetron_trainer.storage.records import DamagedRecordError, NewerRecordError, read_record
from kubetron_trainer.storage.run_dir import RunDir

_MARKER = "kubetron.json"


class ExportMarker(VersionedRecord):
    """An export's `kubetron.json`, which says what it is of."""

    step: int
    saved: datetime
    """When its checkpoint was saved."""
    settings: Json


def marker_for(plan: ExportPlan) -> ExportMarker:
    checkpoint = plan.checkpoint
    return ExportMarker(
        step=checkpoint.step, saved=checkpoint.marker.time, settings=plan.recipe.export.to_json()
    )


def read_marker(target: Path) -> ExportMarker | None:
    """The marker of the export at `target`, or None if nothing is there. Anything else is refused."""
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return None
    try:
        return read_record(ExportMarker, target / _MARKER)
    except (FileNotFoundError, NotADirectoryError, DamagedRecordError):
        raise refusal(f"{target} is there, and is not an export of Kubetron's; move it away") from None
    except NewerRecordError as error:
        raise refusal(f"{error}; move {target} away, or export elsewhere") from None


def ensure_replaceable(target: Path, recipe: Recipe, run_dir: RunDir) -> None:
    """Refuses a `target` that is no export, or that holds the base of the run's adapter."""
    read_marker(target)
    base = recipe.init_from.huggingface
    if recipe.peft.is_on and base and (run_dir.root / base).resolve() == target.resolve():
        raise refusal(f"{target} holds the weights that the adapter needs; move them, or export elsewhere")


def draft_for(target: Path, owner: str) -> Path:
    """The hidden folder in which `owner` writes an export for `target`."""
    return target.with_name(f".{target.name}-draft-{owner}")


def remove_drafts(target: Path, owners: str) -> None:
    """Removes the drafts whose owner matches the glob pattern `owners`."""
    for draft in target.parent.glob(draft_for(target, owners).name):
        shutil.rmtree(draft, ignore_errors=True)


def publish(plan: ExportPlan, target: Path) -> None:
    """Gives a finished draft its marker and the name `target`, in place of an earlier export."""
    atomic.write_atomically(plan.draft / _MARKER, marker_for(plan).model_dump_json(indent=2) + "\n")
    replaced = plan.draft.with_name(f"{plan.draft.name}-replaced")
    atomic.publish(plan.draft, target, aside=replaced if read_marker(target) else None)
    shutil.rmtree(replaced, ignore_errors=True)
