"""The first code in a worker's process: it ties the worker to its launcher, then trains."""

import importlib
import os
import signal
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

from kubetron.report import Activity, Cause, Fault, Progress, SavedCheckpoint
from kubetron_trainer.assignment import Assignment, TrainingError
from kubetron_trainer.launcher.protocol import Done, News

MAX_MESSAGE_LENGTH = 1500
MAX_TRACEBACK_LENGTH = 2**16


class PipeLink:
    def __init__(self, pipe: Connection, rank: int) -> None:
        self.stop_requested = False
        self._pipe, self._rank = pipe, rank
        self._sending = threading.Lock()

    def tell(self, news: Activity | Progress | SavedCheckpoint) -> None:
        if self._rank != 0:
            return
        match news:
            case Activity():
                self.send(News(activity=news))
            case Progress():
                self.send(News(progress=news))
            case SavedCheckpoint():
                self.send(News(checkpoint=news))

    def warn(self, message: str) -> None:
        self.send(News(warning=_as_text(message)[:MAX_MESSAGE_LENGTH]))

    def send(self, message: News | Done) -> None:
        with self._sending:
            self._pipe.send(message)

    def request_stop(self, *_: object) -> None:
        self.stop_requested = True

    def listen(self) -> None:
        """The launcher only ever says "stop". If it dies, so do this worker and all that it started."""
        with suppress(EOFError, OSError):
            while True:
                self._pipe.recv()
                self.request_stop()
        os.killpg(0, signal.SIGKILL)


def run(module: str, assignment: Assignment, variables: dict[str, str], pipe: Connection) -> None:
    os.setsid()
    os.environ.update(variables)
    link = PipeLink(pipe, assignment.rank)
    signal.signal(signal.SIGTERM, link.request_stop)
    listener = threading.Thread(target=link.listen, daemon=True)
    listener.start()
    try:
        answer = Done(finished=importlib.import_module(module).train(assignment, link))
    except BaseException as error:
        answer = _failure(error, assignment.rank)
    sys.stdout.flush()
    sys.stderr.flush()
    link.send(answer)
    # Waits to be killed. If it left now, its peers' connection errors would compete with the real one.
    listener.join()


def _failure(error: BaseException, rank: int) -> Done:
    if isinstance(error, TrainingError):
        cause, message = error.cause, str(error)
    else:
        cause, message = Cause.WORKER_ERROR, traceback.format_exception_only(error)[0].strip()
    fault = Fault(cause=cause, message=_as_text(message)[:MAX_MESSAGE_LENGTH], rank=rank)
    return Done(
        fault=fault, traceback=_as_text("".join(traceback.format_exception(error)))[-MAX_TRACEBACK_LENGTH:]
    )


def _as_text(message: str) -> str:
    """File names may hold bytes that are not text, which JSON cannot carry."""
    return message.encode(errors="backslashreplace").decode()
