"""Runs `train` on ranks that are forked from a preloaded server, as the launcher does on the CPU."""

import multiprocessing
import os
import traceback
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path

from kubetron.recipe.launch import Launch
from kubetron.recipe.merge import merge
from kubetron.recipe.resolve import find_basis, resolve
from kubetron.report import Progress
from kubetron_trainer.contract import WorkerContext
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.storage.run_dir import RunDir
from kubetron_trainer.worker import train
from tests.support import metrics
from tests.support.ports import reserved_port

PATIENCE_SECONDS = 240

# A run costs what its layers do, so it has the fewest that can be mistaken for each other.
# 200 tokens are padded to 256 at TP 2 and to 512 at TP 4, where two ranks hold nothing but padding.
TINY = {
    "resources": {"device": "cpu"},
    "model": {
        "layers": 2,
        "hiddenSize": 32,
        "ffnHiddenSize": 48,
        "attentionHeads": 4,
        "kvHeads": 2,
        "vocabSize": 200,
        "initStd": 0.1,
    },
    "training": {"steps": 4, "globalBatchSize": 4, "sequenceLength": 16, "precision": "fp32"},
    "data": {"format": "mock"},
    "optimizer": {"lr": 0.01},
    "schedule": {"decaySteps": 10},
    "logging": {"tensorboard": False},
}
# The bias moves fast enough to change the routing within a step.
EXPERTS = {
    "model": {
        "moe": {
            "experts": 4,
            "topK": 2,
            "score": "sigmoid",
            "expertBias": True,
            "biasUpdateRate": 0.03,
            "balancing": "seqAuxLoss",
            "auxLossScale": 0.01,
            "sharedFfnHiddenSize": 16,
        },
    }
}


def recipe_of(*changes, ranks=1, base=TINY):
    """Resolved and not checked, so that a test can hand Megatron what the rules refuse."""
    spec = base
    for change in (*changes, {"resources": {"devicesPerNode": ranks}} if base is TINY else {}):
        spec = merge(spec, change)
    return resolve(spec, find_basis(spec, {}), folder="test")


@dataclass
class RecordingChannel:
    stop_from_poll: int | None = None
    """The loop asks once a step, so this is the step at which a stop is requested."""
    polls: int = 0
    news: list = field(default_factory=list)
    warnings: list = field(default_factory=list)

    @property
    def stop_requested(self):
        self.polls += 1
        return self.stop_from_poll is not None and self.polls >= self.stop_from_poll

    def send(self, event):
        self.news.append(event)

    def warn(self, message):
        self.warnings.append(message)


@dataclass
class Run:
    folder: Path
    results: list
    channels: list

    @property
    def metrics(self):
        return read_metrics(self.folder)

    def column(self, name):
        return [line.get(name) for line in self.metrics]

    def told(self, kind=Progress):
        return [news for news in self.channels[0].news if isinstance(news, kind)]


class RankError(Exception):
    def __init__(self, rank, cause, message):
        super().__init__(message)
        self.rank, self.cause = rank, cause


def read_metrics(folder):
    """Without their timing, so that two runs can be equal."""
    lines = metrics.read_metrics(folder).values()
    return [{name: value for name, value in line.items() if name not in metrics.TIMED} for line in lines]


def run(folder, *changes, ranks=1, stop=None, before=None, work=train, start_method="forkserver"):
    """`stop` maps a rank to the step at which it is asked to. Each rank calls `before` first."""
    return run_recipe(folder, recipe_of(*changes, ranks=ranks), ranks, stop, before, work, start_method)


def in_worker(function, *args):
    """Calls a function that needs Megatron, which the tests' own process never imports."""
    return _gather([(function, args)], "forkserver")[0]


def run_recipe(folder, recipe, ranks, stop=None, before=None, work=train, start_method="forkserver"):
    folder.mkdir(parents=True, exist_ok=True)
    run_dir = RunDir(folder)
    generation = run_dir.fence.claim_first()
    key = os.urandom(32)
    launch = recipe if isinstance(recipe, Launch) else Launch.as_given(recipe)
    contexts = [
        WorkerContext(launch, launch.recipe, run_dir, generation, rank, rank, ranks, key=key)
        for rank in range(ranks)
    ]
    with reserved_port() as port:
        calls = [(_rank, (ctx, port, stop or {}, before, work)) for ctx in contexts]
        results, channels = zip(*_gather(calls, start_method), strict=True)
    return Run(folder, list(results), list(channels))


def _rank(ctx, port, stop, before, work):
    rank, size = str(ctx.rank), str(ctx.world_size)
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    if before:
        before(ctx)
    channel = RecordingChannel(stop.get(ctx.rank))
    return work(ctx, channel), channel


def _gather(calls, start_method):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    context = multiprocessing.get_context(start_method)
    context.set_forkserver_preload(["tests.training.preload"])
    pipes = [context.Pipe() for _ in calls]
    processes = [
        context.Process(target=_answer, args=(theirs, *call))
        for (_, theirs), call in zip(pipes, calls, strict=True)
    ]
    waiting, answers = {ours: rank for rank, (ours, _) in enumerate(pipes)}, {}
    try:
        for process, (_, theirs) in zip(processes, pipes, strict=True):
            process.start()
            theirs.close()
        while waiting:
            ready = wait(waiting, PATIENCE_SECONDS)
            assert ready, f"ranks {list(waiting.values())} hang"
            rank = waiting.pop(ready[0])
            failure, answers[rank] = ready[0].recv()
            if failure:
                raise RankError(rank, *failure)
    finally:
        for process in processes:
            if process.pid:
                process.kill()
                process.join()
    return [answers[rank] for rank in range(len(calls))]


def _answer(pipe, function, args):
    try:
        pipe.send((None, function(*args)))
    except TrainingError as error:
        pipe.send(((error.cause, str(error)), None))
    except BaseException:
        pipe.send(((None, traceback.format_exc()), None))
    pipe.recv()  # stays, with its connections open, until it is killed


def difference(one, other):
    """The largest gap between two runs' losses, validation losses and gradient norms."""
    assert one.column("step") == other.column("step")
    return max(
        abs(ours[name] - theirs[name])
        for ours, theirs in zip(one.metrics, other.metrics, strict=True)
        for name in ("loss", "gradNorm", "validationLoss")
        if name in ours and name in theirs
    )
