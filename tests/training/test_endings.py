"""The test split, and the checkpoints that are kept for being the best."""

from unittest.mock import patch

import pytest

from kubetron.report import Activity, SavedCheckpoint
from kubetron_trainer.storage.run_dir import RunDir
from tests.training.harness import RankError, read_metrics, run

TESTED = {"evaluation": {"everySteps": 4, "batches": 2, "testBatches": 2}}


def saved_steps(folder):
    return sorted(checkpoint.step for checkpoint in RunDir(folder).checkpoints.scan())


def test_the_test_split_is_evaluated_once_the_last_step_is_saved(baseline, tmp_path):
    assert run(tmp_path, TESTED, stop={0: 2}).column("testLoss") == [None, None]
    finished = run(tmp_path, TESTED, {"parallelism": {"pipeline": 2}}, ranks=2)
    last = finished.metrics[-1]
    assert finished.told(Activity)[-2:] == [Activity.SAVING, Activity.EVALUATING]
    assert finished.told()[-1].test_loss == last["testLoss"] != last["validationLoss"]
    assert last == pytest.approx(baseline(TESTED).metrics[-1], abs=1e-4)


def fail_in_the_test(ctx):
    from kubetron_trainer.training.trainer import Trainer

    patch.object(Trainer, "_test", lambda *_: 1 / 0).start()


def test_a_run_that_had_saved_its_last_step_is_tested_when_it_starts_again(baseline, tmp_path):
    with pytest.raises(RankError, match="ZeroDivisionError"):
        run(tmp_path, TESTED, before=fail_in_the_test)
    assert "testLoss" not in read_metrics(tmp_path)[-1]
    again = run(tmp_path, TESTED)
    assert again.results == [True]
    assert Activity.TRAINING not in again.told(Activity)
    assert again.metrics == baseline(TESTED).metrics
    assert again.told()[-1].test_loss == again.metrics[-1]["testLoss"]


def script_validation(ctx):
    from kubetron_trainer.training.trainer import Trainer

    losses = {2: 5.0, 4: 1.0, 6: 3.0, 8: 4.0, 10: 2.0, 12: 9.0}
    patch.object(Trainer, "_evaluate", lambda trainer, *_: losses[trainer._state.step]).start()


def test_an_evaluation_among_the_best_is_saved_and_outlives_newer_checkpoints(tmp_path):
    best = {"evaluation": {"everySteps": 2}, "checkpoint": {"keepBest": 2, "keepLast": 1}}
    best["training"] = {"steps": 12}
    run(tmp_path, best, stop={0: 5}, before=script_validation)
    assert saved_steps(tmp_path) == [2, 4, 5]
    resumed = run(tmp_path, best, ranks=2, before=script_validation)  # step 5 does not rank by step 4's loss
    assert [news.step for news in resumed.told(SavedCheckpoint)] == [5, 6, 10, 12]
    assert saved_steps(tmp_path) == [4, 10, 12]


def test_the_training_loss_ranks_the_checkpoints_that_are_saved_anyway(tmp_path):
    kept = {"everySteps": 1, "keepBest": 2, "keepLast": 1, "monitor": "trainLoss"}
    finished = run(tmp_path, {"checkpoint": kept, "training": {"steps": 6}, "optimizer": {"lr": 1e-30}})
    lowest = sorted(finished.metrics, key=lambda line: line["loss"])[:2]
    assert saved_steps(tmp_path) == sorted({6, *(line["step"] for line in lowest)})
