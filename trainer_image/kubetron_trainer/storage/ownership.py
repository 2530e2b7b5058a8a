"""Takes a run's folder for one launch, without harming what another run left there.

The leader makes the checks that need no data and no weights. A folder in which nothing has been trained is
then the launch's at once. Any other stays as it is until rank 0 has made the other checks too, and calls
`record_launch`.
"""

import fcntl
from contextlib import suppress
from typing import IO, Self

from pydantic import Field, ValidationError

from kubetron.recipe import yaml_io
from kubetron.recipe.base import Json, differences
from kubetron.recipe.continuation import as_trained, continuation_problems, other_folder
from kubetron.recipe.launch import Launch
from kubetron.recipe.schema.data import Tokenizer
from kubetron.recipe.schema.model import Model
from kubetron.report import Cause, Identity, Record, VersionedRecord
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.storage.atomic import write_atomically
from kubetron_trainer.storage.checkpoint_store import CommittedCheckpoint
from kubetron_trainer.storage.history import recipe_after, state_of, write_history
from kubetron_trainer.storage.records import DamagedRecordError, NewerRecordError, RecordError, read_record
from kubetron_trainer.storage.run_dir import RunDir
from kubetron_trainer.storage.train_state import TrainState

MAX_FORMER_RUNS = 32


class ClusterOwner(Record):
    """The TrainingRecipe that has a folder."""

    name: str
    namespace: str
    claim_name: str | None = None

    @classmethod
    def of(cls, launch: Launch) -> Self:
        owner = launch.owner
        return cls(name=owner.name, namespace=owner.namespace, claim_name=launch.recipe.storage.claim_name)

    def is_compared_with(self, other: Self) -> bool:
        """Whether the operator sees that the two have one folder. Claims can lead to one file system."""
        claims = {self.claim_name, other.claim_name} - {None}
        return self.namespace == other.namespace and (self.name == other.name or len(claims) <= 1)


class RunMarker(VersionedRecord):
    """`run.json`: whose folder this is. Its version is that of the folder as a whole."""

    uid: str
    hash: str | None = None
    attempt: int | None = None
    owner: ClusterOwner | None = None
    model: Json
    tokenizer: Json
    former_runs: dict[str, int] = Field({})
    """The UIDs of the runs that had the folder before, each with the step at which it left it."""


def try_lock(run_dir: RunDir, uid: str) -> IO[bytes] | None:
    """A file to keep open while the folder is in use, or None while another run is using it.

    A run's own earlier leader may be cut off and still hold it; generations keep that one harmless.
    """
    refuse_strangers_files(run_dir)
    run_dir.path.mkdir(parents=True, exist_ok=True)
    marker = _read_marker(run_dir)
    lock = run_dir.lock.open("a+b")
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
    """Makes the leader's checks. Raises TrainingError, with nothing changed, if one fails."""
    ensure_usable(run_dir, launch)
    if not is_trained(run_dir):
        record_launch(run_dir, launch, TrainState())


def is_trained(run_dir: RunDir) -> bool:
    """Whether the folder holds anything that a refused launch must leave as it is."""
    return not run_dir.checkpoints.is_empty or run_dir.metrics.exists() or run_dir.export.exists()


def lock_own_folder(run_dir: RunDir, uid: str) -> IO[bytes]:
    """As `try_lock`, for work that follows training. Under Slurm the folder's UID ends with a job's id."""
    marker = _read_marker(run_dir)
    if not (marker and marker.uid.startswith(uid) and (lock := try_lock(run_dir, marker.uid))):
        found = "has been taken by another run" if marker else "holds no run"
        raise _mismatch(f"{run_dir} {found}; restore it, or {start_elsewhere(run_dir)}")
    return lock


def ensure_usable(run_dir: RunDir, launch: Launch) -> CommittedCheckpoint | None:
    """The checks that only read the folder's records. Returns its newest checkpoint."""
    refuse_strangers_files(run_dir)
    recipe, theirs = launch.recipe, _read_marker(run_dir)
    newest = run_dir.checkpoints.newest(ignore_divergence=recipe.recovery.ignores_divergence)
    if theirs is None or theirs.uid != launch.owner.uid:
        _apply_resume_policy(run_dir, recipe.checkpoint.resume)
    if theirs and not run_dir.checkpoints.is_empty:
        _refuse_another_owner(run_dir, theirs, launch, newest.step if newest else 0)
        _refuse_another_model(str(run_dir), theirs, _marker_of(run_dir, launch), start_elsewhere(run_dir))
    _refuse_newer_records(run_dir)
    if newest:
        ensure_can_go_on(newest, launch, recipe.training.given_steps)
    return newest


