"""A worker's process, and the standby set that is started ahead of a restart.

One worker's process, as its launcher holds it.

The next set of workers, started ahead so that a restart waits for no import.
"""

import multiprocessing
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import signal
import sys
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from multiprocessing.context import ForkServerContext, SpawnContext
from multiprocessing.process import BaseProcess

import psutil

from kubetron.recipe.pod_contract import WORKERS_VARIABLE
from kubetron.report import Cause, Fault
from kubetron_trainer.launcher.agent import bootstrap
from kubetron_trainer.launcher.agent.bootstrap import STACK_SIGNAL, Collectives, Order
from kubetron_trainer.launcher.config import TRAINING_MODULE, LauncherConfig
from kubetron_trainer.launcher.protocol import Done, WorkerUpdate
from kubetron_trainer.launcher.tasks import in_thread

YOUNG_SECONDS = 5

STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT}


@dataclass(eq=False)
class WorkerProcess:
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

    def news(self) -> Iterator[WorkerUpdate]:
        """Sets `answer` once the worker has ended."""
        exit_code = self.process.exitcode  # before its last words are read, so that none is missed
        dump = self.dump()  # always, or a long one would fill its pipe and block the worker
        with suppress(EOFError, OSError):
            while self.pipe.poll():
                self.is_listening = True
                match self.pipe.recv():
                    case WorkerUpdate() as news:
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


class StandbyPool:
    def __init__(self, seat: LauncherConfig) -> None:
        self._seat = seat
        self._next: Future[list[WorkerProcess]] | None = None
        _start_resource_tracker()  # first, as it unblocks the signals
        # Slurm signals every process of a job. The fork server inherits this mask, and so lives on.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        self._context = _context(seat)
        signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def fill(self) -> None:
        if self._next is None:
            self._next = in_thread(self._start_all)

    def take(self) -> list[WorkerProcess]:
        """Empty until all have started. Raises OSError or EOFError if one cannot be."""
        self.fill()
        assert self._next is not None
        if not self._next.done():
            return []
        started, self._next = self._next, None
        workers = started.result()
        if any(worker.has_died_idle for worker in workers):  # which is no fault of the next generation
            for worker in workers:
                worker.kill()
            return []
        return workers

    def _start_all(self) -> list[WorkerProcess]:
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # a worker unblocks them once it has handlers
        return [self._start(rank) for rank in self._seat.ranks]

    def _start(self, rank: int) -> WorkerProcess:
        seat, resources = self._seat, self._seat.launch.recipe.resources
        variables = {
            "RANK": str(rank),
            "LOCAL_RANK": str(rank - seat.ranks.start),
            "WORLD_SIZE": str(resources.devices),
            "LOCAL_WORLD_SIZE": str(len(seat.ranks)),
        }
        ours, theirs = self._context.Pipe()
        stacks, their_stacks = self._context.Pipe(duplex=False)
        with theirs, their_stacks:
            arguments = (seat.training_module, resources.on_gpu, variables, theirs, their_stacks)
            process = self._context.Process(target=bootstrap.run, args=arguments)
            process.start()
        return WorkerProcess(rank, process, ours, stacks)


def _start_resource_tracker() -> None:
    """Workers always end by being killed, so the semaphores that it then clears away are no leak."""
    sys.warnoptions.append("ignore:resource_tracker")  # which it is started with
    multiprocessing.resource_tracker.ensure_running()
    sys.warnoptions.pop()


def _context(seat: LauncherConfig) -> SpawnContext | ForkServerContext:
    """Importing Megatron touches CUDA, which does not survive a fork; CPU workers can share one import."""
    if seat.launch.recipe.resources.on_gpu or os.environ.get(WORKERS_VARIABLE) == "spawn":
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    preload = "kubetron_trainer.preload" if seat.training_module == TRAINING_MODULE else seat.training_module
    context.set_forkserver_preload([preload, bootstrap.__name__])
    multiprocessing.forkserver.ensure_running()  # it imports while the members join
    return context
