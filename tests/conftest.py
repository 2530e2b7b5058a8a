"""What the tiers share. The cluster fixtures are used only by tests/cluster and tests/e2e."""

import pytest
from hypothesis import settings

from tests.support.cluster import WORKLOAD_KINDS, Namespace, has_backend, install_chart

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def chart():
    install_chart()


@pytest.fixture
def namespace(chart):
    with Namespace.fresh() as fresh:
        yield fresh


@pytest.fixture(params=WORKLOAD_KINDS)
def backend(request, chart):
    """Each backend whose controller is in the cluster."""
    if not has_backend(request.param):
        pytest.skip(f"the cluster has no {WORKLOAD_KINDS[request.param]} controller")
    return request.param
