"""Runs one launcher: in a pod, on a node of a Slurm job, or with --output for all ranks on this machine."""

import os
import signal

from kubetron.recipe.pod_contract import INTERRUPTED_EXIT_CODE

# Before the slow imports. A container's first process silently loses a signal that it has no handler for.
for number in (signal.SIGTERM, signal.SIGINT):
    signal.signal(number, lambda *_: os._exit(INTERRUPTED_EXIT_CODE))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})

from kubetron_trainer.launcher.main import main  # noqa: E402

os._exit(main())  # Python would wait for the workers on standby, which wait for this process to end
