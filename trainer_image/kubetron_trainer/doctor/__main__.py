"""Runs the doctor: in a pod, or with --output on this machine."""

import signal

# Before the slow imports. A container's first process silently loses a signal that it does not block.
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

from kubetron_trainer.doctor.supervisor import main  # noqa: E402

main()
