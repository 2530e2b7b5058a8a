"""The folder's record of which recipe trained which steps, and the launches that it refuses."""

import json
import shutil
import subprocess
import sys

import pytest

from kubetron.recipe import yaml_io
from kubetron.recipe.launch import spec_in
from kubetron.recipe.merge import merge
from kubetron.report import Activity, Cause
from kubetron_trainer.contract import Continued
from kubetron_trainer.storage.history import trained_spec
from kubetron_trainer.storage.run_dir import RunDir
from tests.support.recipes import resource
from tests.training.harness import RankError, in_worker
from tests.training.launches import contents, history_in, launch, steps
from tests.training.served import export_command

TEXT = {
    "model": {"vocabSize": 257},
    "data": {"format": "text", "sources": [{"sample": "pydoc"}], "tokenizer": {"type": "bytes"}},
}
EXPORT = {"export": {"format": "huggingface"}}
SLOWER = {"optimizer": {"lr": 0.001}}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("finished"), TEXT)


@pytest.fixture
def finished(original, tmp_path):
    return shutil.copytree(original.folder, tmp_path / "run")


def edit_markers(folder, *dropped):
    """Makes the checkpoints such as release 0.1.0 saved, which say nothing of their recipe."""
    (folder / "history.json").unlink()
    for path in folder.glob("checkpoints/*/kubetron.json"):
        marker = json.loads(path.read_bytes())
        position = {name: value for name, value in marker["position"].items() if name not in dropped}
        kept = {name: marker[name] for name in ("formatVersion", "time", "files")}
        path.write_text(json.dumps(kept | {"position": position}))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (SLOWER, "optimizer.lr was 0.01 and is now 0.001"),
        ({"training": {"seed": 7}} | EXPORT, "training.seed was 1234 and is now 7"),
        (
            {"data": {"sources": [{"path": "/other.txt"}]}},
            "data.sources was .*pydoc.* and is now .*other.txt",
        ),
        ({"schedule": {"decaySteps": 9}}, "schedule.decaySteps was 4 and is now 9"),
        (steps(2), "it ends at step 2, and 4 steps are made already"),
        (steps(6) | {"initFrom": {"checkpoint": "/base"}}, "initFrom.checkpoint was unset and is now /base"),
    ],
)
def test_what_would_have_no_effect_is_refused_with_nothing_changed(finished, change, words):
    before = contents(finished)
    with pytest.raises(RankError, match=f"{words}.*to start afresh") as refusal:
        launch(finished, TEXT, change)
    assert refusal.value.cause is Cause.FOLDER_MISMATCH
    assert contents(finished) == before


