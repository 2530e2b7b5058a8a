"""Takes a run's folder for one launch, without harming what another run left there."""

import fcntl
from contextlib import suppress
from pathlib import Path
from typing import IO

from pydantic import ValidationError

from kubetron.recipe import yaml_io
from kubetron.recipe.base import Json, differences
from kubetron.recipe.launch import RECIPE_FILE, Launch
from kubetron.recipe.schema.data import Tokenizer
from kubetron.recipe.schema.model import Model
from kubetron.report import FORMAT_VERSION, Cause, Identity, Record, Report
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.storage import checkpoint_store
from kubetron_trainer.storage.atomic import write_atomically

MARKER, RECIPE, RESULT, LOCK = "run.json", RECIPE_FILE, "result.json", ".lock"
OTHER_FOLDER = "use another --output, or a new recipe with another storage.path"


class RunMarker(Record):
    """Whose folder this is. Its version is that of the folder as a whole."""

    format_version: int = FORMAT_VERSION
    uid: str
    model: Json
    tokenizer: Json


def read_result(folder: Path, identity: Identity) -> Report | None:
    """The outcome of this very launch, if it has one."""
    with suppress(OSError, ValidationError):
        result = Report.model_validate_json((folder / RESULT).read_bytes())
        if result.identity == identity:
            return result
    return None


def write_result(folder: Path, result: Report) -> None:
    write_atomically(folder / RESULT, result.model_dump_json(indent=2, exclude_none=True) + "\n")


def try_lock(folder: Path, uid: str) -> IO[bytes] | None:
    """A file to keep open while the folder is in use, or None while another run is using it.

    A run's own earlier leader may be cut off and still hold it; generations keep that one harmless.
    """
    folder.mkdir(parents=True, exist_ok=True)
    lock = (folder / LOCK).open("a+b")
    marker = _read_marker(folder)
    try:
        if marker and marker.uid != uid:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        return None
    except OSError:  # some shared file systems have no locks
        pass
    return lock


def take(folder: Path, launch: Launch) -> None:
    """Raises TrainingError, with nothing changed, if the folder is not for this recipe."""
    recipe = launch.recipe
    ours = RunMarker(
        uid=launch.owner.uid, model=recipe.model.to_json(), tokenizer=recipe.data.tokenizer.to_json()
    )
    theirs = _read_marker(folder)
    if theirs is None:
        _refuse_strangers_files(folder)
    elif any((folder / checkpoint_store.FOLDER).glob("*")):
        _refuse_another_model(folder, theirs, ours)
    if theirs is None or theirs.uid != ours.uid:
        _apply_resume_policy(folder, recipe.checkpoint.resume)
    write_atomically(folder / MARKER, ours.model_dump_json(indent=2) + "\n")
    write_atomically(folder / RECIPE, yaml_io.dump_all([launch.as_resource()]))
    (folder / RESULT).unlink(missing_ok=True)


def _read_marker(folder: Path) -> RunMarker | None:
    try:
        marker = RunMarker.model_validate_json((folder / MARKER).read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError:
        raise _mismatch(
            f"{folder / MARKER} is damaged or not Kubetron's; restore it, or {OTHER_FOLDER}"
        ) from None
    if marker.format_version > FORMAT_VERSION:
        raise _mismatch(f"{folder} was written by a newer Kubetron; use a newer trainer")
    return marker


def _refuse_strangers_files(folder: Path) -> None:
    for name in (RECIPE, RESULT, "metrics.jsonl", checkpoint_store.FOLDER):
        if (folder / name).exists():
            raise _mismatch(
                f"{folder} has no {MARKER}, so its {name} is not Kubetron's to change; {OTHER_FOLDER}"
            )


def _refuse_another_model(folder: Path, theirs: RunMarker, ours: RunMarker) -> None:
    try:
        changes = list(differences(_fingerprint(theirs), _fingerprint(ours)))
    except ValidationError:
        raise _mismatch(f"{folder} holds a model that this trainer does not know; use a newer one") from None
    if changes:
        listed = ", ".join(f"{path} is {there} there and {here} here" for path, there, here in changes)
        raise _mismatch(
            f"{folder} holds checkpoints of another model: {listed}; match them, or {OTHER_FOLDER}"
        )


def _fingerprint(marker: RunMarker) -> Json:
    """Through the schema, so that a field added since the folder was written takes its default."""
    tokenizer = Tokenizer.model_validate(marker.tokenizer).to_json()
    return {"model": Model.model_validate(marker.model).fingerprint(), "data": {"tokenizer": tokenizer}}


def _apply_resume_policy(folder: Path, resume: str) -> None:
    if resume == "never" and any((folder / checkpoint_store.FOLDER).glob("*")):
        raise _mismatch(
            f"checkpoint.resume is never, and {folder} has checkpoints; use auto, or {OTHER_FOLDER}"
        )
    if resume == "required" and checkpoint_store.newest(folder) is None:
        raise _mismatch(f"checkpoint.resume is required, and {folder} has none; use auto, or {OTHER_FOLDER}")


def _mismatch(message: str) -> TrainingError:
    return TrainingError(Cause.FOLDER_MISMATCH, message)
