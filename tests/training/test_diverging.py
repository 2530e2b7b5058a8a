"""Real runs whose loss explodes: what fails, what is kept, and where the next attempt starts."""

import shutil
from functools import partial
from unittest.mock import patch

import pytest

from kubetron.report import Cause
from kubetron_trainer.storage.run_dir import RunDir
from tests.training.harness import RankError, in_worker, read_metrics, recipe_of, run
from tests.training.served import export_command, keep_recipe
from tests.training.tuning import LORA

RUN = {
    "model": {"layers": 1},
    "training": {"steps": 12},
    "checkpoint": {"everySteps": 2, "keepLast": 1, "keepBest": 1, "monitor": "trainLoss"},
    "logging": {"everySteps": 1},
}
EXPORTED = {"export": {"format": "huggingface"}}
IGNORE = {"recovery": {"onDivergence": "ignore"}}


def explode(ctx, at=6, nan_at=None):
    """Spoils the weights as a wild update of step `at` would. That step's own loss is still a usual one."""
    from kubetron_trainer.training.engine import Engine

    step_once = Engine.train

    def spoiled(engine, step, batch):
        result = step_once(engine, step, batch)
        if step in (at, nan_at):
            engine.chunks[0].module.decoder.final_layernorm.weight.data *= 100 if step == at else float("nan")
        return result

    patch.object(Engine, "train", spoiled).start()


def fails(folder, *changes, **options):
    with pytest.raises(RankError) as failure:
        run(folder, RUN, *changes, **options)
    return failure.value.cause, str(failure.value)


def kept(folder):
    return {found.step: found.is_diverged for found in RunDir(folder).checkpoints.intact()}


@pytest.fixture(scope="module")
def diverged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("diverged")
    failure = fails(folder, EXPORTED, before=explode)
    keep_recipe(folder, recipe_of(RUN))
    return folder, failure


@pytest.fixture
def folder(diverged, tmp_path):
    return shutil.copytree(diverged[0], tmp_path / "run")


def test_it_fails_by_name_exports_nothing_and_keeps_the_checkpoint_before_the_wild_update(diverged):
    folder, (cause, message) = diverged
    assert cause == Cause.DIVERGED
    assert message.startswith("the loss diverged at step 7,")
    assert message.endswith("the next attempt starts from step 4")
    assert [step for step, is_diverged in kept(folder).items() if is_diverged] == [12]
    assert RunDir(folder).checkpoints.newest().step == 4
    assert not (folder / "export").exists()


def test_the_next_attempt_equals_a_run_that_never_diverged_and_has_no_detector(folder, baseline):
    assert run(folder, RUN).metrics == baseline(RUN, IGNORE).metrics
    assert not any(kept(folder).values())


def test_a_run_that_is_stopped_under_suspicion_decides_as_an_unbroken_one(diverged, tmp_path):
    run(tmp_path, RUN, before=explode, stop={0: 6})
    run(tmp_path, RUN, stop={0: 3})
    store = RunDir(tmp_path).checkpoints
    assert (store.newest().step, store.usable()[0].step) == (9, 4)
    assert fails(tmp_path) == diverged[1]


def test_an_export_and_another_run_take_the_healthy_step_unless_they_name_one(folder, tmp_path):
    step, warnings = in_worker(export_command, folder, tmp_path / "a")
    assert (step, warnings[0]) == (4, "export: step 12 has diverged, so it is passed over")
    assert in_worker(partial(export_command, step=12), folder, tmp_path / "b")[0] == 12
    origin = {"initFrom": {"checkpoint": str(folder), "load": "all"}, "training": {"steps": 5}}
    assert run(tmp_path / "child", RUN, origin).column("step") == [5]


@pytest.mark.parametrize("steps", [12, 13])
def test_with_ignore_it_goes_on_from_where_it_was(steps, folder):
    run(folder, RUN, IGNORE, EXPORTED, {"training": {"steps": steps}})
    assert read_metrics(folder)[-1]["loss"] > 50
    assert RunDir(folder).checkpoints.usable()[0].step == steps
    assert f'"step": {steps},' in (folder / "export" / "kubetron.json").read_text()


def test_saves_between_an_explosion_and_a_nan_are_not_resumed_from(tmp_path):
    cause, message = fails(tmp_path, ranks=2, before=partial(explode, nan_at=9))
    assert (cause, message.endswith("from step 4")) == (Cause.NON_FINITE_LOSS, True)
    assert RunDir(tmp_path).checkpoints.newest().step == 4


def give_a_nan(ctx):
    from kubetron_trainer.training import metrics

    patch.object(metrics, "_mean", lambda *_: float("nan")).start()


def test_a_nan_just_after_a_resume_does_not_cost_the_checkpoint_that_was_proved_healthy(folder):
    assert fails(folder, before=give_a_nan)[1].endswith("from step 4")


def test_a_run_that_explodes_at_once_starts_afresh(tmp_path):
    cause, message = fails(tmp_path, {"optimizer": {"lr": 3}})
    assert (cause, message.endswith("starts afresh")) == (Cause.DIVERGED, True)
    assert run(tmp_path, RUN, stop={0: 1}).column("step")[0] == 1
    assert RunDir(tmp_path).checkpoints.newest().step == 1


def test_a_continuation_whose_own_updates_are_all_skipped_fails(folder, tmp_path):
    origin = {"initFrom": {"checkpoint": str(folder), "load": "all"}}
    overflowing = {"training": {"precision": "fp16", "steps": 7}}
    assert "every update was skipped" in fails(tmp_path / "child", origin, overflowing, EXPORTED)[1]
    assert kept(tmp_path / "child") == {}


def test_an_untrained_adapter_is_not_exported_nor_taken_for_finished_at_its_last_step(folder, tmp_path):
    scale = {"initial": 2**40}
    changes = [
        LORA,
        RUN,
        {"initFrom": {"checkpoint": str(folder)}, "training": {"precision": "fp16", "lossScale": scale}},
    ]
    run(child := tmp_path / "child", *changes, stop={0: 2})
    with pytest.raises(RankError, match="every update up to step 2 was skipped"):
        in_worker(export_command, child, tmp_path / "out")
    assert "every update was skipped" in fails(child, *changes, {"training": {"steps": 2}})[1]
