"""Runs a `Copier` beside training, on a thread of pod 0's launcher, which no worker ever waits for."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from threading import Event, Thread

from kubetron.recipe.launch import Launch
from kubetron.report import CopyStatus
from kubetron_trainer.copies import lease
from kubetron_trainer.copies.copier import Copier, remote_of
from kubetron_trainer.copies.upload import help_upload, repeating
from kubetron_trainer.storage.checkpoint_store import DIVERGED, HEALTHY, MARKER
from kubetron_trainer.storage.fence import SupersededError
from kubetron_trainer.storage.ownership import is_recorded
from kubetron_trainer.storage.run_dir import RunDir

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.2
PAUSE_SECONDS = 5  # after an error
LAST_TRIES = 3
_WATCHED = 8  # of the newest checkpoints


class BackgroundCopier:
    """Catches up whenever the folder has changed, and once more when the run ends."""

    def __init__(
        self, launch: Launch, run_dir: RunDir, pods: int = 1, ensure_newest: Callable[[], None] = lambda: None
    ) -> None:
        self.has_finished = Event()
        self._launch, self._run_dir = launch, run_dir
        self._copier = Copier(launch, run_dir, pods, ensure_newest)
        self._is_ending, self._has_succeeded = Event(), False
        self._thread = Thread(target=self._run, daemon=True)

    @property
    def status(self) -> CopyStatus:
        return self._copier.status

    def start(self) -> None:
        self._thread.start()

    def finish(self, *, has_succeeded: bool) -> None:
        """Asks for the last round. `has_finished` is set once that is done, or has failed again and again."""
        self._has_succeeded |= has_succeeded
        self._is_ending.set()

    def _run(self) -> None:
        try:
            with repeating(lease.RENEW_SECONDS, self._copier.lease.renew):
                self._follow()
                if self._has_the_folder() and any(self._catch_up() for _ in range(LAST_TRIES)):
                    if self._has_succeeded:
                        self._copier.prune_folder()
                    self._copier.lease.renew(is_active=False)
        finally:
            self.has_finished.set()

    def _follow(self) -> None:
        copied, is_active = None, False
        while not self._is_ending.wait(POLL_SECONDS):
            with suppress(OSError):
                if copied != (seen := self._look()) and self._has_the_folder():
                    if not self._catch_up():
                        self._is_ending.wait(PAUSE_SECONDS)
                        continue
                    copied = seen
                    if not is_active:
                        is_active = True
                        self._copier.lease.renew()

    def _catch_up(self) -> bool:
        try:
            return self._copier.catch_up()
        except SupersededError:  # by this leader's own next generation, or else it is about to exit
            time.sleep(POLL_SECONDS)
        except Exception as error:  # which must not end training, nor pass unseen
            logger.exception("copying has failed")
            self._copier.status = self.status.model_copy(
                update={"error": f"{type(error).__name__}; see the log"}
            )
        return False

    def _has_the_folder(self) -> bool:
        """A launch that is refused copies nothing."""
        return is_recorded(self._run_dir, self._launch.identity)

    def _look(self) -> list[object]:
        """What changes with each commit and note, and costs little to read."""
        folders = [path for _, _, path in self._run_dir.checkpoints.folders()[:_WATCHED]]
        files = (folder / name for folder in folders for name in (MARKER, HEALTHY, DIVERGED))
        return [file for file in files if file.exists()]


@contextmanager
def helping(launch: Launch, run_dir: RunDir, index: int, pods: int) -> Iterator[None]:
    """Has a follower upload its share of each copy, while the block lasts."""
    is_over = Event()
    if launch.recipe.checkpoint.copy_to:
        Thread(
            target=help_upload, args=(remote_of(launch, run_dir), index, pods, is_over), daemon=True
        ).start()
    try:
        yield
    finally:
        is_over.set()