def ensure_can_go_on(checkpoint: CommittedCheckpoint, launch: Launch, steps: int | None) -> None:
    """Refuses a launch that asks for what would have no effect. `steps` is its last step, once known."""
    done = state_of(checkpoint)
    run_dir, recipe = RunDir(checkpoint.path.parents[1]), recipe_after(done, launch)
    found = continuation_problems(done.recipe, done.step, recipe, steps, on_cluster=run_dir.is_on_pvc)
    if problems := list(found):
        raise _mismatch(f"{run_dir} holds an earlier run: {'; '.join(map(str, problems))}")


def ensure_can_rebuild(url: str, theirs: RunMarker, newest: CommittedCheckpoint, launch: Launch) -> None:
    """Makes the leader's checks on the copy at `url`, before it is fetched. `newest` is not on the volume."""
    run_dir, afresh = RunDir(newest.path.parents[1]), "give another URL"
    if launch.recipe.checkpoint.resume == "never" and theirs.uid != launch.owner.uid:
        raise _mismatch(f"checkpoint.resume is never, and {url} has checkpoints; use auto, or {afresh}")
    _refuse_another_model(url, theirs, _marker_of(run_dir, launch), afresh)
    if (done := newest.state).recipe:
        recipe, steps = recipe_after(done, launch), launch.recipe.training.given_steps
        found = continuation_problems(done.recipe, done.step, recipe, steps, on_cluster=run_dir.is_on_pvc)
        if problems := list(found):
            raise _mismatch(f"{url} holds an earlier run: {'; '.join(map(str, problems))}")


def adopt_marker(run_dir: RunDir, theirs: RunMarker) -> None:
    """Gives a folder that is being rebuilt its `run.json`. Whoever had the lost folder has no hold on it."""
    if not run_dir.marker.exists():
        _write_marker(run_dir, theirs.model_copy(update={"owner": None, "hash": None}))


def record_launch(run_dir: RunDir, launch: Launch, state: TrainState) -> None:
    """Makes the folder the launch's. `state` is what it goes on from, with the spec that then holds."""
    before, marker = _read_marker(run_dir), _marker_of(run_dir, launch)
    former = dict(before.former_runs) if before else {}
    if before and before.uid != marker.uid:
        former[before.uid] = state.step
    former.pop(marker.uid, None)
    marker = marker.model_copy(update={"former_runs": dict(list(former.items())[-MAX_FORMER_RUNS:])})
    resource = launch.as_resource()
    resource["spec"] = as_trained(resource["spec"], state.recipe)

    # Without run.json the other files would be a stranger's. With it, a kill among them is mended by the
    # next start, so the marker that says that they are this launch's comes last.
    if before is None:
        _write_marker(run_dir, marker)
    run_dir.result.unlink(missing_ok=True)
    write_history(run_dir, state)
    write_atomically(run_dir.recipe, yaml_io.dump_all([resource]))
    _write_marker(run_dir, marker)


def is_recorded(run_dir: RunDir, identity: Identity) -> bool:
    """Whether that launch has passed its checks, and the folder is its own."""
    with suppress(FileNotFoundError, RecordError):
        marker = read_record(RunMarker, run_dir.marker)
        return (marker.uid, marker.hash, marker.attempt) == (identity.uid, identity.hash, identity.attempt)
    return False


def is_of_another_run(run_dir: RunDir, uid: str) -> bool:
    """Whether the newest checkpoint is an earlier run's: this one may have the folder, and no step yet."""
    marker, newest = _read_marker(run_dir), run_dir.checkpoints.newest()
    if marker is None:
        return False
    taken_at = next(reversed(marker.former_runs.values()), None)
    return marker.uid != uid or (newest is not None and newest.step == taken_at)


def start_elsewhere(run_dir: RunDir) -> str:
    """The fix that every refusal offers, in the words of where the run is."""
    return other_folder(on_cluster=run_dir.is_on_pvc)


