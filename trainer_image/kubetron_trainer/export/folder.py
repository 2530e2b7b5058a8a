"""An export is written in a hidden draft, and takes its name only once it is whole."""

import shutil
from datetime import datetime
from pathlib import Path

from pydantic import ValidationError

from kubetron.recipe.base import Json
from kubetron.recipe.schema.spec import Recipe
from kubetron.report import Record
from kubetron_trainer.export.job import Job, refusal
from kubetron_trainer.hub import root_for
from kubetron_trainer.storage import atomic

FOLDER, MARKER = "export", "kubetron.json"


class Marker(Record):
    format_version: int = 1
    step: int
    saved: datetime
    """When its checkpoint was."""
    settings: Json


def marker_for(job: Job) -> Marker:
    checkpoint = job.checkpoint
    return Marker(step=checkpoint.step, saved=checkpoint.marker.time, settings=job.recipe.export.to_json())


def marker_in(target: Path) -> Marker | None:
    """None if there is nothing to lose. Only what an export wrote may be replaced."""
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return None
    try:
        return Marker.model_validate_json((target / MARKER).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValidationError):
        raise refusal(f"{target} is there, and is not an export of Kubetron's; move it away") from None


def ensure_replaceable(target: Path, recipe: Recipe, run_folder: Path) -> None:
    marker_in(target)
    base = recipe.init_from.huggingface
    if recipe.peft.is_on and base and (root_for(run_folder) / base).resolve() == target.resolve():
        raise refusal(f"{target} holds the weights that the adapter needs; move them, or export elsewhere")


def draft_for(target: Path, owner: str) -> Path:
    return target.with_name(f".{target.name}-draft-{owner}")


def remove_drafts(target: Path, owners: str) -> None:
    """`owners` is a pattern."""
    for draft in target.parent.glob(draft_for(target, owners).name):
        shutil.rmtree(draft, ignore_errors=True)


def publish(job: Job, target: Path) -> None:
    for file in job.draft.iterdir():
        atomic.sync(file)
    atomic.write_atomically(job.draft / MARKER, marker_for(job).model_dump_json(indent=2) + "\n")
    replaced = job.draft.with_name(f"{job.draft.name}-replaced")
    if marker_in(target):
        target.rename(replaced)
    job.draft.rename(target)
    atomic.sync(target.parent)
    shutil.rmtree(replaced, ignore_errors=True)
