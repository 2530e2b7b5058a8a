"""Reads what Python's fault handler wrote of a stalled worker."""

import linecache
import re
from typing import NamedTuple

from kubetron_trainer.launcher.process import Worker
from kubetron_trainer.launcher.protocol import Sighting

MAX_FRAMES = 40
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_WAITING_CALL = re.compile(r"\.(wait|synchronize|tolist|item|barrier)\(")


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


def sighting(worker: Worker, node: str, lateness: str, *, is_frozen: bool) -> Sighting:
    frames = _main_thread(worker.dump())
    is_in_a_collective = bool(worker.collectives and worker.collectives.unfinished)
    return Sighting(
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
