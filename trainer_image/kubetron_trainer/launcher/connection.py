"""One end of the connection between a member and the leader, with its heartbeats."""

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

BEAT = ""
BEAT_INTERVALS = (0.1, 0.25)  # as shares of the silence; jittered, so that thousands do not beat at once


class Socket(Protocol):
    async def receive(self) -> WSMessage: ...

    async def send_str(self, data: str) -> None: ...


class PeerConnection[Heard]:
    """Iterating gives the messages, until the other end has gone or has been silent for too long."""

    def __init__(self, socket: Socket, messages: TypeAdapter[Heard], silence_seconds: float) -> None:
        self.fell_silent = False
        self.last_heard = time.monotonic()
        self._socket, self._messages, self._silence_seconds = socket, messages, silence_seconds
        self._inbox: asyncio.Queue[Heard | None] = asyncio.Queue()
        self._outbox: asyncio.Queue[str] = asyncio.Queue()

    def __enter__(self) -> Self:
        self._tasks = [in_background(work) for work in (self._listen(), self._speak(), self._beat())]
        return self

    def __exit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()

    async def __aiter__(self) -> AsyncIterator[Heard]:
        while (message := await self._inbox.get()) is not None:
            yield message

    def send(self, message: Record) -> None:
        self._outbox.put_nowait(message.model_dump_json())

    async def _listen(self) -> None:
        with suppress(ConnectionError, ValidationError):
            while (frame := await self._socket.receive()).type is WSMsgType.TEXT:
                self.last_heard = time.monotonic()
                if frame.data != BEAT:
                    self._inbox.put_nowait(self._messages.validate_json(frame.data))
        self._inbox.put_nowait(None)

    async def _speak(self) -> None:
        with suppress(ConnectionError):
            while True:
                await self._socket.send_str(await self._outbox.get())

    async def _beat(self) -> None:
        """It adds up its own intervals, so that a pause of this process is not held against the other."""
        quiet = 0.0
        while quiet < 1 - BEAT_INTERVALS[1]:
            heard, share = self.last_heard, random.uniform(*BEAT_INTERVALS)
            await asyncio.sleep(share * self._silence_seconds)
            self._outbox.put_nowait(BEAT)
            quiet = quiet + share if heard == self.last_heard else 0
        self.fell_silent = True
        self._inbox.put_nowait(None)
