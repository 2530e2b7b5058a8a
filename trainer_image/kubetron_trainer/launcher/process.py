"""One worker's process, as its launcher holds it."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

import psutil

from kubetron.report import Cause, Fault
from kubetron_trainer.launcher.child import STACK_SIGNAL, Collectives, Order
from kubetron_trainer.launcher.protocol import Done, News

YOUNG_SECONDS = 5


@dataclass(eq=False)
class Worker:
    rank: int
    process: BaseProcess
    pipe: Connection
    stacks: Connection
    """Where Python's fault handler writes, which needs no interpreter lock."""
    answer: Done | None = None
    collectives: Collectives | None = None
    is_listening: bool = False
    """Whether it has its handlers."""
    started: float = field(default_factory=time.monotonic)
    _dump: bytes = b""

    @property
    def pid(self) -> int:
        assert self.process.pid is not None
        return self.process.pid

    @property
    def has_died_idle(self) -> bool:
        """A young one's death would repeat, and is reported."""
        return time.monotonic() - self.started > YOUNG_SECONDS and self.process.exitcode is not None

    @property
    def is_frozen(self) -> bool:
        with suppress(psutil.Error):
            return psutil.Process(self.pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        return False

    def tell(self, order: Order) -> None:
        with suppress(OSError):
            self.pipe.send(order)

    def news(self) -> Iterator[News]:
        """Sets `answer` once the worker has ended."""
        exit_code = self.process.exitcode  # before its last words are read, so that none is missed
        dump = self.dump()  # always, or a long one would fill its pipe and block the worker
        with suppress(EOFError, OSError):
            while self.pipe.poll():
                self.is_listening = True
                match self.pipe.recv():
                    case News() as news:
                        yield news
                    case Done() as answer:
                        self.answer = answer
                    case Collectives() as collectives:
                        self.collectives = collectives
        if self.answer is None and exit_code is not None:
            fault = Fault(cause=Cause.WORKER_KILLED, message=_death(exit_code), rank=self.rank)
            self.answer = Done(fault=fault, traceback=dump)

    def force_stack(self) -> None:
        """Only for a worker that cannot answer: the handler may crash one whose other threads run Python.

        A stopped process writes it first thing as it goes on.
        """
        with suppress(ProcessLookupError):
            if self.is_listening:
                os.kill(self.pid, STACK_SIGNAL)
                os.kill(self.pid, signal.SIGCONT)

    def dump(self) -> str:
        """All that the fault handler has written."""
        while self.stacks.poll() and (more := os.read(self.stacks.fileno(), 2**16)):
            self._dump += more
        return self._dump.decode(errors="replace")

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self.process.kill()  # it may be too young to have a group of its own
        self.pipe.close()
        self.stacks.close()


def _death(exit_code: int) -> str:
    if exit_code >= 0:
        return f"the worker exited with code {exit_code} before training had ended"
    hint = (
        ", as happens when the node or the container is out of memory" if exit_code == -signal.SIGKILL else ""
    )
    return f"the worker was killed by signal {-exit_code} ({signal.strsignal(-exit_code)}){hint}"
