"""The WebSocket between an agent and the leader, with the keep-alives by which a silent peer is found."""

import asyncio
import random
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Protocol, Self

from aiohttp import WSMessage, WSMsgType
from pydantic import TypeAdapter, ValidationError

from kubetron.report import Record
from kubetron_trainer.launcher.tasks import in_background

KEEP_ALIVE = ""
KEEP_ALIVE_INTERVALS = (0.1, 0.25)  # as shares of the timeout; jittered, so thousands do not send at once


class WebSocket(Protocol):
    """What aiohttp's client and server WebSockets have in common."""

    async def receive(self) -> WSMessage: ...

    async def send_str(self, data: str) -> None: ...


class PeerConnection[Incoming]:
    """One end of the connection. Iterating gives the messages, until the peer has gone or fallen silent."""

    def __init__(self, socket: WebSocket, messages: TypeAdapter[Incoming], timeout_seconds: float) -> None:
        self.fell_silent = False
        self.last_heard = time.monotonic()
        self._socket, self._messages, self._timeout_seconds = socket, messages, timeout_seconds
        self._inbox: asyncio.Queue[Incoming | None] = asyncio.Queue()
        self._outbox: asyncio.Queue[str] = asyncio.Queue()

    def __enter__(self) -> Self:
        self._tasks = [in_background(work) for work in (self._read(), self._write(), self._keep_alive())]
        return self

    def __exit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()

    async def __aiter__(self) -> AsyncIterator[Incoming]:
        while (message := await self._inbox.get()) is not None:
            yield message

    def send(self, message: Record) -> None:
        self._outbox.put_nowait(message.model_dump_json())

    async def _read(self) -> None:
        with suppress(ConnectionError, ValidationError):
            while (frame := await self._socket.receive()).type is WSMsgType.TEXT:
                self.last_heard = time.monotonic()
                if frame.data != KEEP_ALIVE:
                    self._inbox.put_nowait(self._messages.validate_json(frame.data))
        self._inbox.put_nowait(None)

    async def _write(self) -> None:
        with suppress(ConnectionError):
            while True:
                await self._socket.send_str(await self._outbox.get())

    async def _keep_alive(self) -> None:
        """Adds up its own intervals, not the clock's, so a pause of this process is not the peer's fault."""
        silent_share = 0.0
        while silent_share < 1 - KEEP_ALIVE_INTERVALS[1]:
            heard, share = self.last_heard, random.uniform(*KEEP_ALIVE_INTERVALS)
            await asyncio.sleep(share * self._timeout_seconds)
            self._outbox.put_nowait(KEEP_ALIVE)
            silent_share = silent_share + share if heard == self.last_heard else 0
        self.fell_silent = True
        self._inbox.put_nowait(None)
