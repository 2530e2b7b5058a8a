"""One generation's worker processes in one pod."""

import asyncio
import multiprocessing
import multiprocessing.forkserver
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.context import ForkServerContext, SpawnContext
from multiprocessing.process import BaseProcess

from kubetron.report import Cause, Fault
from kubetron_trainer.assignment import Assignment
from kubetron_trainer.launcher import child
from kubetron_trainer.launcher.protocol import Done, News, Start
from kubetron_trainer.launcher.seat import TRAINING_MODULE, Seat
from kubetron_trainer.launcher.verdict import root_cause

POLL_SECONDS = 0.05

type Context = SpawnContext | ForkServerContext


def process_context(seat: Seat) -> Context:
    """Importing Megatron touches CUDA, which does not survive a fork; CPU workers can share one import."""
    if seat.launch.recipe.resources.on_gpu:
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    preload = "kubetron_trainer.preload" if seat.training_module == TRAINING_MODULE else seat.training_module
    context.set_forkserver_preload([child.__name__, preload])
    multiprocessing.forkserver.ensure_running()  # it imports while the members join
    return context


@dataclass
class Worker:
    rank: int
    process: BaseProcess
    pipe: Connection
    answer: Done | None = None
    was_told_to_stop: bool = False

    def messages(self) -> Iterator[News | Done]:
        with suppress(EOFError, OSError):
            while self.pipe.poll():
                yield self.pipe.recv()


class Workers:
    def __init__(self, seat: Seat, context: Context, on_news: Callable[[News], None]) -> None:
        self._seat, self._context, self._on_news = seat, context, on_news
        self._workers: list[Worker] = []
        self._answers: list[Done] = []
        self._should_stop = self._should_abort = False

    def request_stop(self) -> None:
        """Save, then stop."""
        self._should_stop = True

    def abort(self) -> None:
        self._should_abort = True

    async def run(self, start: Start, store_host: str) -> Done:
        """Returns once all have answered, one has failed, or `abort` is called. They live until `kill`."""
        try:
            for rank in self._seat.ranks:
                if not self._should_abort:
                    await asyncio.to_thread(self._start, rank, start, store_host)
        except (OSError, EOFError) as error:
            fault = Fault(
                cause=Cause.WORKER_ERROR, message=f"cannot start a worker: {error!r}", node=self._seat.node
            )
            return Done(fault=fault)
        while True:
            is_last_look = self._should_abort
            for worker in self._workers:
                self._attend(worker)
            if cause := root_cause(self._answers, someone_is_leaving=False):
                assert cause.fault is not None
                return cause.model_copy(
                    update={"fault": cause.fault.model_copy(update={"node": self._seat.node})}
                )
            if len(self._answers) == len(self._seat.ranks):
                return Done(finished=all(answer.finished for answer in self._answers))
            if is_last_look:
                return Done()
            await asyncio.sleep(POLL_SECONDS)

    async def kill(self) -> None:
        for worker in self._workers:
            assert worker.process.pid is not None
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(worker.process.pid, signal.SIGKILL)
            worker.process.kill()  # it may be too young to have a group of its own
        for worker in self._workers:
            await asyncio.to_thread(worker.process.join)  # its GPU memory is free only then
            worker.pipe.close()
        self._workers.clear()

    def _start(self, rank: int, start: Start, store_host: str) -> None:
        seat, recipe = self._seat, self._seat.launch.recipe
        local_rank, world_size = rank - seat.ranks.start, recipe.resources.devices
        variables = {
            "RANK": rank,
            "LOCAL_RANK": local_rank,
            "WORLD_SIZE": world_size,
            "LOCAL_WORLD_SIZE": len(seat.ranks),
            "MASTER_ADDR": store_host,
            "MASTER_PORT": start.store_port,
        }
        assignment = Assignment(recipe, seat.folder, start.generation, rank, local_rank, world_size)
        ours, theirs = self._context.Pipe()
        with theirs:
            arguments = (seat.training_module, assignment, {k: str(v) for k, v in variables.items()}, theirs)
            process = self._context.Process(target=child.run, args=arguments, name=f"rank-{rank}")
            process.start()
        self._workers.append(Worker(rank, process, ours))

    def _attend(self, worker: Worker) -> None:
        if worker.answer:
            return
        exit_code = worker.process.exitcode  # before its last words are read, so that none is missed
        for message in worker.messages():
            if isinstance(message, Done):
                worker.answer = message
            else:
                self._on_news(message)
        if worker.answer is None and exit_code is not None:
            worker.answer = Done(
                fault=Fault(cause=Cause.WORKER_KILLED, message=_death(exit_code), rank=worker.rank)
            )
        if worker.answer:
            self._answers.append(worker.answer)
        elif self._should_stop and not worker.was_told_to_stop:
            worker.was_told_to_stop = True
            with suppress(OSError):
                worker.pipe.send("stop")


def _death(exit_code: int) -> str:
    if exit_code >= 0:
        return f"the worker exited with code {exit_code} before training had ended"
    hint = (
        ", as happens when the node or the container is out of memory" if exit_code == -signal.SIGKILL else ""
    )
    return f"the worker was killed by signal {-exit_code} ({signal.strsignal(-exit_code)}){hint}"
