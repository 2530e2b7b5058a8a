import os
from pathlib import Path

import pytest

from tests.support.cluster import WORKLOAD_RESOURCES, has_backend, kubectl


@pytest.fixture(scope="module")
def upstream_crds(chart):
    """The JobSet and PyTorchJob kinds. Where the cluster lacks them, they come without their controllers."""
    missing = [backend for backend in ("jobset", "pytorchjob") if not has_backend(backend)]
    folder = os.environ.get("KUBETRON_UPSTREAM_CRDS")
    if missing and not folder:
        pytest.skip("neither the cluster nor KUBETRON_UPSTREAM_CRDS has the JobSet and PyTorchJob CRDs")
    for backend in missing:
        (definition,) = Path(folder, backend).glob("*.yaml")
        kubectl("apply", "--server-side", "-f", definition)
        kubectl("wait", "--for=condition=Established", f"crd/{WORKLOAD_RESOURCES[backend]}")
    yield
    for backend in missing:
        kubectl("delete", "crd", WORKLOAD_RESOURCES[backend])
