"""Faults for a stage's pods, each while a file of its name lies beside this one.

hold-prepare, hold-export   the stage waits
hold-helpers                every pod of a prepare stage that has several waits
crash-export                the stage exits 3
want-pods                   each piece of a corpus deserves a pod
no-stages                   the image acts as one of a release without stages
"""

import os
import signal
import sys
import time
from pathlib import Path


def is_injected(name):
    return Path(__file__).with_name(name).exists()


if is_injected("no-stages"):
    sys.modules["kubetron_trainer.stages"] = None
    os.environ.pop("KUBETRON_EXPORT_STAGE", None)
elif stage := next((word for word in sys.orig_argv[3:4] if word in ("prepare", "export")), None):
    signal.signal(signal.SIGTERM, lambda *_: os._exit(143))
    has_helpers = int(os.environ.get("KUBETRON_STAGE_PODS", "1")) > 1
    while is_injected(f"hold-{stage}") or (has_helpers and is_injected("hold-helpers")):
        time.sleep(0.1)
    if is_injected(f"crash-{stage}"):
        print("an injected crash", flush=True)
        os._exit(3)
    if is_injected("want-pods"):
        from kubetron_trainer.stages import reporter

        reporter.SECONDS_FOR_A_POD = 1e-6
