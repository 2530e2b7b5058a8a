import json
import subprocess
import sys

import pytest

from kubetron_trainer.errors import TrainingError
from kubetron_trainer.storage import checkpoint_store, fence, retention
from kubetron_trainer.storage.checkpoint_store import MARKER
from kubetron_trainer.storage.run_dir import RunDir
from kubetron_trainer.storage.train_state import TrainState
from tests.support.recipes import recipe_of, tiny

SHARD = "__0_0.distcp"


def begin(folder, step, generation=1):
    path = RunDir(folder).checkpoints.path_for(step, generation)
    path.mkdir(parents=True)
    (path / SHARD).write_bytes(b"1234")
    return path


def save(folder, step, generation=1, state=None):
    begin(folder, step, generation)
    return RunDir(folder).checkpoints.commit(generation, state or TrainState(step=step), {SHARD: 4}).path


def prune(folder, step, keep):
    retention.prune(RunDir(folder).checkpoints, 1, step, recipe_of(tiny(checkpoint={"keepLast": keep})), step)


def remaining(folder):
    return set((folder / "checkpoints").iterdir())


def test_the_store_imports_no_torch():
    code = "import sys, kubetron_trainer.storage.checkpoint_store; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_new_folder_has_no_checkpoint(tmp_path):
    assert RunDir(tmp_path).checkpoints.newest() is None


def test_the_newest_is_the_highest_committed_step_and_then_generation(tmp_path):
    save(tmp_path, 99_999_999, generation=11)
    save(tmp_path, 100_000_000, generation=9)
    expected = save(tmp_path, 100_000_000, generation=10)
    begin(tmp_path, 100_000_001, generation=11)
    (tmp_path / "checkpoints" / "notes").mkdir()
    assert RunDir(tmp_path).checkpoints.newest().path == expected


@pytest.mark.parametrize(
    ("name", "content"),
    [(SHARD, None), (SHARD, b"123"), (MARKER, b""), (MARKER, b"[]"), (MARKER, b"\xff")],
)
def test_a_damaged_checkpoint_is_passed_over_and_named(name, content, tmp_path):
    save(tmp_path, 1)
    file = save(tmp_path, 2) / name
    file.unlink()
    if content is not None:
        file.write_bytes(content)
    assert RunDir(tmp_path).checkpoints.newest().step == 1
    assert str(file) in str(next(RunDir(tmp_path).checkpoints.scan()))


def test_a_later_format_is_refused_and_not_passed_over(tmp_path):
    save(tmp_path, 1)
    (save(tmp_path, 2) / MARKER).write_text(json.dumps({"formatVersion": 2}))
    with pytest.raises(TrainingError, match="has format 2"):
        RunDir(tmp_path).checkpoints.newest()


def test_a_commit_notices_a_shard_that_this_node_cannot_see(tmp_path):
    begin(tmp_path, 1)
    with pytest.raises(checkpoint_store.DamagedCheckpointError, match="other is missing"):
        RunDir(tmp_path).checkpoints.commit(1, TrainState(step=1), {SHARD: 4, "other": 4})
    assert RunDir(tmp_path).checkpoints.newest() is None


def test_pruning_counts_only_whole_checkpoints_and_touches_nothing_above_itself(tmp_path):
    paths = {step: save(tmp_path, step) for step in range(1, 6)}
    (paths[3] / SHARD).unlink()
    prune(tmp_path, step=4, keep=2)
    assert remaining(tmp_path) == {paths[2], paths[4], paths[5]}


def test_pruning_spares_the_last_good_checkpoint_when_its_own_is_damaged(tmp_path):
    good = save(tmp_path, 1)
    (save(tmp_path, 2) / SHARD).unlink()
    prune(tmp_path, step=2, keep=1)
    assert RunDir(tmp_path).checkpoints.newest().path == good


def fail_to_load(path):
    for generation in (2, 5):
        (path / f"{checkpoint_store.FAILED_LOAD}{generation}").touch()


def test_a_checkpoint_that_twice_failed_to_load_is_neither_taken_nor_kept_in_place_of_a_good_one(tmp_path):
    good = save(tmp_path, 50)
    fail_to_load(save(tmp_path, 100))
    RunDir(tmp_path).checkpoints.retry_if_all_given_up()
    assert RunDir(tmp_path).checkpoints.newest().path == good
    newer = save(tmp_path, 110)
    prune(tmp_path, step=110, keep=2)
    assert remaining(tmp_path) == {good, newer}


def test_checkpoints_that_all_failed_to_load_are_tried_again(tmp_path):
    for step in (50, 100):
        fail_to_load(save(tmp_path, step))
    RunDir(tmp_path).checkpoints.retry_if_all_given_up()
    assert RunDir(tmp_path).checkpoints.newest().step == 100


def test_a_marker_from_before_step_times_were_kept_is_read(tmp_path):
    position = {"step": 4, "skippedSteps": 0, "samples": 16, "dataOrder": "a1", "origin": {}, "loss": 5.1}
    old = {"formatVersion": 1, "time": "2026-01-01T00:00:00Z", "position": position, "files": {SHARD: 4}}
    (begin(tmp_path, 4) / MARKER).write_text(json.dumps(old))
    found = RunDir(tmp_path).checkpoints.newest()
    assert (found.marker.position.samples, found.as_report().trained_seconds) == (16, 0)


def test_only_earlier_generations_unfinished_folders_are_removed(tmp_path):
    begin(tmp_path, 9, generation=1)
    kept = {save(tmp_path, 1), begin(tmp_path, 2, generation=2), begin(tmp_path, 3, generation=3)}
    RunDir(tmp_path).checkpoints.remove_unfinished(2)
    assert remaining(tmp_path) == kept


def test_a_superseded_generation_neither_commits_nor_prunes(tmp_path):
    before = {save(tmp_path, 1), save(tmp_path, 2)}
    RunDir(tmp_path).fence.claim_after(RunDir(tmp_path).fence.claim_first())
    with pytest.raises(fence.SupersededError):
        prune(tmp_path, step=2, keep=1)
    assert remaining(tmp_path) == before
    with pytest.raises(fence.SupersededError):
        save(tmp_path, 3)
    assert RunDir(tmp_path).checkpoints.newest().step == 2
