"""Shares tasks between processes that have nothing in common but a folder.

Every process goes through the same list, and takes the first task that is neither done nor claimed. A claim
is a file that its holder keeps touching. It only saves work: two processes that both take a task write the
same bytes. So a claim that has gone quiet is simply taken over, and its holder may live on.
"""

import multiprocessing
import os
import pickle
import signal
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from math import ceil
from multiprocessing.process import BaseProcess
from pathlib import Path
from threading import Event, Thread

from kubetron.report import Activity
from kubetron_trainer.contract import StageListener, TaskLoad
from kubetron_trainer.data.parallel import ONE_CORE, usable_cores
from kubetron_trainer.data.readers.streams import Advance
from kubetron_trainer.errors import TrainingError

TOUCH_SECONDS, QUIET_SECONDS = 1, 15
SECONDS_FOR_A_PROCESS = 2  # with less to do, one takes longer to start than it saves
MOST_WORKERS = 16  # beside a trainer, whose node's memory is spoken for
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 1


@contextmanager
def claim(path: Path) -> Iterator[bool]:
    """Holds the claim for the block and gives True, or gives False if a live process has it."""
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        if is_claimed(path):
            yield False
            return
        path.touch()
    released = Event()

    def keep() -> None:
        while not released.wait(TOUCH_SECONDS):
            with suppress(OSError):
                os.utime(path)

    Thread(target=keep, daemon=True).start()
    try:
        yield True
    finally:
        released.set()
        with suppress(OSError):
            path.unlink()


def is_claimed(path: Path) -> bool:
    try:
        with path.open("rb") as file:  # opening it makes an NFS client ask for its time again
            return abs(time.time() - os.fstat(file.fileno()).st_mtime) < QUIET_SECONDS
    except FileNotFoundError:
        return False


class SharedTask(ABC):
    """Work whose result is in a shared folder. Each worker process gets a copy."""

    size: int
    """The bytes that it reads."""
    most_processes: int = 1

    @abstractmethod
    def seconds(self) -> float:
        """About what it takes one core."""

    @abstractmethod
    def is_done(self) -> bool: ...

    @abstractmethod
    def attempt(self, process: int, advance: Advance) -> bool:
        """Works on it as its first, second or later process, or returns False if that place is taken."""


@dataclass(frozen=True)
class FileTask(SharedTask):
    """A task for one process, which makes one file or folder."""

    result: Path
    make: Callable[[], None]
    size: int
    bytes_a_second: float

    def seconds(self) -> float:
        return self.size / self.bytes_a_second

    def is_done(self) -> bool:
        return self.result.exists()

    def attempt(self, process: int, advance: Advance) -> bool:
        with claim(self.result.with_name(f".{self.result.name}.claim")) as is_ours:
            if is_ours and not self.is_done():
                self.make()
        return is_ours


def share(tasks: Sequence[SharedTask], activity: Activity, stage: StageListener | None) -> None:
    """Returns once every task is done, by this process, by those that it starts, or by any other."""
    pending, total = [task for task in tasks if not task.is_done()], sum(task.size for task in tasks)
    if not pending:
        return
    load = TaskLoad(sum(task.seconds() for task in pending), sum(task.most_processes for task in pending))
    if stage:
        stage.before_tasks(activity, load)
    cores = stage.workers if stage else min(MOST_WORKERS, usable_cores())
    workers = min(cores, load.most_processes, ceil(load.seconds / SECONDS_FOR_A_PROCESS))
    with _helped_by(workers - 1, pending):
        _work(pending, lambda left: stage.on_progress(total - left, total) if stage else None)


def _work(tasks: list[SharedTask], tell_left: Callable[[int], None]) -> None:
    pending, pause = dict(enumerate(tasks)), _FIRST_PAUSE_SECONDS
    left, read = sum(task.size for task in tasks), 0

    def advance(count: int) -> None:
        nonlocal read
        read += count
        tell_left(left - min(read, task.size))

    while pending:
        # Only a process that finds no task to itself joins one that another has begun.
        places = (
            (at, process)
            for process in range(max(each.most_processes for each in pending.values()))
            for at in list(pending)
        )
        for at, process in places:
            task, read = tasks[at], 0
            if task.is_done():
                left -= pending.pop(at).size
                tell_left(left)
            elif process < task.most_processes and _attempt(task, process, advance):
                pause = _FIRST_PAUSE_SECONDS
                break
        else:
            time.sleep(pause if pending else 0)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def _attempt(task: SharedTask, process: int, advance: Advance) -> bool:
    try:
        return task.attempt(process, advance)
    except (OSError, TrainingError):
        if task.is_done():  # by another, which has cleared away what this one was using
            return True
        raise


@contextmanager
def _helped_by(count: int, tasks: list[SharedTask]) -> Iterator[None]:
    """Has so many further processes work on the tasks while the block lasts."""
    if count < 1:
        yield
        return
    context, packed = multiprocessing.get_context("spawn"), pickle.dumps(tasks)
    helpers: list[BaseProcess] = [context.Process(target=_help, args=(packed,)) for _ in range(count)]
    starts = [Thread(target=helper.start) for helper in helpers]  # each waits for its process's imports
    for start in starts:
        start.start()
    try:
        yield
    finally:
        for start in starts:
            start.join()
        for helper in filter(BaseProcess.is_alive, helpers):
            helper.terminate()
        for helper in filter(BaseProcess.is_alive, helpers):
            helper.join()


def _help(packed: bytes) -> None:
    """A task that fails here is left for the first process, which meets the same error and reports it."""
    os.environ |= ONE_CORE
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # which gives up its claims
    parent = multiprocessing.parent_process()
    assert parent

    def end_with_parent() -> None:
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)

    Thread(target=end_with_parent, daemon=True).start()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
    try:
        with suppress(OSError, TrainingError, SystemExit):
            _work(pickle.loads(packed), lambda left: None)
    finally:
        os._exit(0)  # Python would wait for the ranges that are being read ahead
