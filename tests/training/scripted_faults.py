"""The real trainer, for real launchers, with faults in rank 1. `SCRIPT` has one for each generation."""

import json
import os
import signal
import time
from unittest.mock import patch

from kubetron_trainer import worker
from kubetron_trainer.worker import record_collectives, warm_up

__all__ = ["record_collectives", "train", "warm_up"]


def spin_and_log():
    while True:
        print("still here", flush=True)
        time.sleep(0.2)


def evict():
    os.kill(int(os.environ["LAUNCHER"]), signal.SIGTERM)
    os.killpg(0, signal.SIGTERM)


FAULTS = {
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP) or time.sleep(600),
    "spin": spin_and_log,
    "evict": evict,
}


def train(ctx, channel):
    from kubetron_trainer.training.engine import Engine

    fault, step_once = json.loads(os.environ["SCRIPT"]).get(str(ctx.generation)), Engine.train

    def faulty(engine, step, batch):
        if fault and (ctx.rank, step) == (1, fault["step"]):
            FAULTS[fault["kind"]]()
        return step_once(engine, step, batch)

    patch.object(Engine, "train", faulty).start()
    return worker.train(ctx, channel)
