"""What the tiers share. The cluster fixtures are used only by tests/cluster and tests/e2e."""

import fcntl
import os
import sys

import pytest
from hypothesis import settings

from tests.support import markers
from tests.support.cluster import (
    WORKLOAD_CRDS,
    WORKLOAD_KINDS,
    Namespace,
    has_backend,
    install_chart_for_tests,
)
from tests.support.object_store import NO_METADATA_SERVER, cluster_s3, s3, s3_port  # noqa: F401
from tests.support.upstream_crds import upstream_crds  # noqa: F401

# Or each of the many processes that the tests start would compile torch for itself.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# No test may use the cloud credentials of whoever runs it, or look for the machine's.
for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
    del os.environ[name]
os.environ |= NO_METADATA_SERVER

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    markers.running_test = item


@pytest.fixture(scope="session")
def chart(tmp_path_factory, worker_id):
    """Of the workers of pytest-xdist, the first installs it while the others wait."""
    folder = tmp_path_factory.getbasetemp()
    shared = folder if worker_id == "master" else folder.parent
    with (shared / "chart.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (shared / "chart.installed").exists():
            install_chart_for_tests()
            (shared / "chart.installed").touch()


@pytest.fixture
def namespace(chart):
    with Namespace.fresh() as fresh:
        yield fresh


@pytest.fixture(params=["job", *(pytest.param(add_on, marks=pytest.mark.long) for add_on in WORKLOAD_CRDS)])
def backend(request, chart):
    """Each backend whose controller is in the cluster."""
    if not has_backend(request.param):
        pytest.skip(f"the cluster has no {WORKLOAD_KINDS[request.param]} controller")
    return request.param
