"""Takes the trainer's place, to fail on cue. `SCRIPT` maps "generation/rank" to what that worker does."""

import ctypes
import faulthandler
import json
import os
import resource
import signal
import threading
import time

from kubetron.report import Activity, Cause, Progress, SavedCheckpoint, now
from kubetron_trainer.contract import Heartbeat
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.launcher.agent.bootstrap import STACK_SIGNAL

state = {"unfinished": 0}


def warm_up(on_gpu):
    pass


def record_collectives(ctx):
    return state["unfinished"]


def train(ctx, channel):
    script, rank, generation = json.loads(os.environ["SCRIPT"]), ctx.rank, ctx.generation
    cues = (f"{generation}/{rank}", f"*/{rank}", f"{generation}/*", "*/*")
    act = next((script[cue] for cue in cues if cue in script), "finish")
    activity = Activity.PREPARING_DATA if act == "prepare" else Activity.TRAINING
    channel.send(activity)
    for step in [None] if act == "prepare" else range(4):
        channel.send(Heartbeat(activity=activity, step=step, trained_seconds=step or 0))
    channel.send(Progress(step=generation, steps=9))
    variables = (
        "RANK",
        "LOCAL_RANK",
        "WORLD_SIZE",
        "MASTER_ADDR",
        "NCCL_SOCKET_IFNAME",
        "NCCL_SOCKET_FAMILY",
    )
    facts = {name: os.environ.get(name) for name in variables}
    facts["open files"] = resource.getrlimit(resource.RLIMIT_NOFILE)
    draft = ctx.run_dir.path / f".{generation}-{rank}"
    draft.write_text(json.dumps(facts | {"pid": os.getpid(), "key": ctx.key.hex()}))
    draft.rename(ctx.run_dir.path / f"started-{generation}-{rank}")
    if act in ACTS:
        return ACTS[act](ctx, channel)
    stop = ctx.run_dir.path / f"stop-{generation}"  # as the ranks' reduction would
    state["unfinished"] = 1
    while act == "prepare" or not stop.exists():
        if channel.stop_requested:
            stop.touch()
        time.sleep(0.01)
    return act == "train, then save slowly" and not save_slowly(ctx, channel)


def warn(ctx, channel):
    channel.warn("caf\udce9.txt")
    return True


def save(ctx, channel):
    channel.send(SavedCheckpoint(step=ctx.generation, path="somewhere", time=now()))


def raise_error(ctx, channel):
    raise ValueError("a bug")


def refuse_data(ctx, channel):
    raise TrainingError(Cause.BAD_DATA, "line 3 is not JSON")


def spin_and_log(ctx, channel):
    def keep_warning():
        while True:
            channel.warn("still here")
            time.sleep(0.1)

    # A stack that was taken in the middle of a warning would be too deep to name this function.
    threading.Thread(target=keep_warning, daemon=True).start()
    while True:
        print("still here", flush=True)
        time.sleep(0.1)


def sleep_unguarded(ctx, channel):
    """The stack signal kills it every time, and a real worker whose threads run Python only now and then."""
    faulthandler.unregister(STACK_SIGNAL)
    time.sleep(600)


def hold_the_lock(ctx, channel):
    ctypes.PyDLL(None).system(b"sleep 600")  # unlike CDLL, it keeps the interpreter's lock


def freeze(ctx, channel):
    channel.send(Heartbeat(activity=Activity.SAVING, step=3))
    os.kill(os.getpid(), signal.SIGSTOP)
    time.sleep(600)


def save_slowly(ctx, channel):
    channel.send(Activity.SAVING)
    channel.send(Heartbeat(activity=Activity.SAVING, step=3))
    time.sleep(float(os.environ["SAVE_SECONDS"]))
    save(ctx, channel)
    return True


def dawdle(ctx, channel):
    for activity in (Activity.DOWNLOADING, Activity.LOADING, Activity.SAVING, Activity.EXPORTING):
        channel.send(Heartbeat(activity=activity, step=3))
        time.sleep(2.5)
    (ctx.run_dir.path / f"stop-{ctx.generation}").touch()
    return True


def wait_for_rank_0(ctx, channel):
    while not (ctx.run_dir.path / f"stop-{ctx.generation}").exists():
        time.sleep(0.01)
    return True


ACTS = {
    "finish": lambda *_: True,
    "warn": warn,
    "raise": raise_error,
    "save and raise": lambda *both: save(*both) or raise_error(*both),
    "bad data": refuse_data,
    "die": lambda *_: os.kill(os.getpid(), signal.SIGKILL),
    "exit": lambda *_: os._exit(0),
    "exit 137": lambda *_: os._exit(137),
    "segfault": lambda *_: ctypes.string_at(0),
    "spin": spin_and_log,
    "sleep unguarded": sleep_unguarded,
    "hold the lock": hold_the_lock,
    "freeze": freeze,
    "save slowly": save_slowly,
    "dawdle": dawdle,
    "wait": wait_for_rank_0,
}
