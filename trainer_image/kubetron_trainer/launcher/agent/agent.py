"""A pod's agent: it joins the leader, runs workers when told to, and reports how they ended."""

import asyncio
import logging
import time

import aiohttp

from kubetron.report import Cause, Report
from kubetron_trainer.launcher.agent.discovery import LeaderDiscovery, ProvenLeader
from kubetron_trainer.launcher.agent.oom import OomWatch
from kubetron_trainer.launcher.agent.standby import StandbyPool
from kubetron_trainer.launcher.agent.worker_group import WorkerGroup
from kubetron_trainer.launcher.config import LauncherConfig
from kubetron_trainer.launcher.connection import PeerConnection
from kubetron_trainer.launcher.protocol import (
    Abort,
    Dismiss,
    Done,
    End,
    Join,
    Leaving,
    Rejoin,
    Start,
    Stop,
    ToAgent,
    absence,
)
from kubetron_trainer.launcher.run_key import RunKey
from kubetron_trainer.launcher.tasks import in_background

logger = logging.getLogger(__name__)


class Agent:
    """The supervisor of one pod's workers. They run only while it is connected to the leader."""

    def __init__(self, config: LauncherConfig, standby: StandbyPool, key: RunKey | None = None) -> None:
        """The leader's own agent is given the key. A follower reads it from the run's folder."""
        self._config, self._standby, self._discovery = config, standby, LeaderDiscovery(config, key)
        self._join = Join(
            identity=config.identity,
            index=config.index,
            node=config.node,
            pod_uid=config.pod_uid,
            started=time.time(),
        )
        self._oom = OomWatch()
        self._connection: PeerConnection[ToAgent] | None = None
        self._workers: WorkerGroup | None = None
        self._workers_task: asyncio.Task[None] | None = None
        self._leaderless_since: float | None = None
        self._leader_left_cleanly = False
        self._exit_now = asyncio.Event()
        self._is_leaving = False

    @property
    def report(self) -> Report:
        """A follower's report, which says only whether the leader is absent."""
        since = None if self._connection or self._leader_left_cleanly else self._leaderless_since
        return Report(identity=self._config.identity, absent=[] if since is None else [absence(0, since)])

    def leave(self) -> None:
        """Has the gang save and stop, and then makes `run` return."""
        self._is_leaving = True
        if self._connection:
            self._connection.send(Leaving())
        elif not self._workers:
            self._exit_now.set()
        if self._workers:
            self._workers.request_stop()

    async def run(self) -> End | None:
        """Takes part in the run until it has an outcome. Returns None if the pod must exit before that."""
        connecting = asyncio.create_task(self._reconnect_until_the_end())
        exit_now = asyncio.create_task(self._exit_now.wait())
        try:
            await asyncio.wait([connecting, exit_now], return_when=asyncio.FIRST_COMPLETED)
            return connecting.result() if connecting.done() else None
        finally:
            exit_now.cancel()
            connecting.cancel()
            await asyncio.wait([connecting])

    async def _reconnect_until_the_end(self) -> End | None:
        logged: set[str] = set()
        while not self._is_leaving:
            self._standby.fill()
            last = await self._discovery.reason_to_exit(self._leaderless_since) or await self._follow_leader()
            if isinstance(last, End):
                return last
            if last.reason not in logged and not self._is_leaving:
                logged.add(last.reason)
                logger.info("%s", last.reason)
            if last.is_final or self._is_leaving:
                break
            await self._discovery.back_off()
        return None

    async def _follow_leader(self) -> End | Dismiss:
        """Connects once, and handles the leader's messages until the connection ends."""
        try:
            async with self._discovery.connect() as leader:
                self._connection = connection = leader.connection
                connection.send(self._join)
                async for message in connection:
                    if isinstance(message, End | Dismiss):
                        self._leaderless_since, self._leader_left_cleanly = connection.last_heard, True
                        return message
                    await self._handle(message, leader)
                self._leaderless_since, self._leader_left_cleanly = connection.last_heard, False
                self._update_join(leader_fell_silent=connection.fell_silent)
                how = "went silent" if connection.fell_silent else "has gone"
                return Dismiss(reason=f"pod 0 {how}", is_final=False)
        except (aiohttp.ClientError, OSError) as error:
            return Dismiss(reason=f"waiting for pod 0: {str(error) or 'no answer'}", is_final=False)
        finally:
            self._connection = None
            await self._kill_workers()  # a pod that is cut off must not train on

    async def _handle(self, message: ToAgent, leader: ProvenLeader) -> None:
        connection = leader.connection
        match message:
            case Start() if self._is_leaving:
                connection.send(Done())
            case Start():
                ranks = self._config.ranks
                logger.info("generation %d: starting ranks %d to %d", message.generation, ranks[0], ranks[-1])
                self._update_join(leader_fell_silent=False)
                self._workers = workers = WorkerGroup(self._config, self._standby, self._oom, connection.send)
                self._workers_task = in_background(_run_workers(workers, message, leader))
            case Stop() if self._workers:
                self._workers.request_stop()
            case Abort() if self._workers:
                self._workers.abort(dump_stacks=message.dump_stacks)
            case Rejoin():
                await self._kill_workers()
                if self._is_leaving:
                    self._exit_now.set()
                else:
                    self._standby.fill()
                    connection.send(self._join)

    async def _kill_workers(self) -> None:
        if self._workers and self._workers_task:
            self._workers.abort()
            await asyncio.wait([self._workers_task])
            await self._workers.kill()
            self._update_join(step=self._workers.step)
        self._workers = self._workers_task = None

    def _update_join(self, **changes: object) -> None:
        self._join = self._join.model_copy(update=changes)


async def _run_workers(workers: WorkerGroup, start: Start, leader: ProvenLeader) -> None:
    result = await workers.run(start, leader.address, leader.key.for_generation(start.generation))
    if result.fault and result.traceback and result.fault.cause in (Cause.WORKER_ERROR, Cause.WORKER_KILLED):
        logger.error("%s\n%s", result.fault, result.traceback)
    leader.connection.send(result)
