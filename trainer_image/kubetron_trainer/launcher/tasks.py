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
    """Starts a task. If it raises, the launcher exits: keep-alives would go on, and the gang would wait."""
    task = asyncio.create_task(work)
    task.add_done_callback(_exit_if_failed)
    return task


def in_thread[T](call: Callable[[], T]) -> Future[T]:
    """Runs a call on a thread that is not waited for at exit, since it may be stuck on a volume."""
    future: Future[T] = Future()
    Thread(target=_run_into, args=(future, call), daemon=True).start()
    return future


def from_any_thread[T](call: Callable[[T], None]) -> Callable[[T], None]:
    """Wraps a function of the current event loop, so that any thread can call it."""
    loop = asyncio.get_running_loop()

    def schedule(argument: T) -> None:
        with suppress(RuntimeError):  # the loop has ended
            loop.call_soon_threadsafe(call, argument)

    return schedule


class SerialExecutor:
    """An executor that runs calls in order on one thread, so that a slow volume delays no keep-alive."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], object]]] = SimpleQueue()
        self._current: Future[Any] | None = None
        Thread(target=self._work, daemon=True).start()

    def post[**P](self, call: Callable[P, None], *args: P.args, **kwargs: P.kwargs) -> None:
        """Queues a call whose result is not wanted. If it raises, the launcher exits."""
        self._submit(partial(call, *args, **kwargs)).add_done_callback(_exit_if_failed)

    async def run[**P, T](self, call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Queues a call, and waits for its result."""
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
            _run_into(self._current, call)


def _run_into[T](future: Future[T], call: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)


def _exit_if_failed(work: asyncio.Task[None] | Future[None]) -> None:
    if not work.cancelled() and (error := work.exception()):
        logger.critical("the launcher has failed", exc_info=error)
        os._exit(1)  # the workers see their pipes close, and end themselves
