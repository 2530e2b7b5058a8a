"""Maps a function over batches in worker processes, in order and with few batches in memory."""

import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

ONE_CORE = {"TOKENIZERS_PARALLELISM": "false", "RAYON_NUM_THREADS": "1", "FASTOKENS_BPE_THREADS": "1"}

_function: Callable[[Any], Any]  # of this worker


def map_in_order[B, R](function: Callable[[B], R], batches: Iterable[B], workers: int) -> Generator[R]:
    """Like `map`. Each worker gets a copy of `function`. A pool's `map` would read every batch first."""
    if workers == 1:
        yield from map(function, batches)
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker, (function,))
    pending: deque[Future[R]] = deque()
    try:
        for batch in batches:
            pending.append(pool.submit(_call, batch))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _start_worker(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # a worker is one core
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent winds the pool down


def _call(batch: Any) -> Any:
    return _function(batch)
