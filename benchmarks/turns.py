"""Times training loops that run in processes of their own, and take turns at the device."""

import multiprocessing
import os
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

from kubetron.recipe.launch import Launch
from kubetron.recipe.merge import merge
from kubetron.recipe.resolve import find_basis, resolve
from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer import worker
from kubetron_trainer.contract import WorkerContext
from kubetron_trainer.launcher.agent.bootstrap import PipeChannel
from kubetron_trainer.launcher.protocol import WorkerUpdate
from kubetron_trainer.storage.run_dir import RunDir

WARM_UP_STEPS = 4
ONE_RANK_WITHOUT_END = {
    "resources": {"nodes": 1, "devicesPerNode": 1},
    "training": {"steps": 100_000},
    "schedule": {"type": "constant", "warmupSteps": 0},
    "data": {"format": "mock"},
    "evaluation": {"everySteps": 0},
    "logging": {"everySteps": 1, "tensorboard": True},  # the defaults, whatever a preset says
    "checkpoint": {"everySteps": 0, "everyMinutes": 0},
}


def recipe_of(spec: dict[str, object]) -> Recipe:
    spec = merge(ONE_RANK_WITHOUT_END, spec)
    return resolve(spec, find_basis(spec, {}), folder="benchmark")


@dataclass
class Clock:
    """A loop calls `tick` once a step, always at the same place, so a turn holds all that its steps do."""

    pipe: Connection
    on_gpu: bool
    steps_left: int = WARM_UP_STEPS + 1
    started: tuple[float, float] = (0, 0)

    def tick(self, losses: Callable[[], dict[int, float]] = dict) -> None:
        """`losses` gives those of the steps so far. It is called off the clock."""
        self.steps_left -= 1
        if self.steps_left:
            return
        if self.on_gpu:
            import torch

            torch.cuda.synchronize()
        wall, processor = time.perf_counter() - self.started[0], time.process_time() - self.started[1]
        self.pipe.send((wall, processor, losses()))
        self.steps_left = self.pipe.recv()
        self.started = time.perf_counter(), time.process_time()


type TrainingLoop = Callable[[WorkerContext, Clock], None]


@dataclass
class Side:
    """The times are seconds a step, one for each turn."""

    pipe: Connection
    log: Path
    wall: list[float] = field(default_factory=list)
    processor: list[float] = field(default_factory=list)
    losses: dict[int, float] = field(default_factory=dict)

    def take_turn(self, steps: int) -> None:
        self.pipe.send(steps)
        wall, processor = self.wait()
        self.wall.append(wall / steps)
        self.processor.append(processor / steps)

    def wait(self) -> tuple[float, float]:
        try:
            while isinstance(message := self.pipe.recv(), WorkerUpdate):
                if message.progress and message.progress.loss is not None:
                    self.losses[message.progress.step] = message.progress.loss
                if message.warning:
                    print(f"warning: {message.warning}")
        except EOFError:
            sys.exit(f"{self.log.read_text()[-4000:]}\na loop ended early; its last output is above")
        wall, processor, losses = message
        self.losses |= losses
        return wall, processor


@contextmanager
def warmed_up(recipe: Recipe, *loops: TrainingLoop) -> Iterator[list[Side]]:
    context, sides = multiprocessing.get_context("spawn"), []
    with ExitStack() as stack:
        for loop in loops:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            ours, theirs = context.Pipe()
            process = context.Process(target=_run, args=(loop, recipe, folder, theirs))
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            theirs.close()
            sides.append(Side(ours, folder / "log"))
        for side in sides:
            side.wait()
        yield sides


def _run(loop: TrainingLoop, recipe: Recipe, folder: Path, pipe: Connection) -> None:
    with (folder / "log").open("w") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    with socket.create_server(("127.0.0.1", 0)) as probe:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(probe.getsockname()[1]))
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1", OMP_NUM_THREADS="1")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1")
    ctx = WorkerContext(
        Launch.as_given(recipe), recipe, RunDir(folder), RunDir(folder).fence.claim_first(), 0, 0, 1
    )
    loop(ctx, Clock(pipe, recipe.resources.on_gpu))


class _TickingChannel:
    """Reports over a pipe, as a worker does to its launcher. The loop asks once a step whether to stop."""

    def __init__(self, clock: Clock) -> None:
        channel = PipeChannel(clock.pipe, rank=0)
        self._clock, self.send, self.warn = clock, channel.send, channel.warn

    @property
    def stop_requested(self) -> bool:
        self._clock.tick()
        return False


def kubetron_loop(ctx: WorkerContext, clock: Clock) -> None:
    worker.train(ctx, _TickingChannel(clock))