def test_a_refusal_by_a_rank_leaves_even_the_result_of_the_run_before(finished, tmp_path):
    """By the command, whose launcher has a result and a traceback to store, and the cache to clear."""
    (finished / "result.json").write_text('{"formatVersion": 1}')
    (tmp_path / "short.txt").write_text("This is tokenized, and then found too short.")
    data = {"sources": [{"path": "short.txt"}], "split": [1, 9, 0]}
    spec = merge(spec_in(finished), {"training": {"steps": 5}, "evaluation": {"everySteps": 1}, "data": data})
    spec["schedule"] = {}
    (tmp_path / "again.yaml").write_text(yaml_io.dump_all([resource(spec)]))
    before = contents(finished)
    command = [sys.executable, "-c", "from kubetron.cli.app import main; main()", "run", "again.yaml"]
    done = subprocess.run(
        [*command, "--output=run"], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert (done.returncode, "and one sample needs" in done.stderr) == (1, True), done.stderr
    assert {name: text for name, text in contents(finished).items() if text} == {
        name: text for name, text in before.items() if text
    }


def test_a_folder_whose_checkpoints_were_deleted_keeps_its_record_from_a_refused_launch(finished):
    shutil.rmtree(finished / "checkpoints")
    before = contents(finished)
    with pytest.raises(RankError, match=r"other\.txt"):
        launch(finished, TEXT, SLOWER, {"data": {"sources": [{"path": "/other.txt"}]}})
    assert contents(finished) == before
    launch(finished, TEXT, SLOWER, name="second")
    assert (history_in(finished), spec_in(finished)["optimizer"]["lr"]) == ([(1, "second", {})], 0.001)


def test_the_same_training_at_another_layout_makes_no_step_and_stays_on_record_as_it_was(finished):
    before, layout = spec_in(finished), {"training": {"microBatchSize": 2}}
    again = launch(finished, TEXT, layout, EXPORT, name="second")
    assert Activity.TRAINING not in again.told(Activity)
    assert [news.description for news in again.told(Continued)] == [
        "no step is made: an earlier run of first has trained all 4 steps, with the same settings"
    ]
    assert history_in(finished) == [(1, "first", {})]
    assert spec_in(finished)["training"] == before["training"]
    assert spec_in(finished)["export"]["format"] == "huggingface"


def test_more_steps_go_on_under_new_values_and_each_checkpoint_knows_its_own(finished, tmp_path):
    change = {"training": {"steps": 6, "precision": "bf16"}} | SLOWER
    again = launch(finished, TEXT, change, name="second")
    (note,) = again.told(Continued)
    assert note.description.startswith("goes on from step 4 of an earlier run of first: ")
    assert "optimizer.lr was 0.01 and is now 0.001" in note.description
    changes = {"training.steps": 6, "training.precision": "bf16", "optimizer.lr": 0.001}
    assert history_in(finished) == [(1, "first", {}), (5, "second", changes)]
    rates = {
        found.step: trained_spec(found)["optimizer"]["lr"] for found in RunDir(finished).checkpoints.intact()
    }
    assert rates == {4: 0.01, 6: 0.001}
    in_worker(export_step_4, finished, tmp_path / "out")
    assert json.loads((tmp_path / "out" / "config.json").read_bytes())["dtype"] == "float32"


def export_step_4(folder, output):
    export_command(folder, output, step=4)


def test_more_steps_that_are_all_skipped_fail_and_leave_the_trained_checkpoint(finished):
    halved = {"training": {"steps": 8, "precision": "fp16"}, "checkpoint": {"everySteps": 1, "keepLast": 1}}
    with pytest.raises(RankError, match=r"every update was skipped.*the next attempt starts from step 4"):
        launch(finished, TEXT, halved, EXPORT)
    assert not (finished / "export").exists()


def test_the_best_checkpoint_is_exported_in_the_precision_that_trained_it(finished):
    best = {"checkpoint": {"keepBest": 1, "monitor": "trainLoss"}, "export": {"from": "best"}}
    harder = {"training": {"steps": 5, "precision": "bf16"}, "data": {"format": "mock", "sources": []}}
    launch(finished, TEXT, best, harder)
    assert json.loads((finished / "export" / "kubetron.json").read_bytes())["step"] == 4
    assert json.loads((finished / "export" / "config.json").read_bytes())["dtype"] == "float32"


def test_a_launch_that_saved_nothing_leaves_no_entry(finished):
    launch(finished, TEXT, steps(6), SLOWER, name="second")
    shutil.rmtree(RunDir(finished).checkpoints.newest().path)
    launch(finished, TEXT, steps(5), name="third")
    assert history_in(finished) == [(1, "first", {}), (5, "third", {"training.steps": 5})]


@pytest.mark.parametrize("schedule", [{"type": "cosine"}, {"type": "wsd"}])
@pytest.mark.parametrize("is_in_place", [True, False])
def test_the_checkpoints_decay_holds(tmp_path, schedule, is_in_place):
    first = {"schedule": schedule} | steps(20)
    unbroken = launch(tmp_path / "unbroken", first).column("lr")
    launch(tmp_path / "first", first, stop={0: 17})
    origin = {} if is_in_place else {"initFrom": {"checkpoint": str(tmp_path / "first"), "load": "all"}}
    folder = tmp_path / ("first" if is_in_place else "second")
    longer = launch(folder, first, steps(40), origin)
    assert longer.column("lr")[-23:] == pytest.approx([*unbroken[17:], *[0.001] * 20])
    assert "set schedule.decaySteps to 40 to stretch" in longer.channels[0].warnings[0]
    assert Activity.TRAINING not in launch(folder, first, steps(40), origin).told(Activity)


def test_steps_after_a_decay_to_0_are_refused_unless_the_run_only_resumes(tmp_path):
    to_0, folder = {"schedule": {"minLrRatio": 0}}, tmp_path / "run"
    launch(folder, TEXT, to_0)
    before = contents(folder)
    with pytest.raises(RankError, match="fallen to 0 by step 4, so steps 5 to 8 would train nothing"):
        launch(folder, TEXT, to_0, steps(8))
    assert contents(folder) == before
    by_epochs = {"training": {"steps": 0, "epochs": 1}}
    origin = {"initFrom": {"checkpoint": str(folder), "load": "all"}}
    with pytest.raises(RankError, match=r"steps 5 to \d+ would train nothing"):
        launch(tmp_path / "second", TEXT, to_0, by_epochs, origin)
    stretched = {"schedule": {"decaySteps": 6}} | steps(8)
    launch(folder, TEXT, to_0, stretched, stop={0: 7})
    assert launch(folder, TEXT, to_0, stretched).column("lr")[4:] == pytest.approx(
        [0.0025, 0.00067, 0, 0], abs=1e-5
    )


def test_a_decay_that_the_recipe_sets_replaces_the_checkpoints(finished):
    stretched = launch(finished, TEXT, steps(8), {"schedule": {"decaySteps": 8}})
    assert stretched.column("lr")[4] == pytest.approx(0.0055)


def test_a_constant_rate_has_no_decay_to_keep(tmp_path):
    constant = {"schedule": {"type": "constant"}}
    launch(tmp_path, constant)
    assert launch(tmp_path, constant, steps(6)).channels[0].warnings == []
    annealed = launch(tmp_path, steps(12))
    assert (annealed.column("lr")[6], annealed.channels[0].warnings) == (pytest.approx(0.0055), [])


def test_a_run_does_not_go_on_from_what_another_trained_while_it_was_away(tmp_path):
    launch(tmp_path, steps(8), uid="one", stop={0: 2})
    launch(tmp_path, steps(4), SLOWER, name="two")
    with pytest.raises(RankError, match=r"left .* at step 2, and another has trained there up to step 4"):
        launch(tmp_path, steps(8), uid="one")


def test_a_checkpoint_with_no_recipe_keeps_the_one_that_its_folder_had(finished):
    edit_markers(finished, "recipe", "history")
    with pytest.raises(RankError, match=r"optimizer.lr was 0.01"):
        launch(finished, TEXT, SLOWER)
    launch(finished, TEXT, steps(6), SLOWER)
    assert history_in(finished) == [(5, "first", {"training.steps": 6, "optimizer.lr": 0.001})]
    assert trained_spec(RunDir(finished).checkpoints.at_step(4))["optimizer"]["lr"] == 0.01


def test_an_adapters_marker_corrects_a_recipe_that_was_refused_and_recorded(finished, tmp_path):
    folder, lora = tmp_path / "lora", {"initFrom": {"checkpoint": str(finished)}, "peft": {"method": "lora"}}
    launch(folder, TEXT, lora, {"peft": {"alpha": 4}})
    edit_markers(folder, "recipe", "history")
    false_record = merge(spec_in(folder), {"peft": {"alpha": 64}})
    (folder / "recipe.yaml").write_text(yaml_io.dump_all([resource(false_record)]))
    assert trained_spec(RunDir(folder).checkpoints.newest())["peft"]["alpha"] == 4
    launch(folder, TEXT, lora, {"peft": {"alpha": 4}})
    assert spec_in(folder)["peft"]["alpha"] == 4
