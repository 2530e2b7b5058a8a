"""What a launcher of format 1 left on the volume."""

import os
import signal
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

from kubetron import __version__
from kubetron.cli.app import main
from kubetron.recipe.launch import Launch
from kubetron.report import Identity
from kubetron_trainer.launcher.leader.fault_log import FaultLog
from kubetron_trainer.launcher.stale_pods import Roster
from kubetron_trainer.storage.ownership import record_launch, take_run_dir
from kubetron_trainer.storage.run_dir import RunDir
from kubetron_trainer.storage.train_state import TrainState
from tests.stored.replay import RUNS, V1, read_json, unpack


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("workspace"))


def identity_in(path):
    return Identity.model_validate(read_json(path)["identity"])


def launch_by_the_command(name):
    """What `kubetron run` hands to the launcher, for the user's own file and the stored folder."""

    def launcher(_, words, variables):
        (frozen,) = (word for word in words if word.startswith("/dev/fd/"))
        raise SystemExit(Launch.parse(Path(frozen).read_text()))

    with (
        patch.object(sys, "argv", ["kubetron", "run", f"{name}.yaml", f"--output={name}"]),
        patch.object(os, "execve", launcher),
        patch.object(signal, "pthread_sigmask"),
        patch.object(signal, "signal"),
        pytest.raises(SystemExit) as ending,
    ):
        main()
    return ending.value.code


@pytest.mark.parametrize("name", RUNS)
def test_the_same_file_takes_its_folder_again_and_resolves_as_it_did(name, tmp_path, monkeypatch):
    monkeypatch.chdir(unpack(tmp_path))
    folder = tmp_path / name
    marker, recipe = read_json(folder / "run.json"), (folder / "recipe.yaml").read_text()
    launch = launch_by_the_command(name)
    take_run_dir(RunDir(folder), launch)
    record_launch(RunDir(folder), launch, TrainState())
    assert read_json(folder / "run.json").items() >= (marker | {"uid": launch.owner.uid}).items()
    assert (folder / "recipe.yaml").read_text() == recipe.replace("trainer:0.1.0", f"trainer:{__version__}")


@pytest.mark.parametrize("name", RUNS)
def test_faults_open_whole(name, workspace, tmp_path):
    folder = workspace / name
    FaultLog.load(RunDir(folder), identity_in(folder / "faults.json")).store(RunDir(tmp_path))
    assert read_json(tmp_path / "faults.json") == read_json(folder / "faults.json")


@pytest.mark.parametrize(("name", "outcome"), [("finished", "Succeeded"), ("bert", "Failed")])
def test_a_result_opens_whole(name, outcome, workspace):
    folder = workspace / name
    result = RunDir(folder).read_result(identity_in(folder / "result.json"))
    assert result.outcome == outcome
    assert result.to_json() == read_json(folder / "result.json")


def test_a_roster_opens_whole(tmp_path):
    Roster.load(RunDir(V1 / "cluster/llama")).store(RunDir(tmp_path))
    assert read_json(tmp_path / "roster.json") == read_json(V1 / "cluster/llama/roster.json")
