"""These tests need one GPU. KUBETRON_TEST_DEVICE=cpu tries the tests themselves without one."""

import fcntl
import hashlib
import shutil

import pytest

from tests.gpu.ranks import share_the_device
from tests.gpu.runs import DEVICE
from tests.training import harness

HAS_DEVICE = DEVICE == "cpu" or shutil.which("nvidia-smi")


def pytest_runtest_setup(item):
    if not HAS_DEVICE:
        pytest.skip("this machine has no NVIDIA GPU")


@pytest.fixture
def shared_device(monkeypatch):
    share_the_device(monkeypatch)


@pytest.fixture
def baseline(shared_device, tmp_path_factory, worker_id):
    """An unbroken run on the device, made once for each set of changes by the first worker to ask."""
    own = tmp_path_factory.getbasetemp()
    shared = own if worker_id == "master" else own.parent

    def run_once(*changes, ranks=1):
        folder = shared / f"baseline-{hashlib.sha256(repr((changes, ranks)).encode()).hexdigest()[:16]}"
        with folder.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                harness.run(tmp_path_factory.mktemp("baseline"), *changes, ranks=ranks).folder.rename(folder)
        return harness.Run(folder, [], [])

    return run_once
