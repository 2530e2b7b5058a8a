"""A queue of recipes to reconcile: one at a time for each, however often asked, and again after an error."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

FIRST_RETRY_SECONDS = 0.5
MAX_RETRY_SECONDS = 30.0

type Work = Callable[[str], Awaitable[float | None]]

logger = logging.getLogger(__name__)


class WorkQueue:
    def __init__(self) -> None:
        self._ready: asyncio.Queue[str] = asyncio.Queue()
        self._wanted: set[str] = set()
        self._active: set[str] = set()
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._retry_seconds: dict[str, float] = {}

    def add(self, key: str) -> None:
        if timer := self._timers.pop(key, None):
            timer.cancel()
        if key not in self._wanted and key not in self._active:
            self._ready.put_nowait(key)
        self._wanted.add(key)

    async def serve(self, work: Work) -> None:
        """One worker. `work` returns the seconds after which it wants to run again, if it does."""
        while True:
            key = await self._ready.get()
            self._wanted.discard(key)
            self._active.add(key)
            delay = await self._attempt(work, key)
            self._active.discard(key)
            if key in self._wanted:
                self._ready.put_nowait(key)
            elif delay is not None:
                self._timers[key] = asyncio.get_running_loop().call_later(delay, self.add, key)

    async def _attempt(self, work: Work, key: str) -> float | None:
        wait = self._retry_seconds.pop(key, FIRST_RETRY_SECONDS)
        try:
            return await work(key)
        except Exception:
            logger.exception("Reconciling %s failed; trying again in %.1f s", key, wait)
            self._retry_seconds[key] = min(2 * wait, MAX_RETRY_SECONDS)
            return wait
