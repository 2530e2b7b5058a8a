"""These tests need one GPU. KUBETRON_TEST_DEVICE=cpu tries the tests themselves without one."""

import shutil

import pytest

from tests.gpu.runs import DEVICE


def pytest_runtest_setup(item):
    if DEVICE == "gpu" and not shutil.which("nvidia-smi"):
        pytest.skip("this machine has no NVIDIA GPU")
