"""The trainer's worker, whose last rank is killed once, a step after a save."""

import os
import signal

from kubetron.measurements import KILLED_AT_STEP
from kubetron_trainer import worker
from kubetron_trainer.contract import Heartbeat, LauncherChannel, WorkerContext, WorkerEvent

warm_up, record_collectives = worker.warm_up, worker.record_collectives


class FatalChannel:
    """A channel to the launcher that kills its worker at the heartbeat of one step."""

    def __init__(self, channel: LauncherChannel) -> None:
        self._channel = channel

    @property
    def stop_requested(self) -> bool:
        return self._channel.stop_requested

    def send(self, event: WorkerEvent) -> None:
        self._channel.send(event)
        if isinstance(event, Heartbeat) and event.step == KILLED_AT_STEP:
            os.kill(os.getpid(), signal.SIGKILL)

    def warn(self, message: str) -> None:
        self._channel.warn(message)


def train(ctx: WorkerContext, channel: LauncherChannel) -> bool:
    is_victim = ctx.generation == 1 and ctx.rank == ctx.world_size - 1
    return worker.train(ctx, FatalChannel(channel) if is_victim else channel)
