"""The work queue of recipes to reconcile."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterable

from kubetron.controller import logs
from kubetron.controller.kube.client import ThrottledError, WriteHeldBackError
from kubetron.controller.metrics import RECONCILES
from kubetron.recipe.launch import Owner

FIRST_RETRY_SECONDS = 0.5
MAX_RETRY_SECONDS = 30.0

type _Handler = Callable[[str], Awaitable[float | None]]

logger = logging.getLogger(__name__)


class WorkQueue:
    """A queue of keys, each with one worker at a time, and retried with back-off after an error."""

    def __init__(self, owner_of: Callable[[str], Owner | None]) -> None:
        """`owner_of` names a key in the log."""
        self._owner_of, self._is_open = owner_of, False
        self._ready: asyncio.Queue[str] = asyncio.Queue()
        self._wanted: set[str] = set()
        self._active: set[str] = set()
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._retry_seconds: dict[str, float] = {}

    def __len__(self) -> int:
        return self._ready.qsize()

    def open(self, keys: Iterable[str]) -> None:
        """Starts with those keys. Until then it takes none, since a replica may stand by for months."""
        self._is_open = True
        for key in keys:
            self.add(key)

    def add(self, key: str) -> None:
        if not self._is_open:
            return
        if timer := self._timers.pop(key, None):
            timer.cancel()
        if key not in self._wanted and key not in self._active:
            self._ready.put_nowait(key)
        self._wanted.add(key)

    def add_within(self, key: str, seconds: float) -> None:
        """Adds the key after that delay, unless it is due sooner."""
        loop, timer = asyncio.get_running_loop(), self._timers.get(key)
        if not self._is_open or (timer and timer.when() <= loop.time() + seconds):
            return
        if timer:
            timer.cancel()
        self._timers[key] = loop.call_later(seconds, self.add, key)

    async def serve(self, handler: _Handler) -> None:
        """Runs one worker. `handler` returns the seconds after which to requeue the key, or None."""
        while True:
            key = await self._ready.get()
            self._wanted.discard(key)
            self._active.add(key)
            with logs.about(self._owner_of(key)):
                delay = await self._attempt(handler, key)
            self._active.discard(key)
            if key in self._wanted:
                self._ready.put_nowait(key)
            elif delay is not None:
                self.add_within(key, delay)

    async def _attempt(self, handler: _Handler, key: str) -> float | None:
        wait = self._retry_seconds.pop(key, FIRST_RETRY_SECONDS)
        started, outcome = time.monotonic(), "ok"
        try:
            return await handler(key)
        except Exception as error:
            cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error  # of a gang's pods
            if isinstance(cause, ThrottledError):
                wait = max(wait, cause.seconds)
            if isinstance(cause, ThrottledError | WriteHeldBackError):
                logger.warning("Reconciling has to wait (%s); trying again in %.1f s", cause, wait)
            else:
                logger.exception("Reconciling failed; trying again in %.1f s", wait)
            self._retry_seconds[key], outcome = min(2 * wait, MAX_RETRY_SECONDS), "error"
            return wait
        finally:
            RECONCILES.labels(outcome).observe(time.monotonic() - started)
