import os
from functools import partial
from pathlib import Path

import pytest

from tests.support import api, markers
from tests.support.cluster import WORKLOAD_CRDS, WORKLOAD_RESOURCES, has_backend, kubectl
from tests.support.waiting import wait_for


@pytest.fixture(scope="module")
def upstream_crds(chart):
    """The JobSet and PyTorchJob kinds. Where the cluster lacks them, they come without their controllers."""
    markers.require(markers.exclusive)  # other runs would choose a JobSet, which nothing then starts
    missing = [backend for backend in WORKLOAD_CRDS if not has_backend(backend)]
    folder = os.environ.get("KUBETRON_UPSTREAM_CRDS")
    if missing and not folder:
        pytest.skip("neither the cluster nor KUBETRON_UPSTREAM_CRDS has the JobSet and PyTorchJob CRDs")
    try:
        for backend in missing:
            (definition,) = Path(folder, backend).glob("*.yaml")
            kubectl("apply", "--server-side", "-f", definition)
            # Not `kubectl wait`, which fails on a CRD that has no conditions yet.
            wait_for(partial(api.exists, WORKLOAD_RESOURCES[backend]))
        yield
    finally:
        for backend in missing:
            kubectl("delete", "crd", WORKLOAD_CRDS[backend], "--ignore-not-found")
