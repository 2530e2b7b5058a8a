"""A pod's agent: it finds the leader, runs workers when told to, and reports how they ended.

A pod's part in the run: join the leader, run workers when it says so, and tell it how they ended.

How a member finds its leader, or learns from the volume that it need not.
"""

import asyncio
import logging
import random
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from itertools import count

import aiohttp
from yarl import URL

from kubetron.report import Cause, Report
from kubetron_trainer.launcher.agent.process import StandbyPool
from kubetron_trainer.launcher.agent.worker_group import WorkerGroup
from kubetron_trainer.launcher.config import LauncherConfig
from kubetron_trainer.launcher.connection import PeerConnection
from kubetron_trainer.launcher.protocol import (
    JOIN_PATH,
    TO_MEMBER,
    Abort,
    Dismiss,
    Done,
    End,
    Join,
    Leaving,
    Rejoin,
    Start,
    Stop,
    ToMember,
    absence,
    replaced,
)
from kubetron_trainer.launcher.roster import Roster
from kubetron_trainer.launcher.tasks import in_background, in_thread

logger = logging.getLogger(__name__)

RETRY_SECONDS = 0.1
CALLS_A_SECOND = 1000  # that a whole gang makes to its resolver and its leader
CONNECT_SECONDS = (1, 1, 1, 5)  # mostly short, since the address of a dead pod does not even refuse
ANSWER_SECONDS = 30
VOLUME_SECONDS = 2
CLOSE_SECONDS = 0.1  # the leader may be dead


class Agent:
    def __init__(self, seat: LauncherConfig, reserve: StandbyPool) -> None:
        self._seat, self._reserve, self._search = seat, reserve, LeaderDiscovery(seat)
        self._join = Join(
            identity=seat.identity, index=seat.index, node=seat.node, pod=seat.pod, started=time.time()
        )
        self._line: PeerConnection[ToMember] | None = None
        self._workers: WorkerGroup | None = None
        self._running: asyncio.Task[None] | None = None
        self._leaderless_since: float | None = None
        self._leader_said_goodbye = False
        self._idle_exit = asyncio.Event()
        self._is_leaving = False

    @property
    def report(self) -> Report:
        since = None if self._line or self._leader_said_goodbye else self._leaderless_since
        return Report(identity=self._seat.identity, absent=[] if since is None else [absence(0, since)])

    def leave(self) -> None:
        """Has the gang save and stop, and then makes `run` return."""
        self._is_leaving = True
        if self._line:
            self._line.send(Leaving())
        elif not self._workers:
            self._idle_exit.set()
        if self._workers:
            self._workers.request_stop()

    async def run(self) -> End | None:
        """Returns None if the pod must go before the run has an outcome."""
        attending = asyncio.create_task(self._attend_until_the_end())
        idle_exit = asyncio.create_task(self._idle_exit.wait())
        try:
            await asyncio.wait([attending, idle_exit], return_when=asyncio.FIRST_COMPLETED)
            return attending.result() if attending.done() else None
        finally:
            idle_exit.cancel()
            attending.cancel()
            await asyncio.wait([attending])

    async def _attend_until_the_end(self) -> End | None:
        complaints: set[str] = set()
        while not self._is_leaving:
            self._reserve.fill()
            farewell = await self._search.reason_to_end(self._leaderless_since) or await self._attend()
            if isinstance(farewell, End):
                return farewell
            if farewell.reason not in complaints and not self._is_leaving:
                complaints.add(farewell.reason)
                logger.info("%s", farewell.reason)
            if farewell.is_final or self._is_leaving:
                break
            await self._search.pause()
        return None

    async def _attend(self) -> End | Dismiss:
        """One connection."""
        try:
            async with self._search.connect() as (line, leader_address):
                self._line = line
                line.send(self._join)
                async for message in line:
                    if isinstance(message, End | Dismiss):
                        self._leaderless_since, self._leader_said_goodbye = line.last_heard, True
                        return message
                    await self._obey(message, line, leader_address)
                self._leaderless_since, self._leader_said_goodbye = line.last_heard, False
                self._amend_join(leader_fell_silent=line.fell_silent)
                how = "went silent" if line.fell_silent else "has gone"
                return Dismiss(reason=f"the leader {how}", is_final=False)
        except (aiohttp.ClientError, OSError) as error:
            return Dismiss(reason=f"waiting for the leader: {str(error) or 'no answer'}", is_final=False)
        finally:
            self._line = None
            await self._kill_workers()  # a member that is cut off must not train on

    async def _obey(self, message: ToMember, line: PeerConnection[ToMember], leader_address: str) -> None:
        match message:
            case Start() if self._is_leaving:
                line.send(Done())
            case Start():
                ranks = self._seat.ranks
                logger.info("generation %d: starting ranks %d to %d", message.generation, ranks[0], ranks[-1])
                self._amend_join(leader_fell_silent=False)
                self._workers = workers = WorkerGroup(self._seat, self._reserve, line.send)
                self._running = in_background(_run_workers(workers, message, line, leader_address))
            case Stop() if self._workers:
                self._workers.request_stop()
            case Abort() if self._workers:
                self._workers.abort(wants_sightings=message.wants_sightings)
            case Rejoin():
                await self._kill_workers()
                if self._is_leaving:
                    self._idle_exit.set()
                else:
                    self._reserve.fill()
                    line.send(self._join)

    async def _kill_workers(self) -> None:
        if self._workers and self._running:
            self._workers.abort()
            await asyncio.wait([self._running])
            await self._workers.kill()
            self._amend_join(step=self._workers.step)
        self._workers = self._running = None

    def _amend_join(self, **changes: object) -> None:
        self._join = self._join.model_copy(update=changes)


