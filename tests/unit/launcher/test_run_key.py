"""Which key files a follower trusts."""

import os
from dataclasses import replace

import pytest

from kubetron_trainer.errors import TrainingError
from kubetron_trainer.launcher.config import LauncherConfig
from kubetron_trainer.launcher.run_key import RunKey
from tests.support.recipes import launch_of, tiny


@pytest.fixture
def config(tmp_path):
    launch = launch_of(tiny(resources={"nodes": 2}))
    return replace(LauncherConfig.standalone(launch, tmp_path / "run"), agent_count=2)


@pytest.fixture
def key(config):
    made = RunKey.generate(config)
    made.post(config)
    return made


def show_files_as(monkeypatch, *, mode=None, uid=None, only=None):
    """Stands for a file system that reports that mode or owner, for all files or for one."""
    fstat = os.fstat

    def changed(descriptor):
        found = list(fstat(descriptor))
        if only is None or found[1] == only.stat().st_ino:
            found[0], found[4] = mode or found[0], uid or found[4]
        return os.stat_result(found)

    monkeypatch.setattr(os, "fstat", changed)


@pytest.mark.parametrize(
    ("mode", "in_slurm", "in_pod"),
    [(0o600, True, True), (0o660, False, True), (0o604, False, False), (0o602, False, False)],
)
def test_only_a_pods_key_may_be_open_to_its_group_and_none_to_others(config, key, mode, in_slurm, in_pod):
    config.run_dir.key(key.id).chmod(mode)
    assert (key.is_posted(config), key.is_posted(replace(config, is_pod=True))) == (in_slurm, in_pod)


@pytest.mark.parametrize("is_pod", [False, True])
def test_another_users_key_is_not_trusted(config, key, monkeypatch, is_pod):
    show_files_as(monkeypatch, uid=os.geteuid() + 1, only=config.run_dir.key(key.id))
    with pytest.raises(PermissionError, match="not this user's alone"):
        RunKey.read(replace(config, is_pod=is_pod), key.id)


def test_a_link_a_pipe_or_other_bytes_in_its_place_are_not_trusted_and_are_replaced(config, key, tmp_path):
    path = config.run_dir.key(key.id)
    moved = path.rename(tmp_path / "moved")
    for plant in (lambda: path.symlink_to(moved), lambda: os.mkfifo(path, 0o600), lambda: path.touch(0o600)):
        plant()
        assert not key.is_posted(config)
        key.post(config)
        assert RunKey.read(config, key.id) == key
        path.unlink()


def test_the_key_of_another_launch_in_the_folder_is_not_trusted(config, key):
    other = replace(config, launch=launch_of(tiny(resources={"nodes": 2}, attempt=1)))
    with pytest.raises(PermissionError, match="another run or edit"):
        RunKey.read(other, key.id)


def test_a_volume_that_maps_every_user_to_one_serves(config, monkeypatch):
    show_files_as(monkeypatch, uid=os.geteuid() + 1)
    key = RunKey.generate(config)
    key.post(config)
    assert RunKey.read(config, key.id) == key


def test_a_volume_with_no_modes_serves_pods_and_gets_no_key_under_slurm(config, monkeypatch):
    show_files_as(monkeypatch, mode=0o100777)
    key, pod = RunKey.generate(config), replace(config, is_pod=True)
    with pytest.raises(TrainingError, match="mode 600 gets 777"):
        key.post(config)
    assert list(config.run_dir.path.iterdir()) == []
    key.post(pod)
    assert RunKey.read(pod, key.id) == key
