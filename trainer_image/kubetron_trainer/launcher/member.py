"""A pod's part in the run: join the leader, run workers when it says so, and tell it how they ended."""

import asyncio
import logging
import random
import time
from collections.abc import Callable
from contextlib import suppress

import aiohttp
from yarl import URL

from kubetron.report import Cause
from kubetron_trainer.launcher.folder import read_result
from kubetron_trainer.launcher.protocol import (
    JOIN_PATH,
    TO_MEMBER,
    Abort,
    Dismiss,
    End,
    Join,
    Leaving,
    Rejoin,
    Start,
    ToLeader,
    ToMember,
)
from kubetron_trainer.launcher.seat import Seat
from kubetron_trainer.launcher.tasks import in_background
from kubetron_trainer.launcher.workers import Workers, process_context

CONNECT_SECONDS = 5
RETRY_SECONDS = (0.2, 1.0)  # both jittered, so that thousands of members do not call at once
HEARTBEAT_SECONDS = (30.0, 40.0)  # aiohttp then waits half as long for the answer

logger = logging.getLogger(__name__)


class Member:
    def __init__(self, seat: Seat, is_leader_stale: Callable[[], bool] = lambda: False) -> None:
        self._seat, self._is_leader_stale = seat, is_leader_stale
        self._context = process_context(seat)
        self._join = Join(identity=seat.identity, index=seat.index, node=seat.node, started=time.time())
        self._outbox: asyncio.Queue[ToLeader] = asyncio.Queue()
        self._workers: Workers | None = None
        self._running: asyncio.Task[None] | None = None
        self._idle_exit = asyncio.Event()
        self._is_leaving = False

    def leave(self) -> None:
        """Has the gang save and stop, and then makes `run` return."""
        self._is_leaving = True
        if self._workers:
            self._outbox.put_nowait(Leaving())
            self._workers.request_stop()
        else:
            self._idle_exit.set()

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
        seat, last_complaint = self._seat, ""
        while not self._is_leaving:
            if result := read_result(seat.folder, seat.identity):
                return End(report=result, is_stored=True)
            try:
                farewell = await self._attend()
            except (aiohttp.ClientError, OSError) as error:
                farewell = Dismiss(reason=f"waiting for the leader: {error}", is_final=False)
            if isinstance(farewell, End):
                return farewell
            if farewell and farewell.reason != last_complaint:
                logger.info("%s", last_complaint := farewell.reason)
            if (farewell and farewell.is_final) or self._is_leader_stale():
                break
            await asyncio.sleep(0 if self._is_leaving else random.uniform(*RETRY_SECONDS))
        return None

    async def _attend(self) -> End | Dismiss | None:
        """One connection. Each has a new session, so the leader's name is resolved again."""
        url = URL.build(
            scheme="http", host=self._seat.leader_host, port=self._seat.leader_port, path=JOIN_PATH
        )
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=CONNECT_SECONDS)) as session,
            session.ws_connect(url, heartbeat=random.uniform(*HEARTBEAT_SECONDS)) as connection,
        ):
            leader_address = connection.get_extra_info("peername", [self._seat.leader_host])[0]
            self._outbox = asyncio.Queue()
            self._outbox.put_nowait(self._join)
            delivery = in_background(self._deliver(connection))
            try:
                async for frame in connection:
                    if frame.type is not aiohttp.WSMsgType.TEXT:
                        break
                    message = TO_MEMBER.validate_json(frame.data)
                    if isinstance(message, End | Dismiss):
                        return message
                    await self._obey(message, leader_address)
            finally:
                await self._kill_workers()  # a member that is cut off must not train on
                delivery.cancel()
        return None

    async def _deliver(self, connection: aiohttp.ClientWebSocketResponse[bool]) -> None:
        with suppress(ConnectionError):
            while True:
                await connection.send_str((await self._outbox.get()).model_dump_json())

    async def _obey(self, message: ToMember, leader_address: str) -> None:
        match message:
            case Start():
                ranks = self._seat.ranks
                logger.info("generation %d: starting ranks %d to %d", message.generation, ranks[0], ranks[-1])
                self._workers = Workers(self._seat, self._context, self._outbox.put_nowait)
                self._running = in_background(self._run_workers(self._workers, message, leader_address))
            case Abort() if self._workers:
                self._workers.abort()
            case Rejoin():
                await self._kill_workers()
                if self._is_leaving:
                    self._idle_exit.set()
                else:
                    self._outbox.put_nowait(self._join)

    async def _run_workers(self, workers: Workers, start: Start, leader_address: str) -> None:
        answer = await workers.run(start, leader_address)
        if answer.fault and answer.fault.cause is Cause.WORKER_ERROR:
            logger.error("%s\n%s", answer.fault, answer.traceback)
        self._outbox.put_nowait(answer)

    async def _kill_workers(self) -> None:
        if self._workers and self._running:
            self._workers.abort()
            await asyncio.wait([self._running])
            await self._workers.kill()
        self._workers = self._running = None
