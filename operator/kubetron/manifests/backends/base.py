"""The Backend interface: all that the operator must know of a kind of workload."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from kubetron.manifests.kinds import Kind
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Launch
from kubetron.recipe.pod_contract import CONTAINER
from kubetron.recipe.schema.runtime import BackendName


class Backend(ABC):
    """A kind of workload, whose controller makes a run's pods and replaces one that is deleted."""

    name: BackendName
    kind: Kind
    index_label: str
    """The label in which its controller writes a pod's index."""
    container: str = CONTAINER
    """The name of the trainer's container."""
    tried_as: Sequence[BackendName]
    """The backends whose dry runs show what admission does to this one, and to what its controller makes."""
    deletes_in_foreground: bool = True
    """Whether a deleted workload stays until its pods have gone."""

    @abstractmethod
    def spec(self, template: Json, nodes: int) -> Json:
        """The spec of a workload of that many pods. It may change `template`."""

    def companions(self, template: Json, launch: Launch) -> list[Json]:
        """The objects of `kinds.COMPANIONS` that a workload of that pod template needs."""
        return []

    def suspend(self, spec: Json) -> Json:
        """That spec, suspended."""
        return spec | {"suspend": True}

    def is_suspended(self, spec: Json) -> bool:
        return bool(spec.get("suspend"))

    def children(self, workload_name: str) -> list[tuple[Kind, str]]:
        """The kind and name of each object between the workload and its pods, from the top."""
        return []
