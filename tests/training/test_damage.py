"""Every reader of a checkpoint checks what it reads, and runs none of its pickles."""

import io
import json
import pickle
import random
import shutil
import subprocess
import sys
import zlib
from contextlib import suppress

import numpy as np
import pytest

from kubetron.recipe import yaml_io
from kubetron.recipe.schema.spec import API_VERSION
from kubetron.report import Cause, SavedCheckpoint
from kubetron_trainer.checkpoints.verify import verify
from kubetron_trainer.data.cache import cached
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.storage import retention
from kubetron_trainer.storage.checkpoint_store import MARKER
from kubetron_trainer.storage.damage import DamagedCheckpointError
from kubetron_trainer.storage.run_dir import RunDir
from tests.support.damage import MakesFolder, flip, forge_marker, pickle_that_makes, place_of_values
from tests.training.harness import TINY, RankError, in_worker, read_metrics, recipe_of, run
from tests.training.served import export_command

SAVES = {"checkpoint": {"everySteps": 2}, "parallelism": {"tensor": 2}}
ONE_STEP = {"training": {"steps": 1}}
WEIGHT, MOMENT = "optimizer.state.param.", "optimizer.state.exp_avg."


@pytest.fixture
def folder(baseline_of_two, tmp_path):
    """A finished run of two ranks, with checkpoints of steps 2 and 4."""
    return shutil.copytree(baseline_of_two.folder, tmp_path / "run")


@pytest.fixture(scope="module")
def baseline_of_two(tmp_path_factory):
    return run(tmp_path_factory.mktemp("whole"), SAVES, ranks=2)


def at(folder, step):
    return RunDir(folder).checkpoints.path_for(step, 1)


def damage(folder, step, key=WEIGHT, file=""):
    place = place_of_values(at(folder, step), key, file)
    flip(*place)
    return place


def finds_damage(file, folder, *changes, ranks=1):
    """The generation that finds damage ends, and the launcher starts another at no charge."""
    with pytest.raises(RankError, match=f"{file} does not match its checksum") as failure:
        run(folder, *changes, ranks=ranks)
    assert failure.value.cause == Cause.DAMAGED_CHECKPOINT
    return failure.value.rank


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_damage_that_one_rank_sees_sends_all_back_to_the_checkpoint_before(baseline_of_two, folder):
    file, _ = damage(folder, 4, f"{MOMENT}decoder.layers.mlp.linear_fc2", "__1_")
    longer = {"training": {"steps": 5}}
    assert finds_damage(file, folder, SAVES, longer, ranks=2) == 1
    resumed = run(folder, SAVES, longer, ranks=2)
    assert resumed.told(SavedCheckpoint)[0].step == 2
    assert f"a damaged checkpoint is passed over: {file}" in resumed.channels[0].warnings[0]
    assert resumed.column("loss")[:4] == baseline_of_two.column("loss")


