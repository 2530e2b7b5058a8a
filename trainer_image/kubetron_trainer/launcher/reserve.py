"""The next set of workers, started ahead so that a restart waits for no import."""

import multiprocessing
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import signal
import sys
from concurrent.futures import Future
from multiprocessing.context import ForkServerContext, SpawnContext

from kubetron.recipe.pod_contract import WORKERS_VARIABLE
from kubetron_trainer.launcher import child
from kubetron_trainer.launcher.process import Worker
from kubetron_trainer.launcher.seat import TRAINING_MODULE, Seat
from kubetron_trainer.launcher.tasks import in_thread

STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT}


class Reserve:
    def __init__(self, seat: Seat) -> None:
        self._seat = seat
        self._next: Future[list[Worker]] | None = None
        _start_resource_tracker()  # first, as it unblocks the signals
        # Slurm signals every process of a job. The fork server inherits this mask, and so lives on.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        self._context = _context(seat)
        signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def fill(self) -> None:
        if self._next is None:
            self._next = in_thread(self._start_all)

    def take(self) -> list[Worker]:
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

    def _start_all(self) -> list[Worker]:
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # a worker unblocks them once it has handlers
        return [self._start(rank) for rank in self._seat.ranks]

    def _start(self, rank: int) -> Worker:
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
            process = self._context.Process(target=child.run, args=arguments)
            process.start()
        return Worker(rank, process, ours, stacks)


def _start_resource_tracker() -> None:
    """Workers always end by being killed, so the semaphores that it then clears away are no leak."""
    sys.warnoptions.append("ignore:resource_tracker")  # which it is started with
    multiprocessing.resource_tracker.ensure_running()
    sys.warnoptions.pop()


def _context(seat: Seat) -> SpawnContext | ForkServerContext:
    """Importing Megatron touches CUDA, which does not survive a fork; CPU workers can share one import."""
    if seat.launch.recipe.resources.on_gpu or os.environ.get(WORKERS_VARIABLE) == "spawn":
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    preload = "kubetron_trainer.preload" if seat.training_module == TRAINING_MODULE else seat.training_module
    context.set_forkserver_preload([preload, child.__name__])
    multiprocessing.forkserver.ensure_running()  # it imports while the members join
    return context
