"""What the tiers share. The cluster fixtures are used only by tests/cluster and tests/e2e."""

import os
from uuid import uuid4

import pytest
from hypothesis import settings

from tests.support.cluster import WORKLOAD_KINDS, Namespace, has_backend, install_chart, kubectl

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def chart():
    # These tests install and delete things across the cluster, so they never take whichever is current.
    if "KUBETRON_CLUSTER" not in os.environ:
        pytest.fail("run these tests with `make test-cluster`, or inside `hack/cluster.sh run`")
    install_chart()


@pytest.fixture
def namespace(chart):
    """Fresh, and at the restricted Pod Security level."""
    name = f"test-{uuid4().hex[:8]}"
    metadata = {"name": name, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
    kubectl("create", "-f", "-", stdin={"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
    yield Namespace(name)
    kubectl("delete", "namespace", name, "--wait=false", "--ignore-not-found")


@pytest.fixture(params=WORKLOAD_KINDS)
def backend(request, chart):
    """Each backend whose controller is in the cluster."""
    if not has_backend(request.param):
        pytest.skip(f"the cluster has no {WORKLOAD_KINDS[request.param]} controller")
    return request.param
