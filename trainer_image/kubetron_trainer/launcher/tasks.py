"""Work in the background that cannot fail unnoticed, and that never holds up the launcher's exit."""

import asyncio
import logging
import os
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import Any

logger = logging.getLogger(__name__)


def in_background(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """If it raises, the launcher exits: otherwise heartbeats would go on, and the gang would wait."""
    task = asyncio.create_task(work)
    task.add_done_callback(_exit_if_failed)
    return task


def in_thread[T](call: Callable[[], T]) -> Future[T]:
    """Unlike an executor's, the thread is not waited for at exit: it may be stuck on a volume."""
    future: Future[T] = Future()
    Thread(target=_fulfil, args=(future, call), daemon=True).start()
    return future


class SerialExecutor:
    """Runs calls in order, on a thread of its own, so that a slow volume delays no heartbeat."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], object]]] = SimpleQueue()
        self._current: Future[Any] | None = None
        Thread(target=self._work, daemon=True).start()

    def post[**P](self, call: Callable[P, None], *args: P.args, **kwargs: P.kwargs) -> None:
        """If it raises, the launcher exits."""
        self._submit(partial(call, *args, **kwargs)).add_done_callback(_exit_if_failed)

    async def ask[**P, T](self, call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await asyncio.wrap_future(self._submit(partial(call, *args, **kwargs)))

    async def wait_until_stuck(self, seconds: int) -> None:
        """Returns once one call has lasted that long. A pause of the whole process counts as a second."""
        waited = 0
        while waited < seconds:
            call = self._current
            await asyncio.sleep(1)
            waited = waited + 1 if call and not call.done() else 0

    def _submit[T](self, call: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((future, call))
        return future

    def _work(self) -> None:
        while True:
            self._current, call = self._calls.get()
            _fulfil(self._current, call)


def from_any_thread[T](call: Callable[[T], None]) -> Callable[[T], None]:
    """Wraps a function that must run in the current event loop."""
    loop = asyncio.get_running_loop()

    def schedule(argument: T) -> None:
        with suppress(RuntimeError):  # the loop has ended
            loop.call_soon_threadsafe(call, argument)

    return schedule


def _fulfil[T](future: Future[T], call: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)


def _exit_if_failed(work: asyncio.Task[None] | Future[None]) -> None:
    if not work.cancelled() and (error := work.exception()):
        logger.critical("the launcher has failed", exc_info=error)
        os._exit(1)  # the workers see their pipes close, and end themselves
