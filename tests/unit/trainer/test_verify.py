"""`kubetron verify`, the marker's own checksum, and the notes of damage. None of them needs torch."""

import ast
import errno
import json
import os
import re
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import pytest

import kubetron_trainer
from kubetron.report import Cause
from kubetron_trainer.checkpoints import base_copy
from kubetron_trainer.checkpoints import verify as command
from kubetron_trainer.checkpoints.index import CheckpointIndex
from kubetron_trainer.checkpoints.verify import NoCheckpointError, find_checkpoints, verify
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.storage.checkpoint_store import FREE_FINDINGS, MARKER, read_checkpoint
from kubetron_trainer.storage.damage import DamagedCheckpointError
from kubetron_trainer.storage.run_dir import RunDir
from kubetron_trainer.storage.train_state import TrainState
from tests.stored.replay import unpack
from tests.support.damage import flip, place_of_values
from tests.training.harness import recipe_of

FILES = [".metadata", "__0_0.distcp", "__1_0.distcp", MARKER, "metadata.json"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("stored")) / "pretraining/checkpoints/step-00000003-gen-1"


@pytest.fixture
def checkpoint(source, tmp_path):
    """Two ranks' real files, committed with checksums."""
    store = RunDir(tmp_path).checkpoints
    path = shutil.copytree(source, store.path_for(3, 1), ignore=lambda *_: [MARKER])
    contents = {file.name: file.read_bytes() for file in path.iterdir()}
    sizes, checksums = ({name: of(content) for name, content in contents.items()} for of in (len, zlib.crc32))
    return store.commit(1, TrainState(step=3, samples=12), sizes, checksums).path


def damaged(path):
    return [Path(problem.file).name for problem in verify(path).damaged]


def test_verify_imports_no_torch():
    code = "import sys, kubetron_trainer.checkpoints.verify; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_whole_checkpoint_passes_in_parts_of_any_size(checkpoint, monkeypatch, capsys):
    monkeypatch.setattr(command, "_PART_BYTES", 9999)
    monkeypatch.setattr(command.signal, "signal", lambda *_: None)
    command.main(str(checkpoint.parents[1]), "table")
    assert capsys.readouterr().out == f"{checkpoint}: whole\n"


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    "spoil",
    [
        lambda file: flip(file, 11),
        lambda file: flip(file, file.stat().st_size - 1),
        lambda file: file.write_bytes(file.read_bytes() + b"\n"),
        lambda file: os.truncate(file, file.stat().st_size - 1),
        Path.unlink,
    ],
    ids=["header", "last byte", "appended", "cut", "missing"],
)
def test_only_the_damaged_file_is_named(spoil, name, checkpoint):
    spoil(checkpoint / name)
    assert damaged(checkpoint) == [name]


@pytest.mark.parametrize("other", [".metadata", MARKER])
def test_damage_to_the_index_or_the_marker_hides_no_other(other, checkpoint):
    flip(*place_of_values(checkpoint, file="__1_"))
    flip(checkpoint / other, 40)
    assert damaged(checkpoint) == sorted([other, "__1_0.distcp"])


def test_every_byte_of_the_marker_is_covered(checkpoint):
    for offset in range((checkpoint / MARKER).stat().st_size):
        flip(checkpoint / MARKER, offset, offset % 8)
        with pytest.raises(DamagedCheckpointError, match=MARKER):
            read_checkpoint(checkpoint)
        flip(checkpoint / MARKER, offset, offset % 8)
    assert json.loads((checkpoint / MARKER).read_text())["position"]["samples"] == 12


def test_a_volume_that_fails_is_told_from_damage(checkpoint, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(command, "checksum_in_file", fail)
    found = verify(checkpoint)
    assert (found.status, found.damaged, found.has_failed) == ("unreadable", [], True)


def test_a_save_in_progress_is_no_damage(checkpoint):
    for name in (MARKER, "metadata.json"):
        (checkpoint / name).unlink()
    assert (verify(checkpoint).status, verify(checkpoint).has_failed) == ("unfinished", False)


def test_it_takes_a_run_its_checkpoints_or_one_of_them_and_nothing_else(checkpoint, tmp_path):
    assert [find_checkpoints(path) for path in (checkpoint, checkpoint.parent, tmp_path)] == [
        [checkpoint]
    ] * 3
    (tmp_path / "export").mkdir()
    (tmp_path / "export" / MARKER).touch()
    for name, words in {"export": "neither a run nor a checkpoint", "absent": "not a folder"}.items():
        with pytest.raises(NoCheckpointError, match=words):
            find_checkpoints(tmp_path / name)


def test_an_adapters_sparse_copy_of_its_base_is_checked_for_its_weights(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(base_copy, "_link", lambda *_: False)
    recipe = recipe_of({"initFrom": {"checkpoint": str(tmp_path)}, "peft": {"method": "lora"}})
    copy = base_copy.keep(RunDir(tmp_path / "adapter"), recipe, read_checkpoint(checkpoint)).path
    assert (find_checkpoints(tmp_path / "adapter"), verify(copy).status) == ([copy], "whole")
    file, offset = place_of_values(copy, "decoder")
    flip(file, offset)
    assert damaged(copy) == [file.name]


def cause_of_reading(checkpoint, generation):
    store = RunDir(checkpoint.parents[1]).checkpoints
    with pytest.raises(TrainingError) as failure, store.noting_failed_loads(generation):
        CheckpointIndex(read_checkpoint(checkpoint))
    return failure.value.cause


def test_free_restarts_end_if_a_node_goes_on_misreading(checkpoint):
    flip(checkpoint / ".metadata", 99)
    causes = [cause_of_reading(checkpoint, 2 + number) for number in range(FREE_FINDINGS + 1)]
    assert causes == [Cause.DAMAGED_CHECKPOINT] * FREE_FINDINGS + [Cause.STORAGE_ERROR]


def test_damage_in_what_was_just_saved_is_charged_to_the_volume(checkpoint):
    flip(checkpoint / ".metadata", 99)
    assert cause_of_reading(checkpoint, 1) == Cause.STORAGE_ERROR
    assert RunDir(checkpoint.parents[1]).checkpoints.newest() is None


def test_the_trainer_calls_nothing_that_unpickles_a_file():
    unsafe = re.compile(
        r"(pickle|torch|dist_checkpointing|checkpoint)\.load\b|allow_pickle|FileSystemReader"
        r"|load_(tensors_metadata|sharded_metadata|common|plain_tensors)|BlendedMegatronDatasetBuilder"
    )
    found = {
        f"{path.name}: {ast.unparse(node)}"
        for path in Path(kubetron_trainer.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Call) and unsafe.search(ast.unparse(node))
    }
    assert found == set()
