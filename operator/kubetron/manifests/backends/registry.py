"""The table of backends."""

from kubetron.manifests.backends.base import Backend
from kubetron.manifests.backends.job import JobBackend
from kubetron.manifests.backends.jobset import JobSetBackend
from kubetron.manifests.backends.pytorchjob import PyTorchJobBackend
from kubetron.recipe.schema.runtime import BackendName

BACKENDS: dict[BackendName, Backend] = {
    backend.name: backend for backend in (JobSetBackend(), PyTorchJobBackend(), JobBackend())
}
BACKENDS_BY_KIND = {backend.kind.name: backend for backend in BACKENDS.values()}
TRAINER_CONTAINERS = frozenset(backend.container for backend in BACKENDS.values())