def _marker_of(run_dir: RunDir, launch: Launch) -> RunMarker:
    return RunMarker(
        **launch.identity.model_dump(),
        owner=ClusterOwner.of(launch) if run_dir.is_on_pvc else None,
        model=launch.recipe.model.to_json(),
        tokenizer=launch.recipe.data.tokenizer.to_json(),
    )


def _write_marker(run_dir: RunDir, marker: RunMarker) -> None:
    write_atomically(run_dir.marker, marker.model_dump_json(indent=2, exclude_none=True) + "\n")


def _read_marker(run_dir: RunDir) -> RunMarker | None:
    try:
        return read_record(RunMarker, run_dir.marker)
    except FileNotFoundError:
        return None
    except DamagedRecordError as error:
        raise _mismatch(f"{error}; restore it, or {start_elsewhere(run_dir)}") from None
    except NewerRecordError:
        raise _mismatch(f"{run_dir} was written by a newer Kubetron; use a newer trainer") from None


def refuse_strangers_files(run_dir: RunDir) -> None:
    for path in (run_dir.recipe, run_dir.history, run_dir.result, run_dir.metrics, run_dir.checkpoints.path):
        if path.exists() and not run_dir.marker.exists():
            raise _mismatch(
                f"{run_dir} has no {run_dir.marker.name}, so its {path.name} is not Kubetron's to change; "
                f"{start_elsewhere(run_dir)}"
            )


def _refuse_another_owner(run_dir: RunDir, theirs: RunMarker, launch: Launch, step: int) -> None:
    """Refuses what the operator cannot: it sees no folder, and under Slurm there is no operator."""
    if (left_at := theirs.former_runs.get(launch.owner.uid, step)) < step:
        raise _mismatch(
            f"this run left {run_dir} at step {left_at}, and another has trained there up to step {step}; "
            "to go on from that one's weights, delete this recipe and apply it again, or submit it again"
        )
    if not (theirs.owner and run_dir.is_on_pvc) or launch.recipe.checkpoint.resume == "required":
        return
    if not (owner := theirs.owner).is_compared_with(ClusterOwner.of(launch)):
        raise _mismatch(
            f"{run_dir} belongs to the recipe {owner.namespace}/{owner.name}, by another claim; "
            "use another storage.path, or if that recipe is gone, set checkpoint.resume to required"
        )


def _refuse_newer_records(run_dir: RunDir) -> None:
    """The leader starts afresh any of these that it cannot read, which would lose a newer release's."""
    for path in (run_dir.history, run_dir.result, run_dir.faults, run_dir.roster):
        try:
            read_record(VersionedRecord, path)
        except (OSError, DamagedRecordError):
            continue
        except NewerRecordError as error:
            raise _mismatch(f"{error}; use a newer trainer") from None


def _refuse_another_model(place: str, theirs: RunMarker, ours: RunMarker, afresh: str) -> None:
    try:
        changes = list(differences(_fingerprint(theirs), _fingerprint(ours)))
    except ValidationError:
        raise _mismatch(f"{place} holds a model that this trainer does not know; use a newer one") from None
    if changes:
        listed = ", ".join(f"{path} is {there} there and {here} here" for path, there, here in changes)
        raise _mismatch(f"{place} holds checkpoints of another model: {listed}; match them, or {afresh}")


def _fingerprint(marker: RunMarker) -> Json:
    """Through the schema, so that a field added since the folder was written takes its default."""
    tokenizer = Tokenizer.model_validate(marker.tokenizer).to_json()
    return {"model": Model.model_validate(marker.model).fingerprint(), "data": {"tokenizer": tokenizer}}


def _apply_resume_policy(run_dir: RunDir, resume: str) -> None:
    if resume == "never" and not run_dir.checkpoints.is_empty:
        raise _mismatch(
            f"checkpoint.resume is never, and {run_dir} has checkpoints; "
            f"use auto, or {start_elsewhere(run_dir)}"
        )
    if resume == "required" and run_dir.checkpoints.newest() is None:
        raise _mismatch(
            f"checkpoint.resume is required, and {run_dir} has none; use auto, or {start_elsewhere(run_dir)}"
        )


def _mismatch(message: str) -> TrainingError:
    return TrainingError(Cause.FOLDER_MISMATCH, message)
