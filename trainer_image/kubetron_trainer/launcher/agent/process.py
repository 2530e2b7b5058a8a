"""A worker's process, as its agent holds it. bootstrap.py has the worker's side."""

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
from kubetron_trainer.launcher.agent.bootstrap import STACK_SIGNAL, CollectiveCount, WorkerCommand
from kubetron_trainer.launcher.protocol import Done, WorkerUpdate

STARTUP_SECONDS = 5


@dataclass(eq=False)
class WorkerProcess:
    """A handle to one worker: its process, its pipes, and what has come through them."""

    rank: int
    process: BaseProcess
    pipe: Connection
    stack_pipe: Connection
    """Where Python's fault handler writes, which needs no interpreter lock."""
    result: Done | None = None
    collectives: CollectiveCount | None = None
    has_signal_handlers: bool = False
    started: float = field(default_factory=time.monotonic)
    _stack_dump: bytes = b""

    @property
    def pid(self) -> int:
        assert self.process.pid is not None
        return self.process.pid

    @property
    def has_died_on_standby(self) -> bool:
        """Whether it died while it waited. A death just after the start would repeat, so that is a fault."""
        return time.monotonic() - self.started > STARTUP_SECONDS and self.process.exitcode is not None

    @property
    def is_frozen(self) -> bool:
        """Whether a signal or a debugger has stopped it."""
        with suppress(psutil.Error):
            return psutil.Process(self.pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        return False

    def send(self, command: WorkerCommand) -> None:
        with suppress(OSError):
            self.pipe.send(command)

    def read_updates(self) -> Iterator[WorkerUpdate]:
        """Yields what the worker has sent, without waiting. Sets `result` once the worker has ended."""
        exit_code = self.process.exitcode  # before its last messages are read, so that none is missed
        dump = self.read_stack_dump()  # always, or a long one would fill its pipe and block the worker
        with suppress(EOFError, OSError):
            while self.pipe.poll():
                self.has_signal_handlers = True
                match self.pipe.recv():
                    case WorkerUpdate() as update:
                        yield update
                    case Done() as result:
                        self.result = result
                    case CollectiveCount() as collectives:
                        self.collectives = collectives
        if self.result is None and exit_code is not None:
            fault = Fault(cause=Cause.WORKER_KILLED, message=_describe_exit(exit_code), rank=self.rank)
            self.result = Done(fault=fault, traceback=dump)

    def read_stack_dump(self) -> str:
        """All that the fault handler has written so far."""
        while self.stack_pipe.poll() and (more := os.read(self.stack_pipe.fileno(), 2**16)):
            self._stack_dump += more
        return self._stack_dump.decode(errors="replace")

    def force_stack_dump(self) -> None:
        """Has the worker dump its stacks by a signal. A stopped process does so first thing as it goes on.

        Only for a worker that cannot reply: the handler may crash one whose other threads run Python.
        """
        with suppress(ProcessLookupError):
            if self.has_signal_handlers:
                os.kill(self.pid, STACK_SIGNAL)
                os.kill(self.pid, signal.SIGCONT)

    def kill(self) -> None:
        """Kills the worker and all that it has started."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self.process.kill()  # it may not have a group of its own yet
        self.pipe.close()
        self.stack_pipe.close()


def _describe_exit(exit_code: int) -> str:
    if exit_code >= 0:
        return f"the worker exited with code {exit_code} before training had ended"
    message = f"the worker was killed by signal {-exit_code} ({signal.strsignal(-exit_code)})"
    if exit_code == -signal.SIGKILL:
        return f"{message}, as happens when the node or the container is out of memory"
    return message