def test_the_command_trains_a_damaged_last_step_again_with_no_restart_to_spare(baseline, tmp_path):
    saves = {"checkpoint": {"everySteps": 2}}
    folder = shutil.copytree(baseline(saves).folder, tmp_path / "run")
    file, _ = damage(folder, 4, MOMENT)
    spec = TINY | saves | {"recovery": {"maxRestarts": 0}}
    recipe = {"apiVersion": API_VERSION, "kind": "TrainingRecipe", "metadata": {"name": "test"}, "spec": spec}
    done = subprocess.run(
        [sys.executable, "-c", "from kubetron.cli.app import main; main()", "run", "-", "--output", folder],
        input=yaml_io.dump_all([recipe]),
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    assert f"a damaged checkpoint is passed over: {file}" in done.stderr
    assert f"training from {at(folder, 2)}" in done.stdout
    result = json.loads((folder / "result.json").read_text())
    assert result["restarts"]["byCause"] == {"DamagedCheckpoint": 1}
    assert verify(folder / result["checkpoint"]["path"]).status == "whole"
    assert read_metrics(folder) == baseline(saves).metrics


def test_if_all_are_damaged_none_is_deleted_and_a_repair_is_enough(folder):
    places = [damage(folder, step) for step in (4, 2)]
    before, longer = contents(folder / "checkpoints"), {"training": {"steps": 5}}
    for file, _ in places:
        finds_damage(file, folder, longer)
    with pytest.raises(RankError, match=f"every checkpoint is damaged.*{places[0][0]}"):
        run(folder, longer)
    assert contents(folder / "checkpoints") == before

    flip(*places[1])
    store = RunDir(folder).checkpoints
    retention.prune(store, 4, 4, recipe_of({"checkpoint": {"keepLast": 1}}), healthy_step=4)
    assert [found.step for found in store.intact()] == [2]
    flip(*places[0])
    assert [found.step for found in store.intact()] == [4, 2]


def test_init_from_passes_over_damage_unless_it_names_the_step(folder, tmp_path):
    file, _ = damage(folder, 4)
    before, start = contents(folder), {"initFrom": {"checkpoint": str(folder)}}
    finds_damage(file.relative_to(folder), tmp_path / "next", ONE_STEP, start)  # in its own copy
    with pytest.raises(RankError, match=f"initFrom.checkpoint is damaged: {file}") as failure:
        run(tmp_path / "next", ONE_STEP, start, {"initFrom": {"step": 4}})
    assert failure.value.cause == Cause.BAD_CONFIGURATION
    tuned = run(tmp_path / "next", ONE_STEP, start, {"peft": {"method": "lora"}})
    assert f"initFrom: a damaged checkpoint is passed over: {file}" in tuned.channels[0].warnings[0]
    assert RunDir(tuned.folder).checkpoints.newest().state.base_step == 2
    assert {path: content for path, content in contents(folder).items() if path in before} == before

    file, _ = damage(folder, 2, "decoder")
    with pytest.raises(RankError, match=f"is damaged: {file}"):
        in_worker(export_command, tuned.folder, tmp_path / "merged")


def export_as_damage_spreads(folder, output):
    def attempt(name, **options):
        try:
            return export_command(folder, output / name, **options)
        except TrainingError as error:
            return str(error)

    damage(folder, 4, MOMENT)
    found = [attempt("moment")]
    damage(folder, 4)
    found += [attempt("weight"), attempt("named", step=4), attempt("earlier", step=2)]
    damage(folder, 2)
    return [*found, attempt("none")]


def test_an_export_checks_just_what_it_reads_and_gives_way_loudly(folder, tmp_path):
    moment, weight, named, earlier, none = in_worker(export_as_damage_spreads, folder, tmp_path)
    assert (moment[0], [warning for warning in moment[1] if "damaged" in warning]) == (4, [])
    assert weight[0] == 2
    assert sum(f"passed over: {at(folder, 4)}/__" in warning for warning in weight[1]) == 1
    assert earlier == (2, moment[1])
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("weight", "earlier")}) == 1
    assert f"is damaged: {at(folder, 4)}/__" in named
    assert "is damaged" in none
    assert sorted(path.name for path in tmp_path.iterdir()) == ["earlier", "moment", "run", "weight"]
    assert not (folder / "damage").exists()


def test_an_export_notices_a_damaged_weight_though_it_takes_adams_copy(folder, tmp_path):
    flip(*place_of_values(at(folder, 4), "decoder.final_layernorm.weight"))
    step, warnings = in_worker(export_command, folder, tmp_path / "out")
    assert (step, any("passed over" in warning for warning in warnings)) == (2, True)


def test_a_runs_own_export_passes_over_a_damaged_best_checkpoint(tmp_path):
    best = {"checkpoint": {"everySteps": 1, "keepLast": "all", "monitor": "trainLoss"}}
    losses = run(tmp_path, best, {"optimizer": {"lr": 1e-9}}).column("loss")
    first, second, *_ = sorted(range(1, 5), key=lambda step: losses[step - 1])
    assert first != 4
    file, _ = damage(tmp_path, first)
    exported = {"optimizer": {"lr": 1e-9}, "export": {"format": "huggingface", "from": "best"}}
    finds_damage(file, tmp_path, best, exported)
    assert any(f"passed over: {file}" in said for said in run(tmp_path, best, exported).channels[0].warnings)
    assert json.loads((tmp_path / "export" / MARKER).read_text())["step"] == second


def read_all(path):
    import torch

    from kubetron_trainer.checkpoints.reader import Destination, TensorReader
    from kubetron_trainer.storage.checkpoint_store import read_checkpoint

    reader = TensorReader(read_checkpoint(path))
    tensors = {key: torch.zeros(stored.shape) for key, stored in reader.tensors.items()}
    reader.fill(Destination(key, (0,) * values.ndim, values) for key, values in tensors.items())
    return tensors


