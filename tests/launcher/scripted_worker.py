"""Takes the trainer's place, to fail on cue. `SCRIPT` maps "generation/rank" to what that worker does."""

import json
import os
import signal
import time

from kubetron.report import Activity, Cause, Progress, SavedCheckpoint, now
from kubetron_trainer.assignment import TrainingError


def warm_up(on_gpu):
    pass


def record_collectives(assignment):
    return 0


def train(assignment, link):
    script, rank, generation = json.loads(os.environ["SCRIPT"]), assignment.rank, assignment.generation
    cues = (f"{generation}/{rank}", f"*/{rank}", f"{generation}/*", "*/*")
    act = next((script[cue] for cue in cues if cue in script), "finish")
    link.tell(Activity.PREPARING_DATA if act == "prepare" else Activity.TRAINING)
    link.tell(Progress(step=generation, steps=9))
    facts = {name: os.environ[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")} | {"pid": os.getpid()}
    draft = assignment.folder / f".{generation}-{rank}"
    draft.write_text(json.dumps(facts))
    draft.rename(assignment.folder / f"started-{generation}-{rank}")
    if act == "warn":
        link.warn("caf\udce9.txt")
        return True
    if act == "save and raise":
        link.tell(SavedCheckpoint(step=generation, path="somewhere", time=now()))
    if act.endswith("raise"):
        raise ValueError("a bug")
    if act == "bad data":
        raise TrainingError(Cause.BAD_DATA, "line 3 is not JSON")
    if act == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if act == "exit":
        os._exit(0)
    stop = assignment.folder / f"stop-{generation}"  # as the ranks' reduction would
    while act == "prepare" or (act == "train" and not stop.exists()):
        if link.stop_requested:
            stop.touch()
        time.sleep(0.01)
    return act == "finish"
