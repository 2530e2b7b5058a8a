"""Runs one launcher: in a pod, or with --output for all ranks on this machine."""

import signal

# Before the slow imports. A container's first process silently loses a signal that it has no handler for.
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGINT})

from kubetron_trainer.launcher.command import main  # noqa: E402

raise SystemExit(main())
