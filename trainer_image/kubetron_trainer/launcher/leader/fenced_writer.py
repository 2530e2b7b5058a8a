"""The leader's writes to the run's folder. None is made once another leader has taken over."""

import errno
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from kubetron.report import Cause, Fault, Identity, Report
from kubetron_trainer.launcher.config import LauncherConfig
from kubetron_trainer.storage.atomic import retry_transient, write_atomically
from kubetron_trainer.storage.fence import SupersededError
from kubetron_trainer.storage.ownership import is_recorded
from kubetron_trainer.storage.run_dir import RunDir

logger = logging.getLogger(__name__)


class FencedWriter:
    """The leader's claim on a generation, which it checks before every write."""

    def __init__(self, run_dir: RunDir, identity: Identity) -> None:
        self.generation = 0
        """The one that is open or opens next. 0 while the folder is not this leader's."""
        self._run_dir, self._identity = run_dir, identity
        self._is_recorded = False
        self._cached_before: set[Path] = set()

    def claim_first(self) -> None:
        if not retry_transient(self._has_the_folder):
            self._cached_before = set(self._run_dir.data_cache.rglob("*"))
        self.generation = retry_transient(self._run_dir.fence.claim_first)

    def claim_next(self) -> None:
        """Claims the next generation, making room on a full volume. Raises SupersededError."""
        claim = partial(self._run_dir.fence.claim_after, self.generation)
        try:
            self.generation = claim()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            # Ahead of the fence only here, where no worker has the room to commit it either.
            self.try_write(
                lambda run_dir: run_dir.checkpoints.remove_unfinished(self.generation, even_its_own=True)
            )
            self.generation = claim()

    def ensure_newest(self) -> None:
        """Raises SupersededError if another leader has taken over. A volume in error does not count."""
        with suppress(OSError):
            self._run_dir.fence.ensure_newest(self.generation)

    def try_write(self, write: Callable[[RunDir], None]) -> None:
        """Writes if it can. A full volume is the workers' to report, and the data lives on in memory."""
        if self.generation:
            with suppress(OSError, SupersededError):
                self._run_dir.fence.ensure_newest(self.generation)
                write(self._run_dir)

    def try_record(self, write: Callable[[RunDir], None]) -> None:
        """As `try_write`, for what replaces an earlier launch's record: not until this one has the folder."""
        with suppress(OSError):
            if self._has_the_folder():
                self.try_write(write)

    def write_traceback(self, text: str) -> None:
        self.try_record(lambda run_dir: write_atomically(run_dir.traceback(self.generation), text))

    def remove_unfinished_checkpoints(self) -> None:
        self.try_record(lambda run_dir: run_dir.checkpoints.remove_unfinished(self.generation))

    def undo_caching(self) -> None:
        """Removes what a refused launch has added to the cache of a folder that is still another's."""

        def undo(run_dir: RunDir) -> None:
            if not self._has_the_folder():
                for path in sorted(set(run_dir.data_cache.rglob("*")) - self._cached_before, reverse=True):
                    remove = path.rmdir if path.is_dir() else path.unlink
                    remove()

        self.try_write(undo)

    def write_result(self, result: Report) -> bool:
        """Writes result.json, and returns whether it did. A refused launch leaves the earlier result.

        Raises SupersededError: a stale leader's result would end its successor's run.
        """

        def write() -> bool:
            self._run_dir.fence.ensure_newest(self.generation)
            if self._has_the_folder():
                self._run_dir.write_result(result)
            return self._is_recorded

        try:
            return bool(self.generation) and retry_transient(write)
        except OSError as error:
            logger.error("cannot write to %s: %s", self._run_dir, error)
            return False

    def _has_the_folder(self) -> bool:
        self._is_recorded = self._is_recorded or is_recorded(self._run_dir, self._identity)
        return self._is_recorded


def storage_fault(config: LauncherConfig, error: OSError) -> Fault:
    """The fault of a leader that cannot write to the run's folder."""
    fix = f"the volume needs room, and must be writable by user {os.getuid()}"
    message = f"cannot write to {config.run_dir}: {error}; {fix}"
    return Fault(cause=Cause.STORAGE_ERROR, message=message, node=config.node)
