"""Detects a stalled rank by its deadline, and takes the workers' stacks.

Whether one rank is within the deadline of what it is doing. Only its pulse counts, never its output.

Finds out where the workers are in a stall.
"""

import asyncio
import linecache
import re
import time
from collections.abc import Callable
from typing import NamedTuple

from kubetron.recipe.schema.runtime import Recovery
from kubetron.report import Activity
from kubetron_trainer.contract import Heartbeat
from kubetron_trainer.launcher.agent.process import WorkerProcess
from kubetron_trainer.launcher.protocol import PARTING_SECONDS, RankStack

DEADLINES = {
    Activity.STARTING: ("start", "starting"),
    Activity.DOWNLOADING: ("download", "the download"),
    Activity.PREPARING_DATA: ("data", "preparing the data"),
    Activity.LOADING: ("load", "loading"),
    Activity.EVALUATING: ("evaluation", "an evaluation"),
    Activity.SAVING: ("save", "a save"),
    Activity.EXPORTING: ("export", "the export"),
}

MAX_FRAMES = 40
PATIENCE_SECONDS = 2.5  # a rank that holds the interpreter's lock never answers
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_WAITING_CALL = re.compile(r"\.(wait|synchronize|tolist|item|barrier)\(")


class RankWatchdog:
    def __init__(self, recovery: Recovery, now: float) -> None:
        self.pulse = Heartbeat(activity=Activity.STARTING)
        self.has_stepped = False
        self._recovery = recovery
        self._since = self._last_awake = now
        self._ended_at: float | None = None

    def hear(self, pulse: Heartbeat, now: float) -> None:
        self.has_stepped |= self.pulse.step is not None and pulse.step != self.pulse.step
        self.pulse, self._since = pulse, now

    def end(self, now: float) -> None:
        self._ended_at = now

    def is_overdue(self, now: float) -> bool:
        """Whether this rank gives the others no more reason to wait."""
        if self._ended_at is not None:
            return now - self._ended_at > PARTING_SECONDS
        return now - self._since > self._deadline()[0]

    def has_been_frozen_too_long(self, now: float, *, is_frozen: bool) -> bool:
        """A stopped process is not slow, so no activity's longer deadline covers it."""
        if not is_frozen:
            self._last_awake = now
        return now - self._last_awake > self._recovery.stall_seconds

    def lateness(self, now: float) -> str:
        _, subject, field = self._deadline()
        return f"{subject} has not ended in {now - self._since:.0f} s (recovery.{field})"

    def _deadline(self) -> tuple[int, str, str]:
        recovery = self._recovery
        if self.pulse.activity in DEADLINES:
            name, subject = DEADLINES[self.pulse.activity]
            return getattr(recovery.deadlines, name), subject, f"deadlines.{name}"
        subject = f"step {(self.pulse.step or 0) + 1}"
        if not self.has_stepped and recovery.deadlines.start > recovery.stall_seconds:
            return recovery.deadlines.start, subject, "deadlines.start"  # it compiles and connects
        return recovery.stall_seconds, subject, "stallSeconds"


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file.rpartition('-packages/')[2]}:{self.line} in {self.function}"

    @property
    def waits_for_others(self) -> bool:
        """In a collective, or for a device, which is how a rank waits for NCCL."""
        source = linecache.getline(self.file, self.line)
        return "/torch/distributed/" in self.file or bool(_WAITING_CALL.search(source))


async def inspect(
    workers: list[WorkerProcess], node: str, lateness: dict[int, str], read_pipes: Callable[[], None]
) -> list[RankStack]:
    async def wait_until(is_done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline and not is_done():
            await asyncio.sleep(0.02)
            read_pipes()

    async def ask(asked: list[WorkerProcess]) -> None:
        for worker in asked:
            worker.tell("inspect")
        await wait_until(lambda: all(worker.collectives for worker in asked))

    frozen = [worker for worker in workers if worker.is_frozen]
    await ask([worker for worker in workers if worker not in frozen])  # first: a thaw sets the rest going
    silent = [worker for worker in workers if not worker.dump()]
    for worker in silent:
        worker.force_stack()
    # The others may still be writing their flight recorders to a slow volume.
    await wait_until(lambda: all(w.dump() if w in silent else w.collectives for w in workers))
    await asyncio.sleep(0.1)  # a stack comes in many small writes
    sightings = [_sighting(w, node, lateness[w.rank], is_frozen=w in frozen) for w in workers]
    await ask(frozen)  # for their flight recorders
    return sightings


def _sighting(worker: WorkerProcess, node: str, lateness: str, *, is_frozen: bool) -> RankStack:
    frames = _main_thread(worker.dump())
    is_in_a_collective = bool(worker.collectives and worker.collectives.unfinished)
    return RankStack(
        rank=worker.rank,
        node=node,
        lateness=lateness,
        is_frozen=is_frozen,
        is_waiting=is_in_a_collective or (bool(frames) and frames[0].waits_for_others),
        frames=[str(frame) for frame in frames],
    )


def _main_thread(dump: str) -> list[Frame]:
    """The innermost frame first. The main thread is the oldest, and so is written last."""
    last_thread = dump.rpartition("(most recent call first):")[2]
    return [Frame(file, int(line), name) for file, line, name in _FRAME.findall(last_thread)][:MAX_FRAMES]