async def _run_workers(
    workers: WorkerGroup, start: Start, line: PeerConnection[ToMember], leader_address: str
) -> None:
    answer = await workers.run(start, leader_address)
    if answer.fault and answer.traceback and answer.fault.cause in (Cause.WORKER_ERROR, Cause.WORKER_KILLED):
        logger.error("%s\n%s", answer.fault, answer.traceback)
    line.send(answer)


class LeaderDiscovery:
    def __init__(self, seat: LauncherConfig) -> None:
        self._seat = seat
        self._attempts = count()
        self._posted_address: str | None = None
        self._looking = in_thread(self._look)

    async def pause(self) -> None:
        mean = RETRY_SECONDS + self._seat.members / CALLS_A_SECOND
        await asyncio.sleep(mean * random.uniform(0.5, 1.5))

    async def reason_to_end(self, leaderless_since: float | None) -> End | Dismiss | None:
        """A pod that is cut off from the volume too gives up once the operator would have."""
        patience = max(self._seat.recovery.gang_seconds, self._seat.recovery.node_loss_seconds)
        if leaderless_since is not None and time.monotonic() - leaderless_since > patience:
            return Dismiss(reason=f"no leader has answered for {patience} s", is_final=True)
        if self._looking.done():
            self._looking = in_thread(self._look)
        done, _ = await asyncio.wait([asyncio.wrap_future(self._looking)], timeout=VOLUME_SECONDS)
        return self._looking.result() if done else None

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[tuple[PeerConnection[ToMember], str]]:
        """Gives the line and the leader's address. Each has a new session, so the name is resolved again."""
        seat, (turn, is_by_address) = self._seat, divmod(next(self._attempts), 2)
        host = self._posted_address if is_by_address and self._posted_address else seat.leader_host
        url = URL.build(scheme="http", host=host, port=seat.leader_port, path=JOIN_PATH)
        patience = CONNECT_SECONDS[0 if is_by_address else turn % len(CONNECT_SECONDS)]
        timeout = aiohttp.ClientTimeout(total=ANSWER_SECONDS, connect=patience)
        async with aiohttp.ClientSession(timeout=timeout) as session:
            connection = await session.ws_connect(url)
            try:
                with PeerConnection(connection, TO_MEMBER, seat.silence_seconds) as line:
                    yield line, connection.get_extra_info("peername", [host])[0]
            finally:
                with suppress(TimeoutError):
                    await asyncio.wait_for(connection.close(), CLOSE_SECONDS)

    def _look(self) -> End | Dismiss | None:
        seat = self._seat
        roster = Roster.load(seat.run_dir)
        if roster.identity == seat.identity and seat.index != 0:
            self._posted_address = roster.leader_address
        return word_on_the_volume(seat, roster)


def word_on_the_volume(seat: LauncherConfig, roster: Roster) -> End | Dismiss | None:
    if result := seat.run_dir.read_result(seat.identity):
        return End(report=result, is_stored=True)
    if roster.has_replaced(seat.index, seat.pod):
        return replaced(seat.index)
    return None
