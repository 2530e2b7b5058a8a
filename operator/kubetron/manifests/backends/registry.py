"""The table of backends."""

from collections.abc import Mapping, Sequence

from kubetron.manifests.backends.base import Backend
from kubetron.manifests.backends.job import JobBackend
from kubetron.manifests.backends.jobset import JobSetBackend
from kubetron.manifests.backends.pytorchjob import PyTorchJobBackend
from kubetron.manifests.backends.trainjob import TrainJobBackend
from kubetron.recipe.base import Json
from kubetron.recipe.schema.runtime import BackendName

BACKENDS: dict[BackendName, Backend] = {
    backend.name: backend
    for backend in (JobSetBackend(), PyTorchJobBackend(), JobBackend(), TrainJobBackend())
}
BACKENDS_BY_KIND = {backend.kind.name: backend for backend in BACKENDS.values()}


def trainer_among(statuses: Sequence[Json], pod_labels: Mapping[str, str]) -> Json:
    """The trainer's, of the statuses of a pod's containers. A sidecar may have another backend's name."""
    by_name = {status["name"]: status for status in statuses}
    likeliest = sorted(BACKENDS.values(), key=lambda backend: backend.index_label not in pod_labels)
    return next((by_name[backend.container] for backend in likeliest if backend.container in by_name), {})
