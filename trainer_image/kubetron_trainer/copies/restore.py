"""What happens to `checkpoint.copyTo` before a run starts: it is checked, and an empty folder is rebuilt.

The prepare stage and pod 0's launcher both call `open_copy`. Whichever comes second finds nothing to do.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from kubetron.recipe.launch import Launch
from kubetron.report import Cause
from kubetron_trainer.copies.copier import remote_of
from kubetron_trainer.copies.lease import CopyLease
from kubetron_trainer.copies.remote import Advance, DamagedCopyError, RemoteRun, age_of, newer_copy
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.storage import atomic, ownership, retention
from kubetron_trainer.storage.checkpoint_store import DIVERGED, MARKER, CommittedCheckpoint, remove_files
from kubetron_trainer.storage.copy_state import CopyState
from kubetron_trainer.storage.object_store import ObjectMissingError, StoreUnreachableError
from kubetron_trainer.storage.records import DamagedRecordError, NewerRecordError, parse_record
from kubetron_trainer.storage.run_dir import RunDir

logger = logging.getLogger(__name__)

RETRY_SECONDS = 60


def open_copy(
    run_dir: RunDir, launch: Launch, warn: Callable[[str], None], advance: Advance = lambda count: None
) -> None:
    """Rebuilds a folder that has no checkpoint to go on from, and proves that a new URL can be written to.

    A store that does not answer holds up only a run that might otherwise start afresh over its own copy.
    """
    if not launch.recipe.checkpoint.copy_to:
        return
    remote = remote_of(launch, run_dir, RETRY_SECONDS)
    with atomic.writing(run_dir.path):
        ownership.refuse_strangers_files(run_dir)
        state = CopyState.load(run_dir, remote.url)
        is_empty = state.is_fetching or not _newest(run_dir, launch)
        may_have_more = is_empty and (state.is_fetching or bool(state.known) or not state.is_proven)
        is_restart = ownership.is_recorded(run_dir, launch.identity)
        if not may_have_more and (is_restart or (state.is_proven and not is_empty)):
            return
        lease = CopyLease(remote, launch.owner)
        try:
            if is_empty:
                lease.ensure_unused()
                _rebuild(remote, launch, warn, advance)
            lease.hold()
        except TrainingError as error:
            is_outage = isinstance(error, StoreUnreachableError)
            if may_have_more or not is_outage:
                reason = ". The run cannot start before it knows what the copy holds" if is_outage else ""
                error.args = (f"checkpoint.copyTo: {error}{reason}",)
                raise


def fetch_kept(
    remote: RemoteRun,
    names: list[str],
    choose: Callable[[list[CommittedCheckpoint]], list[CommittedCheckpoint]],
    advance: Advance = lambda count: None,
) -> tuple[list[CommittedCheckpoint], dict[str, DamagedCopyError]]:
    """Fetches what `choose` takes of the sound checkpoints, and chooses again whenever one is damaged."""
    damages: dict[str, DamagedCopyError] = {}
    while True:
        chosen = choose(list(remote.sound(name for name in names if name not in damages)))
        try:
            for found in chosen:
                remote.fetch_checkpoint(found, advance)
        except DamagedCopyError as damage:
            damages[found.path.name] = damage
            if not (found.path / MARKER).exists():
                remove_files(found.path)
            continue
        newest = age_of(chosen[0].path.name) if chosen else (0, 0)
        seen = {name: remote.look(name) for name in names if age_of(name) > newest}
        return chosen, {
            name: why for name, why in seen.items() if isinstance(why, DamagedCopyError)
        } | damages


def _rebuild(remote: RemoteRun, launch: Launch, warn: Callable[[str], None], advance: Advance) -> None:
    run_dir, recipe, names = remote.run_dir, launch.recipe, remote.names()
    # Asked again, since a run that trains here meanwhile may have saved what is listed.
    if not names or (_newest(run_dir, launch) and not CopyState.load(run_dir, remote.url).is_fetching):
        CopyState.update(run_dir, remote.url, is_fetching=False)
        return
    candidates = [name for name in names if not (run_dir.checkpoints.path / name / DIVERGED).exists()]
    if newest := next(remote.sound(candidates), None):
        theirs = _read_marker(remote, newest)
        ownership.ensure_can_rebuild(remote.url, theirs, newest, launch)
        logger.info("%s has no checkpoint; fetching step %d from %s", run_dir, newest.step, remote.url)
        CopyState.update(run_dir, remote.url, is_fetching=True)
        ownership.adopt_marker(run_dir, theirs)
    _pass_generations(run_dir, age_of(names[0])[0])
    chosen, damages = fetch_kept(
        remote, candidates, lambda sound: retention.kept_copies(sound, 1, recipe), advance
    )
    if damages and not chosen:
        raise TrainingError(
            Cause.STORAGE_ERROR,
            f"every checkpoint in {remote.url} is damaged, and in the newest {next(iter(damages.values()))}; "
            "restore one, or give another URL to train from the start",
            is_final=True,
        )
    for damage in damages.values():
        warn(f"a damaged checkpoint in the copy is passed over: {damage}")
    if chosen:
        remote.fetch_sources(chosen[0], advance)
        _fetch_records(remote)
    CopyState.update(
        run_dir,
        remote.url,
        known=[name for name in names if remote.look(name)],
        damaged=list(damages),
        fetched=chosen[0].path.name if chosen else None,
        step=chosen[0].step if chosen else None,
        time=chosen[0].marker.time if chosen else None,
        is_fetching=False,
    )


def _fetch_records(remote: RemoteRun) -> None:
    """A folder that has lost only its checkpoints keeps its own."""
    run_dir = remote.run_dir
    events = (run_dir.tensorboard / name for name in remote.folder(run_dir.tensorboard).objects())
    for file in (run_dir.recipe, run_dir.history, run_dir.metrics, *events):
        if not file.exists():
            remote.fetch_file(file)


def _pass_generations(run_dir: RunDir, newest: int) -> None:
    """Has the folder's next checkpoints take names that the copy does not have, and that sort after those."""
    run_dir.path.mkdir(parents=True, exist_ok=True)
    if run_dir.fence.claim_first() < newest:
        run_dir.fence.folder_of(newest).mkdir(exist_ok=True)


def _newest(run_dir: RunDir, launch: Launch) -> CommittedCheckpoint | None:
    return run_dir.checkpoints.newest(ignore_divergence=launch.recipe.recovery.ignores_divergence)


def _read_marker(remote: RemoteRun, newest: CommittedCheckpoint) -> ownership.RunMarker:
    """The copy's `run.json`, or failing that what the checkpoint records of it."""
    url = remote.url_of(remote.run_dir.marker)
    with suppress(ObjectMissingError, DamagedRecordError):
        try:
            return parse_record(ownership.RunMarker, remote.client.read(url), Path())
        except NewerRecordError:
            raise newer_copy(remote.url) from None
    if not (spec := newest.state.recipe):
        raise DamagedCopyError(url, "is missing or damaged; restore it")
    return ownership.RunMarker(uid="", model=spec["model"], tokenizer=spec["data"]["tokenizer"])
