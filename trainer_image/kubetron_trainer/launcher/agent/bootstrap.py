"""The first code in a worker's process: it ties the worker to its launcher, imports, waits, then trains."""

import faulthandler
import importlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import Literal

from kubetron.report import Activity, Cause, Fault, Progress, SavedCheckpoint
from kubetron_trainer.contract import Exported, Heartbeat, WorkerContext, WorkerEvent
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.launcher.protocol import Done, WorkerUpdate

MAX_MESSAGE_LENGTH = 1500
MAX_TRACEBACK_LENGTH = 2**16
STACK_SIGNAL = signal.SIGUSR2


@dataclass(frozen=True)
class Begin:
    ctx: WorkerContext
    store_host: str
    store_port: int


@dataclass(frozen=True)
class Collectives:
    """The answer to "inspect", sent after the stacks are written."""

    unfinished: int


type Order = Begin | Literal["stop", "inspect"]


class PipeChannel:
    def __init__(self, pipe: Connection, rank: int) -> None:
        self.stop_requested = False
        self.beginning: SimpleQueue[Begin] = SimpleQueue()
        self.count_unfinished: Callable[[], int] = lambda: 0
        self._pipe, self._rank = pipe, rank
        self._sending = threading.Lock()

    def send(self, event: WorkerEvent) -> None:
        match event:
            case Heartbeat():
                self.write(WorkerUpdate(pulse=event))
            case _ if self._rank != 0:
                pass
            case Activity():
                self.write(WorkerUpdate(activity=event))
            case Progress():
                self.write(WorkerUpdate(progress=event))
            case SavedCheckpoint():
                self.write(WorkerUpdate(checkpoint=event))
            case Exported():
                self.write(WorkerUpdate(export=_as_text(str(event.folder))))

    def warn(self, message: str) -> None:
        self.write(WorkerUpdate(warning=_as_text(message)[:MAX_MESSAGE_LENGTH]))

    def write(self, message: WorkerUpdate | Done | Collectives) -> None:
        with self._sending:
            self._pipe.send(message)

    def request_stop(self, *_: object) -> None:
        self.stop_requested = True

    def listen(self, stacks: Connection) -> None:
        """If the launcher dies, so do this worker and all that it started."""
        with suppress(EOFError, OSError):
            while True:
                match self._pipe.recv():
                    case Begin() as begin:
                        self.beginning.put(begin)
                    case "stop":
                        self.request_stop()
                    case "inspect":
                        faulthandler.dump_traceback(stacks.fileno())
                        # It writes to the volume, which may be what hangs.
                        threading.Thread(target=self._inspect, daemon=True).start()
        os.killpg(0, signal.SIGKILL)

    def _inspect(self) -> None:
        self.write(Collectives(self.count_unfinished()))


def run(module: str, on_gpu: bool, variables: dict[str, str], pipe: Connection, stacks: Connection) -> None:
    """`module` has `warm_up`, `train` and `record_collectives`, as kubetron_trainer.worker does."""
    os.setsid()
    os.environ.update(variables)
    rank = int(variables["RANK"])
    _name_process(f"standby-{rank}")
    channel = PipeChannel(pipe, rank)
    faulthandler.enable(stacks.fileno())  # a crash in native code then leaves a stack too
    faulthandler.register(STACK_SIGNAL, stacks.fileno())
    signal.signal(signal.SIGTERM, channel.request_stop)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    listener = threading.Thread(target=channel.listen, args=[stacks], daemon=True)
    listener.start()
    channel.send(Heartbeat(activity=Activity.STARTING))
    try:
        trainer = importlib.import_module(module)
        trainer.warm_up(on_gpu=on_gpu)
        begin = channel.beginning.get()
        _name_process(f"rank-{rank}")
        os.environ.update(MASTER_ADDR=begin.store_host, MASTER_PORT=str(begin.store_port))
        channel.count_unfinished = partial(trainer.record_collectives, begin.ctx)
        answer = Done(finished=trainer.train(begin.ctx, channel))
    except BaseException as error:
        answer = _failure(error, rank)
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    channel.write(answer)
    # Waits to be killed. If it left now, its peers' connection errors would compete with the real one.
    listener.join()


def _name_process(name: str) -> None:
    """As `top` shows it."""
    with suppress(OSError):
        Path("/proc/self/comm").write_text(name)


def _failure(error: BaseException, rank: int) -> Done:
    if isinstance(error, TrainingError):
        cause, message, is_final = error.cause, str(error), error.is_final
    else:
        cause, message, is_final = Cause.WORKER_ERROR, traceback.format_exception_only(error)[0], False
    fault = Fault(cause=cause, message=_as_text(message.strip())[:MAX_MESSAGE_LENGTH], rank=rank)
    text = _as_text("".join(traceback.format_exception(error)))
    return Done(fault=fault, is_final=is_final, traceback=text[-MAX_TRACEBACK_LENGTH:])


def _as_text(message: str) -> str:
    """File names may hold bytes that are not text, which JSON cannot carry."""
    return message.encode(errors="backslashreplace").decode()