def blame_for_flips(path, places):
    blamed = []
    for file, offset, bit in places:
        flip(file, offset, bit)
        try:
            read_all(path)
            blamed.append(None)
        except DamagedCheckpointError as error:
            blamed.append((error.file, [problem.file for problem in verify(path).damaged]))
        flip(file, offset, bit)
    return blamed


def test_a_load_and_verify_name_the_file_of_any_flipped_bit(folder):
    draw = random.Random(0)
    files = [file for file in sorted(at(folder, 4).iterdir()) if file.stat().st_size]
    places = [
        (file, offset, draw.randrange(8))
        for file in files
        for size in [file.stat().st_size]
        for offset in (0, size - 1, *draw.sample(range(size), 6))
    ]
    assert len(files) == 5
    assert in_worker(blame_for_flips, at(folder, 4), places) == [(file, [str(file)]) for file, _, _ in places]


def test_the_shard_of_another_step_is_damage_though_its_archives_are_whole(folder):
    shutil.copy(at(folder, 2) / "__1_0.distcp", at(folder, 4))
    with pytest.raises(RankError, match=r"__1_0\.distcp does not match its checksum"):
        in_worker(read_all, at(folder, 4))


def equals_what_torch_reads(path):
    import torch
    from torch.distributed import checkpoint

    ours = read_all(path)
    theirs = {key: torch.ones_like(values) for key, values in ours.items()}
    checkpoint.load(theirs, checkpoint_id=path, no_dist=True)
    return len(ours) > 0 and all(torch.equal(ours[key], theirs[key]) for key in ours)


def test_the_format_is_still_torchs_and_the_checksums_are_zlibs(folder):
    assert in_worker(equals_what_torch_reads, at(folder, 4))
    marker = json.loads((at(folder, 4) / MARKER).read_text())
    assert marker["formatVersion"] == 1
    assert marker["fileChecksums"] == {
        name: zlib.crc32((at(folder, 4) / name).read_bytes()) for name in marker["files"]
    }


def plant_pickle(path, place, mark):
    """As one who can write all of the checkpoint would, with every checksum made right."""
    import torch

    index = path / ".metadata"
    if place == ".metadata":
        index.write_bytes(pickle_that_makes(mark)[:-1] + pickle.POP + index.read_bytes())
    elif place == "common.pt":
        torch.save(MakesFolder(mark), path / place)
    else:
        metadata, archive = pickle.loads(index.read_bytes()), io.BytesIO()
        torch.save(MakesFolder(mark), archive)
        entry = next(entry for key, entry in metadata.storage_data.items() if key.fqn.startswith(place))
        with (path / entry.relative_path).open("ab") as file:
            entry.offset, entry.length = file.tell(), file.write(archive.getvalue())
        entry.checksum = zlib.crc32(archive.getvalue())
        index.write_bytes(pickle.dumps(metadata))
    forge_marker(path)


def export_each_with_a_pickle(folder, places):
    said = {}
    for place in places:
        copy = shutil.copytree(folder, folder.with_name(place))
        plant_pickle(at(copy, 4), place, folder.with_name("ran"))
        said[place] = " ".join(export_command(copy, copy / "export")[1])
        with suppress(DamagedCheckpointError):
            read_all(at(copy, 4))
        verify(at(copy, 4))
    return said


def test_no_pickle_in_a_checkpoint_is_run(folder, tmp_path):
    places = {".metadata": True, WEIGHT: True, "common_state": False, "common.pt": False}
    said = in_worker(export_each_with_a_pickle, folder, list(places))
    assert {place: "posix.mkdir, which is never loaded" in said[place] for place in places} == places
    with pytest.raises(RankError, match="never loaded"):
        run(tmp_path / "next", ONE_STEP, {"initFrom": {"checkpoint": str(tmp_path / ".metadata")}})
    assert run(tmp_path / "common_state", {"training": {"steps": 5}}).results == [True]
    assert not (tmp_path / "ran").exists()


def test_a_pickle_in_place_of_a_cached_index_is_refused(tmp_path):
    cached(tmp_path, "order", lambda: np.arange(3))
    (index,) = tmp_path.iterdir()
    (tmp_path / "other").mkdir()
    np.save(tmp_path / "other" / index.name, np.array([MakesFolder(tmp_path / "ran")]), allow_pickle=True)
    with pytest.raises(TrainingError, match="cannot read the index"):
        cached(tmp_path / "other", "order", lambda: np.arange(3))
    assert not (tmp_path / "ran").exists()
