"""The leader's writes to the run's folder. None is made once another leader has taken over."""

import errno
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from kubetron.report import Cause, Fault, Report
from kubetron_trainer import generations
from kubetron_trainer.checkpoints import catalog
from kubetron_trainer.files import write_atomically
from kubetron_trainer.launcher import folder
from kubetron_trainer.launcher.hiccups import despite_hiccups
from kubetron_trainer.launcher.seat import Seat

TRACEBACK = "traceback.txt"

logger = logging.getLogger(__name__)


class Archive:
    def __init__(self, run_folder: Path) -> None:
        self.generation = 0
        """The one that is open or opens next. 0 while the folder is not this leader's."""
        self._folder = run_folder

    def claim_first(self) -> None:
        self.generation = despite_hiccups(generations.claim_first, self._folder)

    def claim_next(self) -> None:
        claim = partial(generations.claim_after, self._folder, self.generation)
        try:
            self.generation = claim()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            # Ahead of the fence only here, where no worker has the room to commit it either.
            self.keep(partial(catalog.remove_unfinished, generation=self.generation, even_its_own=True))
            self.generation = claim()

    def ensure_newest(self) -> None:
        with suppress(OSError):
            generations.ensure_newest(self._folder, self.generation)

    def keep(self, write: Callable[[Path], None]) -> None:
        """A full volume is the workers' to report, and what was to be written lives on in memory."""
        if self.generation:
            with suppress(OSError, generations.SupersededError):
                generations.ensure_newest(self._folder, self.generation)
                write(self._folder)

    def keep_traceback(self, text: str) -> None:
        self.keep(lambda root: write_atomically(generations.path(root, self.generation) / TRACEBACK, text))

    def make_room(self) -> None:
        self.keep(partial(catalog.remove_unfinished, generation=self.generation))

    def keep_result(self, result: Report) -> bool:
        """Raises SupersededError: a stale leader's result would end its successor's run."""

        def write() -> None:
            generations.ensure_newest(self._folder, self.generation)
            folder.write_result(self._folder, result)

        if not self.generation:
            return False
        try:
            despite_hiccups(write)
        except OSError as error:
            logger.error("cannot write to %s: %s", self._folder, error)
            return False
        return True


def storage_fault(seat: Seat, error: OSError) -> Fault:
    fix = f"the volume needs room, and must be writable by user {os.getuid()}"
    message = f"cannot write to {seat.folder}: {error}; {fix}"
    return Fault(cause=Cause.STORAGE_ERROR, message=message, node=seat.node)
