"""Pins, which keep a checkpoint from being pruned while another process reads it.

A pin is a file in the checkpoint's own folder, so it holds at whatever path a pod sees that. Its holder keeps
touching it, and it lapses once the holder is gone. A reader writes its pin and then looks for the marker; a
pruner takes the marker away and then looks for pins. So at least one of them sees the other.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event, Thread
from uuid import uuid4

PIN = "in-use-"
RENEW_SECONDS = 30
LAPSE_SECONDS = 900  # far more than two nodes' clocks, or their caches of a file's time, differ by


@contextmanager
def pinned(folder: Path) -> Iterator[None]:
    """Pins a checkpoint, unless its folder is read-only or gone. Look for its marker afterwards."""
    pin, is_over = folder / f"{PIN}{uuid4().hex}", Event()

    def renew() -> None:
        while not is_over.wait(RENEW_SECONDS):
            with suppress(OSError):
                os.utime(pin)

    with suppress(OSError):
        pin.touch()
    Thread(target=renew, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()
        with suppress(OSError):
            pin.unlink()


def is_pinned(folder: Path) -> bool:
    for pin in folder.glob(f"{PIN}*"):
        with suppress(FileNotFoundError):
            if time.time() - pin.stat().st_mtime < LAPSE_SECONDS:
                return True
    return False
