"""The leader's part in `checkpoint.copyTo`: the copy runs beside training, and may delay the run's end.

Where pods hold devices and a stage follows, the end waits for nothing. Where none follows, it waits until
the last checkpoint and the export are in the store, or the store has failed.
"""

import math
import os
import time

from kubetron.report import CopyStatus
from kubetron.stages import EXPORT_VARIABLE
from kubetron_trainer.copies.background import BackgroundCopier
from kubetron_trainer.launcher.config import LauncherConfig
from kubetron_trainer.launcher.leader.fenced_writer import FencedWriter

# After a stop or a failure. That is enough for the note of a divergence, and for a small checkpoint.
POD_GRACE_SECONDS = 5
GRACE_SECONDS = 30


class LeaderCopy:
    """The run's copier, if it has one, and the time for which the leader waits for it."""

    def __init__(self, config: LauncherConfig, writer: FencedWriter) -> None:
        self._config, self._writer = config, writer
        self._copier: BackgroundCopier | None = None
        self._deadline = math.inf

    @property
    def status(self) -> CopyStatus | None:
        return self._copier.status if self._copier else None

    @property
    def is_busy(self) -> bool:
        """After `finish`: whether the leader should wait on."""
        is_copying = self._copier is not None and not self._copier.has_finished.is_set()
        return is_copying and time.monotonic() < self._deadline

    def start(self) -> None:
        config = self._config
        if config.launch.recipe.checkpoint.copy_to:
            self._copier = BackgroundCopier(
                config.launch, config.run_dir, config.agent_count, self._writer.ensure_newest
            )
            self._copier.start()

    def finish(self, *, has_succeeded: bool = False) -> None:
        """Begins the last round. A later call can only shorten the wait."""
        if self._copier is None:
            return
        if not has_succeeded:
            seconds: float = POD_GRACE_SECONDS if self._config.is_pod else GRACE_SECONDS
        else:
            seconds = 0 if os.environ.get(EXPORT_VARIABLE) == "1" else math.inf
        self._deadline = min(self._deadline, time.monotonic() + seconds)
        self._copier.finish(has_succeeded=has_succeeded and bool(seconds))
