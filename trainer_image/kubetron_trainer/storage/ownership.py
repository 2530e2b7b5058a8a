"""Takes a run's folder for one launch, without harming what another run left there."""

import fcntl
from typing import IO

from pydantic import ValidationError

from kubetron.recipe import yaml_io
from kubetron.recipe.base import Json, differences
from kubetron.recipe.launch import Launch
from kubetron.recipe.schema.data import Tokenizer
from kubetron.recipe.schema.model import Model
from kubetron.report import Cause, VersionedRecord
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.storage.atomic import write_atomically
from kubetron_trainer.storage.records import DamagedRecordError, NewerRecordError, read_record
from kubetron_trainer.storage.run_dir import RunDir

OTHER_FOLDER = "use another --output, or a new recipe with another storage.path"


class RunMarker(VersionedRecord):
    """`run.json`: whose folder this is. Its version is that of the folder as a whole."""

    uid: str
    model: Json
    tokenizer: Json


def try_lock(run_dir: RunDir, uid: str) -> IO[bytes] | None:
    """A file to keep open while the folder is in use, or None while another run is using it.

    A run's own earlier leader may be cut off and still hold it; generations keep that one harmless.
    """
    run_dir.path.mkdir(parents=True, exist_ok=True)
    lock = run_dir.lock.open("a+b")
    marker = _read_marker(run_dir)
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


def take_run_dir(run_dir: RunDir, launch: Launch) -> None:
    """Records the launch in the folder. Raises TrainingError, with nothing changed, if it may not have it."""
    recipe = launch.recipe
    ours = RunMarker(
        uid=launch.owner.uid, model=recipe.model.to_json(), tokenizer=recipe.data.tokenizer.to_json()
    )
    theirs = _read_marker(run_dir)
    if theirs is None:
        _refuse_strangers_files(run_dir)
    elif not run_dir.checkpoints.is_empty:
        _refuse_another_model(run_dir, theirs, ours)
    if theirs is None or theirs.uid != ours.uid:
        _apply_resume_policy(run_dir, recipe.checkpoint.resume)
    _refuse_newer_records(run_dir)
    write_atomically(run_dir.marker, ours.model_dump_json(indent=2) + "\n")
    write_atomically(run_dir.recipe, yaml_io.dump_all([launch.as_resource()]))
    run_dir.result.unlink(missing_ok=True)


def _read_marker(run_dir: RunDir) -> RunMarker | None:
    try:
        return read_record(RunMarker, run_dir.marker)
    except FileNotFoundError:
        return None
    except DamagedRecordError as error:
        raise _mismatch(f"{error}; restore it, or {OTHER_FOLDER}") from None
    except NewerRecordError:
        raise _mismatch(f"{run_dir} was written by a newer Kubetron; use a newer trainer") from None


def _refuse_strangers_files(run_dir: RunDir) -> None:
    for path in (run_dir.recipe, run_dir.result, run_dir.metrics, run_dir.checkpoints.path):
        if path.exists():
            raise _mismatch(
                f"{run_dir} has no {run_dir.marker.name}, so its {path.name} is not Kubetron's to change; "
                f"{OTHER_FOLDER}"
            )


def _refuse_newer_records(run_dir: RunDir) -> None:
    """The leader starts afresh any of these that it cannot read, which would lose a newer release's."""
    for path in (run_dir.result, run_dir.faults, run_dir.roster):
        try:
            read_record(VersionedRecord, path)
        except (OSError, DamagedRecordError):
            continue
        except NewerRecordError as error:
            raise _mismatch(f"{error}; use a newer trainer") from None


def _refuse_another_model(run_dir: RunDir, theirs: RunMarker, ours: RunMarker) -> None:
    try:
        changes = list(differences(_fingerprint(theirs), _fingerprint(ours)))
    except ValidationError:
        raise _mismatch(f"{run_dir} holds a model that this trainer does not know; use a newer one") from None
    if changes:
        listed = ", ".join(f"{path} is {there} there and {here} here" for path, there, here in changes)
        raise _mismatch(
            f"{run_dir} holds checkpoints of another model: {listed}; match them, or {OTHER_FOLDER}"
        )


def _fingerprint(marker: RunMarker) -> Json:
    """Through the schema, so that a field added since the folder was written takes its default."""
    tokenizer = Tokenizer.model_validate(marker.tokenizer).to_json()
    return {"model": Model.model_validate(marker.model).fingerprint(), "data": {"tokenizer": tokenizer}}


def _apply_resume_policy(run_dir: RunDir, resume: str) -> None:
    if resume == "never" and not run_dir.checkpoints.is_empty:
        raise _mismatch(
            f"checkpoint.resume is never, and {run_dir} has checkpoints; use auto, or {OTHER_FOLDER}"
        )
    if resume == "required" and run_dir.checkpoints.newest() is None:
        raise _mismatch(f"checkpoint.resume is required, and {run_dir} has none; use auto, or {OTHER_FOLDER}")


def _mismatch(message: str) -> TrainingError:
    return TrainingError(Cause.FOLDER_MISMATCH, message)
