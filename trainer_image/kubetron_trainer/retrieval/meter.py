"""Progress: a bar on a terminal, and in a log a line now and then."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

from rich.console import Console
from rich.progress import Progress

LINE_SECONDS = 30


@contextmanager
def metered(stage: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each amount of work."""
    if sys.stderr.isatty():
        with Progress(console=Console(stderr=True)) as bar:
            yield partial(bar.advance, bar.add_task(f"{stage:<10}", total=total, completed=done))
        return
    began = told = time.monotonic()
    before = done

    def advance(amount: int) -> None:
        nonlocal done, told
        done, now = done + amount, time.monotonic()
        if now - told >= LINE_SECONDS and before < done < total:
            told, left = now, timedelta(seconds=round((now - began) * (total - done) / (done - before)))
            say(f"{stage}: {done / total:.0%}, {left} left")

    say(f"{stage}: resumed at {done / total:.0%}" if done else f"{stage}: started")
    yield advance
    say(f"{stage}: 100% in {timedelta(seconds=round(time.monotonic() - began))}")


def say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
