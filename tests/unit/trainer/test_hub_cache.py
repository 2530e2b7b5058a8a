"""Where a pod's downloads from the hub go."""

import os
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

from kubetron.recipe import pod_contract
from kubetron_trainer import hub
from kubetron_trainer.launcher import main
from kubetron_trainer.storage.run_dir import RunDir
from tests.support.recipes import OWNER, launch_of, tiny

POD = {
    pod_contract.NODE_RANK_VARIABLE: "0",
    pod_contract.NODE_NAME_VARIABLE: "node",
    pod_contract.LEADER_VARIABLE: "127.0.0.1",
}


@pytest.mark.parametrize("folder", [None, "first", "same/for/both"])
@pytest.mark.parametrize("namespace", ["ours", "theirs"])
def test_a_pod_downloads_to_its_namespaces_cache_and_its_runs_folder(
    namespace, folder, tmp_path, monkeypatch
):
    launch = launch_of(
        tiny(storage={"path": folder}), owner=OWNER.model_copy(update={"namespace": namespace})
    )
    (tmp_path / "launch.json").write_text(launch.serialize())
    monkeypatch.setattr(sys, "argv", ["launcher", str(tmp_path / "launch.json")])
    monkeypatch.setattr(main, "start_launcher", lambda config: config.run_dir)
    with patch.dict(os.environ, POD, clear=True):
        run_dir = main.main()
        assert hub.cache_for(run_dir) == Path("/runs", namespace, ".cache/huggingface")
        assert Path(os.environ["HF_HOME"]).is_relative_to(run_dir.path)


def test_a_command_in_a_pod_finds_that_cache_and_elsewhere_the_library_chooses():
    with patch.dict(os.environ, clear=True):
        assert hub.cache_for(RunDir(Path("/runs/ours/first"))) == Path("/runs/ours/.cache/huggingface")
        assert hub.cache_for(RunDir(Path("/home/me/first"))) is None
        os.environ["HF_HUB_CACHE"] = "/elsewhere"
        assert hub.cache_for(RunDir(Path("/runs/ours/first"))) is None
