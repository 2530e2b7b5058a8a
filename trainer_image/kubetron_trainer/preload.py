"""The module that the fork server of CPU workers imports, so that each starts with its imports done.

Nothing here may start a thread: a fork would copy its locks without it.
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # or importing numpy starts a pool

from kubetron_trainer.worker import warm_up

warm_up(on_gpu=False)
