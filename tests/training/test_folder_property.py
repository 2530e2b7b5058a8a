"""One folder through a seeded row of runs, edits, refusals, kills, prunes, exports and damaged files.

The test keeps its own account of the rate that trained each step of each checkpoint. After every event the
folder's record must agree with it, and at the end an unbroken row of runs must give the same weights.
"""

import json
import os
import random
import signal
import sys
from contextlib import suppress
from functools import partial

import pytest

from kubetron.recipe.launch import spec_in
from kubetron.report import Cause
from kubetron_trainer.storage.checkpoint_store import MARKER, read_checkpoint
from kubetron_trainer.storage.history import trained_spec
from kubetron_trainer.storage.run_dir import RunDir
from tests.training.harness import RankError, in_worker
from tests.training.launches import contents, launch, steps
from tests.training.served import export_command, logits_of_the_run

BASE = {"schedule": {"type": "constant"}, "export": {"format": "huggingface"}}
EVENTS = ("go_on", "kill", "refuse", "damage", "export", "repeat", "kill", "go_on")
CARD = "A model card, which is the user's own.\n"


def rate(lr):
    return {"optimizer": {"lr": lr}}


def die_at_change(count, ctx):
    """Kills the worker just before its `count`-th rename or removal in the run's folder."""
    left = [count]

    def hook(event, arguments):
        if event in ("os.rename", "os.remove", "os.rmdir") and str(arguments[0]).startswith(str(ctx.run_dir)):
            left[0] -= 1
            if not left[0]:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


def export_again(folder, output):
    return export_command(folder, output, overwrite=True)[0]


class Folder:
    """A run's folder, and what the test knows to be true of it."""

    def __init__(self, path, seed):
        self.path, self.random = path, random.Random(seed)
        self.rates = {}  # for each checkpoint that was ever committed: the rate of each of its steps
        self.damaged, self.cards = set(), []

    @property
    def healthy(self):
        """The checkpoints that are there and undamaged, the newest first."""
        paths = (path for path in self.rates if path not in self.damaged and (path / MARKER).exists())
        return sorted(paths, key=lambda path: (len(self.rates[path]), int(path.name.split("-")[-1])))[::-1]

    @property
    def trained(self):
        return self.rates[self.healthy[0]] if self.healthy else []

    def run(self, lr, last_step, *changes, **options):
        """Restarts after a finding of damage, as the launcher does."""
        before, name = self.trained, self.random.choice(["first", "second"])
        try:
            while True:
                try:
                    return launch(self.path, BASE, rate(lr), steps(last_step), *changes, name=name, **options)
                except RankError as error:
                    if error.cause is not Cause.DAMAGED_CHECKPOINT:
                        raise
        finally:
            for marker in self.path.glob(f"checkpoints/*/{MARKER}"):
                step = int(marker.parent.name.split("-")[1])
                self.rates.setdefault(marker.parent, before + [lr] * (step - len(before)))

    def go_on(self, **options):
        # Beyond a damaged checkpoint too, which counts as steps made until it is read.
        last_step = max(map(len, self.rates.values()), default=0) + self.random.randint(1, 3)
        saves = {
            "checkpoint": {"everySteps": self.random.randint(1, 2), "keepLast": self.random.randint(1, 3)}
        }
        self.run(self.random.choice([0.001, 0.002, 0.003, 0.004]), last_step, saves, **options)
        assert len(self.trained) == last_step

    def kill(self):
        with suppress(EOFError):
            self.go_on(before=partial(die_at_change, self.random.randint(1, 16)))

    def repeat(self):
        if not self.damaged & set(self.path.glob("checkpoints/*")):
            before = self.healthy
            self.run(self.trained[-1], len(self.trained))
            assert self.healthy == before

    def refuse(self):
        lr, made = self.trained[-1], len(self.trained)
        no_data = {"format": "indexed", "sources": [{"path": str(self.path.parent / "missing")}]}
        attempt = self.random.choice(
            [
                (lr * 10, made),
                (lr, made - 1 or 99, {"model": {"hiddenSize": 64}} if made == 1 else {}),
                (lr, 99, {"initFrom": {"checkpoint": "/elsewhere"}, "data": {"format": "mock"}}),
                (lr, 99, {"data": no_data}),
                (
                    lr,
                    99,
                    {
                        "peft": {"method": "lora"},
                        "initFrom": {"checkpoint": "/x"},
                        "data": {"format": "mock"},
                    },
                ),
            ]
        )
        before = contents(self.path)
        with pytest.raises(RankError) as refusal:
            self.run(*attempt)
        assert refusal.value.cause in (Cause.FOLDER_MISMATCH, Cause.BAD_DATA), refusal.value
        assert contents(self.path) == before

    def damage(self):
        if len(self.healthy) < 2:
            return
        folder = self.random.choice(self.healthy[:2])
        file = folder / self.random.choice([MARKER, ".metadata", "__0_0.distcp", "__0_0.distcp"])
        content = bytearray(file.read_bytes())
        content[self.random.randrange(len(content))] ^= 1 << self.random.randrange(8)
        file.write_bytes(content[:-1] if self.random.random() < 0.2 else content)
        self.damaged.add(folder)

    def export(self):
        """An export reads the weights alone, so damage to Adam's state need not stop it."""
        output = self.path.parent / "exported"
        step = in_worker(export_again, self.path, output)
        assert step in {len(self.trained), *(len(self.rates[path]) for path in self.damaged)}
        for card in (output / "README.md", self.path / "export" / "README.md"):
            if card.parent.is_dir():
                card.write_text(CARD)
                self.cards.append(card)

    def check(self):
        assert self.healthy, "no healthy checkpoint is left"
        for path in self.healthy:
            found = read_checkpoint(path)
            assert trained_spec(found)["optimizer"]["lr"] == self.rates[path][-1]
            assert rates_in(found.state.to_json()["history"], found) == self.rates[path]
        assert all(card.read_text() == CARD for card in self.cards)

    def check_after_a_whole_run(self):
        newest = read_checkpoint(self.healthy[0])
        entries = json.loads((self.path / "history.json").read_bytes())["entries"]
        assert rates_in(entries, newest) == self.trained
        assert spec_in(self.path)["optimizer"]["lr"] == self.trained[-1]
        assert json.loads((self.path / "export" / MARKER).read_bytes())["step"] == newest.step


