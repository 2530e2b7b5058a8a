"""Runs and monitors one generation's workers in one pod."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from kubetron.report import Cause, Fault
from kubetron_trainer.contract import WorkerContext
from kubetron_trainer.launcher.agent.bootstrap import BeginTraining
from kubetron_trainer.launcher.agent.oom import OomWatch
from kubetron_trainer.launcher.agent.process import WorkerProcess
from kubetron_trainer.launcher.agent.stack_dump import collect_stacks
from kubetron_trainer.launcher.agent.stall_watchdog import RankWatchdog
from kubetron_trainer.launcher.agent.standby import StandbyPool
from kubetron_trainer.launcher.config import LauncherConfig
from kubetron_trainer.launcher.protocol import Done, Liveness, RankStack, Start, WorkerUpdate
from kubetron_trainer.launcher.root_cause import root_cause
from kubetron_trainer.launcher.tasks import in_thread

MONITOR_SECONDS = 0.25
STANDBY_POLL_SECONDS = 0.01
KILL_TIMEOUT_SECONDS = 300


class WorkerGroup:
    """One pod's workers in one generation, each with its watchdog. `send` reaches the leader."""

    def __init__(
        self,
        config: LauncherConfig,
        standby: StandbyPool,
        oom: OomWatch,
        send: Callable[[WorkerUpdate | Liveness], None],
    ) -> None:
        self._config, self._standby, self._oom, self._send = config, standby, oom, send
        self._workers: list[WorkerProcess] = []
        self._watchdogs = {rank: RankWatchdog(config.recovery, time.monotonic()) for rank in config.ranks}
        self._results: dict[int, Done] = {}
        self._liveness, self._liveness_checked_at = Liveness(state="onTime"), 0.0
        self._wake = asyncio.Event()
        self._should_stop = self._should_abort = self._should_dump_stacks = False

    @property
    def step(self) -> int | None:
        """The furthest step that any of the ranks has made."""
        steps = (watchdog.heartbeat.step for watchdog in self._watchdogs.values())
        return max((step for step in steps if step is not None), default=None)

    async def run(self, start: Start, store_host: str, key: bytes) -> Done:
        """Runs until all workers have ended, one has failed, or `abort` is called. They live until `kill`."""
        while True:
            is_aborted = self._should_abort
            try:
                if not (self._workers or is_aborted):
                    self._start_workers(start, store_host, key)
            except (OSError, EOFError) as error:
                fault = Fault(cause=Cause.WORKER_ERROR, message=f"cannot start a worker: {error!r}")
                return self._on_this_node(Done(fault=fault))
            self._read_workers()
            if failure := root_cause(self._results.values(), is_interrupted=False):
                return self._on_this_node(failure)
            if len(self._results) == len(self._config.ranks):
                return Done(finished=all(result.finished for result in self._results.values()))
            if is_aborted:
                return Done(stacks=await self._collect_stacks() if self._should_dump_stacks else [])
            self._check_liveness()
            await self._wait_for_event()

    def request_stop(self) -> None:
        """Has the workers save, and then stop."""
        self._should_stop = True
        for worker in self._workers:
            worker.send("stop")

    def abort(self, *, dump_stacks: bool = False) -> None:
        """Makes `run` return without waiting for the workers."""
        self._should_abort, self._should_dump_stacks = True, dump_stacks
        self._wake.set()

    async def kill(self) -> None:
        for worker in self._workers:
            worker.kill()
        for worker in self._workers:  # its GPU memory is free only once it has gone
            await asyncio.wrap_future(in_thread(partial(worker.process.join, KILL_TIMEOUT_SECONDS)))
            if worker.process.is_alive():
                raise RuntimeError(f"rank {worker.rank} cannot be killed; check its node's GPUs and mounts")
        self._workers.clear()

    def _start_workers(self, start: Start, store_host: str, key: bytes) -> None:
        """Starts none while the standby workers are not ready, so it is called until there are some."""
        recipe = self._config.launch.recipe
        self._workers = self._standby.take()
        for local_rank, worker in enumerate(self._workers):
            ctx = WorkerContext(
                launch=self._config.launch,
                recipe=recipe,
                run_dir=self._config.run_dir,
                generation=start.generation,
                rank=worker.rank,
                local_rank=local_rank,
                world_size=recipe.resources.devices,
                key=key,
            )
            worker.send(BeginTraining(ctx, store_host, start.store_port))
        if self._should_stop:
            self.request_stop()

    def _read_workers(self) -> None:
        for worker in self._running():
            watchdog = self._watchdogs[worker.rank]
            for update in worker.read_updates():
                if update.heartbeat:
                    watchdog.record_heartbeat(update.heartbeat, time.monotonic())
                if worker.rank == 0 or update.warning:
                    self._send(update)
            if worker.result:
                self._results[worker.rank] = worker.result
                watchdog.record_end(time.monotonic())
            elif watchdog.has_stepped:  # no sooner, so that the standby's imports do not slow this start
                self._standby.fill()

    def _check_liveness(self) -> None:
        """Asks the watchdogs, and sends the leader their answer if it has changed."""
        now = time.monotonic()
        if now - self._liveness_checked_at < MONITOR_SECONDS:
            return
        self._liveness_checked_at = now
        self._oom.poll()
        frozen = [  # a list, since every watchdog must be told
            self._watchdogs[worker.rank].has_been_frozen_too_long(now, is_frozen=worker.is_frozen)
            for worker in self._running()
        ]
        is_overdue = all(watchdog.is_overdue(now) for watchdog in self._watchdogs.values())
        liveness = Liveness(state="frozen" if any(frozen) else "overdue" if is_overdue else "onTime")
        if liveness != self._liveness:
            self._liveness = liveness
            self._send(liveness)

    async def _collect_stacks(self) -> list[RankStack]:
        now, node = time.monotonic(), self._config.node
        late = {rank: watchdog.lateness(now) for rank, watchdog in self._watchdogs.items()}
        if not self._workers:
            return [RankStack(rank=rank, node=node, lateness=lateness) for rank, lateness in late.items()]
        return await collect_stacks(self._running(), node, late, self._read_workers)

    async def _wait_for_event(self) -> None:
        """Waits until a worker sends something or dies, `abort` is called, or the next check is due."""
        loop = asyncio.get_running_loop()
        descriptors = [fd for w in self._running() for fd in (w.pipe.fileno(), w.process.sentinel)]
        for fd in descriptors:
            loop.add_reader(fd, self._wake.set)
        with suppress(TimeoutError):
            await asyncio.wait_for(
                self._wake.wait(), MONITOR_SECONDS if descriptors else STANDBY_POLL_SECONDS
            )
        for fd in descriptors:
            loop.remove_reader(fd)
        self._wake.clear()

    def _running(self) -> list[WorkerProcess]:
        return [worker for worker in self._workers if worker.rank not in self._results]

    def _on_this_node(self, failure: Done) -> Done:
        assert failure.fault is not None
        # Outside a container the cgroup is the whole machine's.
        fault = self._oom.explain(failure.fault) if self._config.is_pod else failure.fault
        fault = fault.model_copy(update={"node": self._config.node})
        return failure.model_copy(update={"fault": fault})
