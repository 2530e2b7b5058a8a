from contextlib import nullcontext

import pytest

from kubetron.recipe import yaml_io
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.storage import ownership
from kubetron_trainer.storage.run_dir import RunDir
from kubetron_trainer.storage.train_state import TrainState
from tests.support.recipes import OWNER, launch_of, recipe_of, tiny

NEWCOMER = OWNER.model_copy(update={"uid": "uid-2"})


def contents(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


@pytest.fixture
def used(tmp_path):
    ownership.take_run_dir(RunDir(tmp_path), launch_of(tiny()))
    (tmp_path / "checkpoints" / "step-00000004-gen-1").mkdir(parents=True)
    (tmp_path / "result.json").write_text("{}")
    return tmp_path


@pytest.mark.parametrize(
    ("sections", "words"),
    [
        ({"model": {"layers": 2}}, "model.layers is 4 there and 2 here"),
        ({"data": {"tokenizer": {"type": "bytes"}}}, "data.tokenizer.type is none there and bytes here"),
        ({"checkpoint": {"resume": "never"}}, "checkpoint.resume is never"),
        ({"checkpoint": {"resume": "required"}}, "checkpoint.resume is required"),
    ],
)
def test_a_recipe_that_does_not_suit_the_folder_changes_nothing(used, sections, words):
    before = contents(used)
    with pytest.raises(TrainingError, match=words):
        ownership.take_run_dir(RunDir(used), launch_of(tiny(**sections), owner=NEWCOMER))
    assert contents(used) == before


def test_a_run_that_never_resumes_still_goes_on_from_its_own_checkpoints(used):
    launch, before = launch_of(tiny(checkpoint={"resume": "never"})), contents(used)
    ownership.take_run_dir(RunDir(used), launch)
    assert contents(used) == before
    assert not ownership.is_recorded(RunDir(used), launch.identity)
    ownership.record_launch(RunDir(used), launch, TrainState())
    assert ownership.is_recorded(RunDir(used), launch.identity)
    assert not (used / "result.json").exists()


def test_a_folder_with_no_checkpoint_may_change_its_model(tmp_path):
    ownership.take_run_dir(RunDir(tmp_path), launch_of(tiny()))
    ownership.take_run_dir(RunDir(tmp_path), launch_of(tiny(model={"layers": 2}), owner=NEWCOMER))
    (stored,) = yaml_io.load_all((tmp_path / "recipe.yaml").read_bytes())
    assert recipe_of(stored["spec"]).to_json() == recipe_of(tiny(model={"layers": 2})).to_json()


def test_a_users_own_recipe_file_is_not_overwritten(tmp_path):
    (tmp_path / "recipe.yaml").write_text("mine")
    with pytest.raises(TrainingError, match="not Kubetron's to change"):
        ownership.take_run_dir(RunDir(tmp_path), launch_of(tiny()))


def test_a_folder_of_a_later_format_is_refused(used):
    marker = used / "run.json"
    marker.write_text(marker.read_text().replace('"formatVersion": 1', '"formatVersion": 2'))
    with pytest.raises(TrainingError, match="newer Kubetron"):
        ownership.take_run_dir(RunDir(used), launch_of(tiny()))


def test_a_folder_in_use_admits_only_the_same_runs_next_leader(used):
    with ownership.try_lock(RunDir(used), OWNER.uid), ownership.try_lock(RunDir(used), OWNER.uid):
        assert ownership.try_lock(RunDir(used), NEWCOMER.uid) is None
    with ownership.try_lock(RunDir(used), NEWCOMER.uid) as lock:
        assert not lock.closed


@pytest.mark.parametrize("name", ["result.json", "faults.json", "roster.json"])
def test_a_record_of_a_later_format_is_neither_misread_nor_replaced(used, name):
    (used / name).write_text('{"formatVersion": 2}')
    with pytest.raises(TrainingError, match=f"{name} was written by a newer Kubetron"):
        ownership.take_run_dir(RunDir(used), launch_of(tiny()))
    assert (used / name).read_text() == '{"formatVersion": 2}'


def test_a_folder_of_someone_elses_gets_no_lock_file(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("mine")
    with pytest.raises(TrainingError, match="not Kubetron's to change"):
        ownership.try_lock(RunDir(tmp_path), OWNER.uid)
    assert [path.name for path in tmp_path.iterdir()] == ["metrics.jsonl"]


@pytest.mark.parametrize(
    ("names", "claim", "is_refused"),
    [
        ({}, "other", False),
        ({"name": "second"}, "shared", False),  # the operator has compared the two
        ({"name": "second"}, "other", True),
        ({"namespace": "rivals"}, "shared", True),
    ],
)
def test_a_folder_that_is_reached_by_another_claim_stays_its_recipes(
    tmp_path, monkeypatch, names, claim, is_refused
):
    monkeypatch.setattr(RunDir, "is_on_pvc", True)
    ownership.take_run_dir(RunDir(tmp_path), launch_of(tiny(storage={"claimName": "shared"})))
    (tmp_path / "checkpoints" / "step-00000004-gen-1").mkdir(parents=True)
    newcomer = launch_of(tiny(storage={"claimName": claim}), owner=NEWCOMER.model_copy(update=names))
    with (
        pytest.raises(TrainingError, match="belongs to the recipe team/first")
        if is_refused
        else nullcontext()
    ):
        ownership.take_run_dir(RunDir(tmp_path), newcomer)
