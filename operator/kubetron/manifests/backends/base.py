"""The Backend interface: all that the operator must know of a kind of workload."""

from abc import ABC, abstractmethod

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

    def child_name(self, workload_name: str) -> str | None:
        """The object between the workload and its pods, if any, which gets the events about making them."""
        return None
