"""Takes writes to the run's volume off the training thread."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import Semaphore

BACKLOG = 1000  # a volume that is further behind does hold up training


class Scribe:
    """Runs tasks at once and in order. After one has failed it runs no more, and so leaves no gap."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "scribe")
        self._room = Semaphore(BACKLOG)
        self._failure: BaseException | None = None

    def submit(self, task: Callable[[], None]) -> None:
        self._room.acquire()
        self._thread.submit(self._run, task)

    def wait(self) -> None:
        """For all that has been submitted."""
        self._thread.submit(lambda: None).result()

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def _run(self, task: Callable[[], None]) -> None:
        try:
            if not self._failure:
                task()
        except BaseException as failure:
            self._failure = failure
        finally:
            self._room.release()
