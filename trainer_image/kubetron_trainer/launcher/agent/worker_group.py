"""One generation's worker processes in one pod."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from kubetron.report import Cause, Fault
from kubetron_trainer.contract import WorkerContext
from kubetron_trainer.launcher.agent import watchdog
from kubetron_trainer.launcher.agent.bootstrap import Begin
from kubetron_trainer.launcher.agent.process import StandbyPool, WorkerProcess
from kubetron_trainer.launcher.agent.watchdog import RankWatchdog
from kubetron_trainer.launcher.config import LauncherConfig
from kubetron_trainer.launcher.protocol import Done, Liveness, RankStack, Start, WorkerUpdate
from kubetron_trainer.launcher.root_cause import root_cause
from kubetron_trainer.launcher.tasks import in_thread

LOOK_SECONDS = 0.25
POLL_SECONDS = 0.01
DYING_SECONDS = 300


class WorkerGroup:
    def __init__(
        self, seat: LauncherConfig, reserve: StandbyPool, send: Callable[[WorkerUpdate | Liveness], None]
    ) -> None:
        self._seat, self._reserve, self._send = seat, reserve, send
        self._workers: list[WorkerProcess] = []
        self._watches = {rank: RankWatchdog(seat.recovery, time.monotonic()) for rank in seat.ranks}
        self._answers: dict[int, Done] = {}
        self._timeliness, self._judged_at = Liveness(state="onTime"), 0.0
        self._stirred = asyncio.Event()
        self._should_stop = self._should_abort = self._wants_sightings = False

    @property
    def step(self) -> int | None:
        steps = (watch.pulse.step for watch in self._watches.values())
        return max((step for step in steps if step is not None), default=None)

    def request_stop(self) -> None:
        """Save, then stop."""
        self._should_stop = True
        for worker in self._workers:
            worker.tell("stop")

    def abort(self, *, wants_sightings: bool = False) -> None:
        self._should_abort, self._wants_sightings = True, wants_sightings
        self._stirred.set()

    async def run(self, start: Start, store_host: str) -> Done:
        """Returns once all have answered, one has failed, or `abort` is called. They live until `kill`."""
        while True:
            is_last_look = self._should_abort
            try:
                if not (self._workers or is_last_look):
                    self._begin(start, store_host)
            except (OSError, EOFError) as error:
                return self._on_this_node(Done(fault=_cannot_start(error)))
            self._attend()
            if cause := root_cause(self._answers.values(), someone_is_leaving=False):
                return self._on_this_node(cause)
            if len(self._answers) == len(self._seat.ranks):
                return Done(finished=all(answer.finished for answer in self._answers.values()))
            if is_last_look:
                return Done(sightings=await self._inspect() if self._wants_sightings else [])
            self._judge_timeliness()
            await self._rest()

    async def kill(self) -> None:
        for worker in self._workers:
            worker.kill()
        for worker in self._workers:  # its GPU memory is free only once it has gone
            await asyncio.wrap_future(in_thread(partial(worker.process.join, DYING_SECONDS)))
            if worker.process.is_alive():
                raise RuntimeError(f"rank {worker.rank} cannot be killed; check its node's GPUs and mounts")
        self._workers.clear()

    def _begin(self, start: Start, store_host: str) -> None:
        seat, recipe = self._seat, self._seat.launch.recipe
        self._workers = self._reserve.take()
        for local_rank, worker in enumerate(self._workers):
            place = (worker.rank, local_rank, recipe.resources.devices)
            ctx = WorkerContext(recipe, seat.run_dir, start.generation, *place)
            worker.tell(Begin(ctx, store_host, start.store_port))
        if self._should_stop:
            self.request_stop()

    def _attend(self) -> None:
        for worker in self._unanswered():
            watch = self._watches[worker.rank]
            for news in worker.news():
                if news.pulse:
                    watch.hear(news.pulse, time.monotonic())
                if worker.rank == 0 or news.warning:
                    self._send(news)
            if worker.answer:
                self._answers[worker.rank] = worker.answer
                watch.end(time.monotonic())
            elif watch.has_stepped:  # no sooner, so that its imports do not slow this start
                self._reserve.fill()

    def _judge_timeliness(self) -> None:
        now, watches = time.monotonic(), self._watches
        if now - self._judged_at < LOOK_SECONDS:
            return
        self._judged_at = now
        frozen = [
            watches[worker.rank].has_been_frozen_too_long(now, is_frozen=worker.is_frozen)
            for worker in self._unanswered()
        ]
        is_overdue = all(watch.is_overdue(now) for watch in watches.values())
        timeliness = Liveness(state="frozen" if any(frozen) else "overdue" if is_overdue else "onTime")
        if timeliness != self._timeliness:
            self._timeliness = timeliness
            self._send(timeliness)

    async def _inspect(self) -> list[RankStack]:
        now, node = time.monotonic(), self._seat.node
        late = {rank: watch.lateness(now) for rank, watch in self._watches.items()}
        if not self._workers:
            return [RankStack(rank=rank, node=node, lateness=lateness) for rank, lateness in late.items()]
        return await watchdog.inspect(self._unanswered(), node, late, self._attend)

    async def _rest(self) -> None:
        """Until a worker speaks or dies."""
        loop = asyncio.get_running_loop()
        ends = [end for w in self._unanswered() for end in (w.pipe.fileno(), w.process.sentinel)]
        for end in ends:
            loop.add_reader(end, self._stirred.set)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._stirred.wait(), LOOK_SECONDS if ends else POLL_SECONDS)
        for end in ends:
            loop.remove_reader(end)
        self._stirred.clear()

    def _unanswered(self) -> list[WorkerProcess]:
        return [worker for worker in self._workers if worker.rank not in self._answers]

    def _on_this_node(self, failure: Done) -> Done:
        assert failure.fault is not None
        fault = failure.fault.model_copy(update={"node": self._seat.node})
        return failure.model_copy(update={"fault": fault})


def _cannot_start(error: Exception) -> Fault:
    return Fault(cause=Cause.WORKER_ERROR, message=f"cannot start a worker: {error!r}")
