"""The first code in a worker's process: it ties the worker to its launcher, imports, waits, then trains.

A spawned worker imports this module before it has its signal handlers, so it imports little.
"""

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
from kubetron_trainer.contract import Continued, Exported, Heartbeat, WorkerContext, WorkerEvent
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.launcher.protocol import Done, WorkerUpdate
from kubetron_trainer.open_files import allow_many_open_files

MAX_MESSAGE_LENGTH = 1500
MAX_TRACEBACK_LENGTH = 2**16
STACK_SIGNAL = signal.SIGUSR2


@dataclass(frozen=True)
class BeginTraining:
    """The command that turns a standby worker into a rank of a generation."""

    ctx: WorkerContext
    store_host: str
    store_port: int


@dataclass(frozen=True)
class CollectiveCount:
    """A worker's reply to "inspect", sent after its stacks and its flight recorder are written."""

    unfinished: int


type WorkerCommand = BeginTraining | Literal["stop", "inspect"]
type WorkerMessage = WorkerUpdate | Done | CollectiveCount


def run(module: str, on_gpu: bool, variables: dict[str, str], pipe: Connection, stacks: Connection) -> None:
    """A worker's entry point. `module` has `warm_up`, `train` and `record_collectives`, as worker.py has."""
    os.setsid()
    allow_many_open_files()  # rank 0's store takes a connection from every rank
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
        begin = channel.begin_commands.get()
        _name_process(f"rank-{rank}")
        os.environ.update(MASTER_ADDR=begin.store_host, MASTER_PORT=str(begin.store_port))
        channel.count_unfinished = partial(trainer.record_collectives, begin.ctx)
        result = Done(finished=trainer.train(begin.ctx, channel))
    except BaseException as error:
        result = _failure(error, rank)
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    channel.write(result)
    # Waits to be killed. If it left now, its peers' connection errors would compete with the real one.
    listener.join()


class PipeChannel:
    """A worker's end of the pipe to its agent: the `LauncherChannel` that the trainer is given."""

    def __init__(self, pipe: Connection, rank: int) -> None:
        self.stop_requested = False
        self.begin_commands: SimpleQueue[BeginTraining] = SimpleQueue()
        self.count_unfinished: Callable[[], int] = lambda: 0
        self._pipe, self._rank = pipe, rank
        self._write_lock = threading.Lock()

    def send(self, event: WorkerEvent) -> None:
        match event:
            case Heartbeat():
                self.write(WorkerUpdate(heartbeat=event))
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
            case Continued():
                self.write(WorkerUpdate(continuation=event.description[:MAX_MESSAGE_LENGTH]))

    def warn(self, message: str) -> None:
        self.write(WorkerUpdate(warning=_as_text(message)[:MAX_MESSAGE_LENGTH]))

    def write(self, message: WorkerMessage) -> None:
        """Sends a message, unless the agent has gone, in which case `listen` ends this process."""
        with self._write_lock, suppress(ConnectionError):
            self._pipe.send(message)

    def request_stop(self, *_: object) -> None:
        self.stop_requested = True

    def listen(self, stacks: Connection) -> None:
        """Handles the agent's commands. If the launcher dies, so do this worker and all that it started."""
        with suppress(EOFError, OSError):
            while True:
                match self._pipe.recv():
                    case BeginTraining() as begin:
                        self.begin_commands.put(begin)
                    case "stop":
                        self.request_stop()
                    case "inspect":
                        faulthandler.dump_traceback(stacks.fileno())
                        # It writes to the volume, which may be what hangs.
                        threading.Thread(target=self._inspect, daemon=True).start()
        os.killpg(0, signal.SIGKILL)

    def _inspect(self) -> None:
        self.write(CollectiveCount(self.count_unfinished()))


def _name_process(name: str) -> None:
    """Sets the name that `top` shows."""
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
    """Escapes the bytes of a file name that are not text, which JSON cannot carry."""
    return message.encode(errors="backslashreplace").decode()