def rates_in(entries, checkpoint):
    """The rate of each step, by going back through the changes from the checkpoint's own."""
    lr, rates = trained_spec(checkpoint)["optimizer"]["lr"], []
    for entry in reversed(entries):
        rates = [lr] * (checkpoint.step - len(rates) - entry["firstStep"] + 1) + rates
        lr = next((change["before"] for change in entry["changes"] if change["field"] == "optimizer.lr"), lr)
    return rates


def load_each(paths):
    """Reads every tensor of each checkpoint, which raises if one is damaged."""
    from kubetron_trainer.checkpoints.index import CheckpointIndex

    for path in paths:
        index = CheckpointIndex(read_checkpoint(path))
        for chunk in index.chunks():
            index.check_chunk(chunk)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 16))])
def test_the_record_stays_true_and_the_newest_healthy_checkpoint_loads(seed, tmp_path):
    folder = Folder(tmp_path / "run", seed)
    events = ["go_on", *folder.random.sample(EVENTS * 2, 2 * len(EVENTS)), "go_on"]
    for event in events:
        getattr(folder, event)()
        folder.check()
        if event == "go_on":
            folder.check_after_a_whole_run()
        if event in ("kill", "damage"):  # any other event has loaded it, or changed nothing
            in_worker(load_each, folder.healthy[:1])

    rates, replayed = folder.trained, tmp_path / "replayed"
    for step, lr in enumerate(rates, 1):
        if rates[step : step + 1] != [lr]:
            launch(replayed, BASE, rate(lr), steps(step), {"export": {"format": "none"}})
    ours, theirs = (
        launch(path, BASE, rate(rates[-1]), steps(len(rates)), work=logits_of_the_run).results[0]
        for path in (folder.path, replayed)
    )
    assert (ours == theirs).all()
    assert RunDir(folder.path).checkpoints.newest().step == len(rates)
