"""Only `make test-te` collects these tests: they need its environment, and they patch torch for good."""

import os

import pytest

if "KUBETRON_TE" not in os.environ:
    collect_ignore_glob = ["*.py"]


@pytest.fixture(scope="session", autouse=True)
def gpu():
    from tests.te.gpu import Gpu

    return Gpu()
