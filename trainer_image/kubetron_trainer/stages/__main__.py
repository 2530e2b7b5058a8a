"""Runs one pod of a stage, or with --output one task of a Slurm job."""

import os
import signal

from kubetron.recipe.pod_contract import INTERRUPTED_EXIT_CODE

# Before the slow imports. A container's first process silently loses a signal that it has no handler for.
for number in (signal.SIGTERM, signal.SIGINT):
    signal.signal(number, lambda *_: os._exit(INTERRUPTED_EXIT_CODE))

from kubetron_trainer.stages.main import main  # noqa: E402

os._exit(main())  # Python would wait for downloads that nobody needs any more
