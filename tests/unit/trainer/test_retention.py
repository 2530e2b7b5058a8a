"""What pruning keeps: the last healthy checkpoint, one that is being read, and a user's files."""

import os
import random
import time

import pytest

from kubetron_trainer.storage import pins, retention
from kubetron_trainer.storage.run_dir import RunDir
from kubetron_trainer.storage.train_state import LossTrend, TrainState
from tests.support.recipes import recipe_of, tiny
from tests.support.waiting import wait_for
from tests.unit.trainer.test_checkpoint_store import SHARD, save


@pytest.fixture
def store(tmp_path):
    return RunDir(tmp_path).checkpoints


def steps(store):
    return [found.step for found in store.intact()]


def prune(store, step, healthy=None, generation=1, export=None, **checkpoint):
    sections = {"export": export} if export else {}
    recipe = recipe_of(tiny(checkpoint={"keepLast": 1} | checkpoint, **sections))
    retention.prune(store, generation, step, recipe, step if healthy is None else healthy)


def save_with_loss(folder, step, healthy, generation=1, loss=1):
    trend = LossTrend(task="", healthy_step=healthy, mean=1, level=1, ceiling=3, last=1)
    return save(folder, step, generation, TrainState(step=step, loss=loss, loss_trend=trend))


@pytest.mark.parametrize("keep", [1, 2, 3])
def test_through_spikes_and_failures_the_last_healthy_one_stays_and_the_claim_is_enough(
    keep, store, tmp_path
):
    draw, step, healthy, generation, proved = random.Random(keep), 0, 0, 1, 0
    for _ in range(120):
        step += 1
        if draw.random() < 0.4:
            healthy = step - 1
        proved = max(
            [proved, *(at for at in steps(store) if at <= healthy and not store.at_step(at).is_diverged)]
        )
        save_with_loss(tmp_path, step, healthy, generation)
        if has_failed := draw.random() < 0.15:
            store.note_divergence(generation, healthy, "it diverged")
        prune(store, step, healthy, generation, keepLast=keep)
        assert len(steps(store)) <= max(keep, 2)
        assert not proved or not store.at_step(proved).is_diverged
        if has_failed:
            assert (store.newest().step if store.newest() else 0) == proved
            assert store.newest(ignore_divergence=True).step == step
            step, healthy, generation = proved, max(0, proved - 1), generation + 1


def test_a_diverged_checkpoint_that_an_attempt_has_left_behind_is_not_gone_back_to(store, tmp_path):
    save_with_loss(tmp_path, 30, 20)
    store.note_divergence(1, 20, "it diverged")
    save_with_loss(tmp_path, 25, 24, generation=2)
    assert store.newest(ignore_divergence=True).step == 25


def test_a_damaged_healthy_one_goes_only_for_a_later_healthy_one(store, tmp_path):
    (save(tmp_path, 10) / SHARD).unlink()
    save_with_loss(tmp_path, 20, 12)
    prune(store, 20, healthy=12)
    assert len(store.folders()) == 2
    prune(store, 20, healthy=20)
    assert len(store.folders()) == 1


def test_one_that_is_in_doubt_does_not_displace_the_best(store, tmp_path):
    for step, loss in [(1, 2), (2, 3), (3, 1)]:
        save_with_loss(tmp_path, step, step - 1, loss=loss)
    prune(store, 3, healthy=2, monitor="trainLoss", export={"format": "none", "from": "best"})
    store.note_divergence(1, 2, "it diverged")
    assert list(store.best("trainLoss", 1)[""].values()) == [2]


def test_a_users_files_in_a_checkpoint_outlive_it(store, tmp_path):
    path = save(tmp_path, 1)
    (path / "notes.txt").touch()
    (path / "plots").mkdir()
    save(tmp_path, 2)
    prune(store, 2)
    store.remove_unfinished(2)
    assert (steps(store), sorted(file.name for file in path.iterdir())) == ([2], ["notes.txt", "plots"])


def test_a_checkpoint_that_was_moved_and_linked_loses_only_its_link(store, tmp_path):
    path = save(tmp_path, 1)
    before = sorted(file.name for file in path.iterdir())
    path.symlink_to(path.rename(tmp_path / "archive"))
    save(tmp_path, 2)
    prune(store, 2)
    assert (steps(store), sorted(file.name for file in tmp_path.glob("archive/*"))) == ([2], before)


def test_a_pin_holds_until_it_is_released(store, tmp_path):
    with pins.pinned(save(tmp_path, 1)):
        save(tmp_path, 2)
        prune(store, 2)
        assert steps(store) == [2, 1]
    prune(store, 2)
    assert len(store.folders()) == 1


def test_a_pin_lapses_unless_its_holder_renews_it(store, tmp_path, monkeypatch):
    monkeypatch.setattr(pins, "RENEW_SECONDS", 0.01)
    (killed := save(tmp_path, 1) / f"{pins.PIN}dead").touch()
    with pins.pinned(path := save(tmp_path, 2)):
        for pin in (killed, *path.glob(f"{pins.PIN}*")):
            os.utime(pin, (long_ago := time.time() - pins.LAPSE_SECONDS - 1, long_ago))
        wait_for(lambda: pins.is_pinned(path), interval=0.01)
        save(tmp_path, 3)
        prune(store, 3)
    assert [step for step, _, _ in store.folders()] == [3, 2]


def test_a_pin_that_comes_just_after_the_pruner_has_looked_still_holds(store, tmp_path, monkeypatch):
    path, look = save(tmp_path, 1), pins.is_pinned

    def look_and_be_overtaken(folder):
        found = look(folder)
        (folder / f"{pins.PIN}1").touch()
        return found

    monkeypatch.setattr(pins, "is_pinned", look_and_be_overtaken)
    store.remove(path, 1)
    assert steps(store) == [1]
