"""Collects the stacks of a pod's workers in a stall, and finds which of them wait for other ranks."""

import asyncio
import linecache
import re
import time
from collections.abc import Callable
from typing import NamedTuple

from kubetron_trainer.launcher.agent.process import WorkerProcess
from kubetron_trainer.launcher.protocol import RankStack

MAX_FRAMES = 40
REPLY_SECONDS = 2.5  # a rank that holds the interpreter's lock never replies
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_WAITING_CALL = re.compile(r"\.(wait|synchronize|tolist|item|barrier)\(")


async def collect_stacks(
    workers: list[WorkerProcess], node: str, lateness: dict[int, str], read_pipes: Callable[[], None]
) -> list[RankStack]:
    """Asks each worker for its stack and its flight recorder, and signals those that do not reply."""

    async def wait_until(is_done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + REPLY_SECONDS
        while time.monotonic() < deadline and not is_done():
            await asyncio.sleep(0.02)
            read_pipes()

    async def ask(asked: list[WorkerProcess]) -> None:
        for worker in asked:
            worker.send("inspect")
        await wait_until(lambda: all(worker.collectives for worker in asked))

    frozen = [worker for worker in workers if worker.is_frozen]
    await ask([worker for worker in workers if worker not in frozen])  # first: a thaw sets the rest going
    silent = [worker for worker in workers if not worker.read_stack_dump()]
    for worker in silent:
        worker.force_stack_dump()
    # The others may still be writing their flight recorders to a slow volume.
    await wait_until(lambda: all(w.read_stack_dump() if w in silent else w.collectives for w in workers))
    await asyncio.sleep(0.1)  # a stack comes in many small writes
    stacks = [_rank_stack(w, node, lateness[w.rank], is_frozen=w in frozen) for w in workers]
    await ask(frozen)  # for their flight recorders
    return stacks


class _Frame(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file.rpartition('-packages/')[2]}:{self.line} in {self.function}"

    @property
    def waits_for_others(self) -> bool:
        """Whether it is in a collective, or waits for a device, which is how a rank waits for NCCL."""
        source = linecache.getline(self.file, self.line)
        return "/torch/distributed/" in self.file or bool(_WAITING_CALL.search(source))


def _rank_stack(worker: WorkerProcess, node: str, lateness: str, *, is_frozen: bool) -> RankStack:
    frames = _main_thread(worker.read_stack_dump())
    is_in_a_collective = bool(worker.collectives and worker.collectives.unfinished)
    return RankStack(
        rank=worker.rank,
        node=node,
        lateness=lateness,
        is_frozen=is_frozen,
        is_waiting=is_in_a_collective or (bool(frames) and frames[0].waits_for_others),
        frames=[str(frame) for frame in frames],
    )


def _main_thread(dump: str) -> list[_Frame]:
    """The main thread's frames, the innermost first. It is the oldest thread, and so is written last."""
    last_thread = dump.rpartition("(most recent call first):")[2]
    return [_Frame(file, int(line), name) for file, line, name in _FRAME.findall(last_thread)][:MAX_FRAMES]
