"""Stands in for the nodes' Python. It notes what it was given, and on SIGTERM does as ON_TERM says."""

import json
import os
import signal
import sys
import time
from pathlib import Path

signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
(folder,) = [Path(word.removeprefix("--output=")) for word in sys.argv if word.startswith("--output=")]
draft = folder / f".{os.environ['SLURMD_NODENAME']}"
draft.write_text(json.dumps({name: value for name, value in os.environ.items() if "NOTE" in name}))
draft.rename(folder / f"seen-{os.environ['SLURM_PROCID']}")
if "ON_TERM" in os.environ:
    signal.sigwait({signal.SIGTERM})
    if "save" in os.environ["ON_TERM"]:
        time.sleep(float(os.environ.get("SAVE_SECONDS", 0)))
        (folder / "checkpoints" / "step-1").mkdir(parents=True, exist_ok=True)
        (folder / "checkpoints" / "step-1" / "kubetron.json").touch()
    if "end" in os.environ["ON_TERM"]:
        (folder / "result.json").touch()
    if "hang" in os.environ["ON_TERM"]:
        signal.sigwait({signal.SIGTERM})
sys.exit(int(os.environ.get("EXIT_CODE", 0)))
