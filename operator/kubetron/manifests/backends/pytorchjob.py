"""The backend `pytorchjob`."""

from kubetron.manifests import kinds
from kubetron.manifests.backends.base import Backend
from kubetron.recipe.base import Json


class PyTorchJobBackend(Backend):
    """A Kubeflow PyTorchJob of workers only, since a Master would shift every rank."""

    name = "pytorchjob"
    kind = kinds.PYTORCHJOB
    index_label = "training.kubeflow.org/replica-index"
    container = "pytorch"  # Kubeflow insists
    tried_as = ("pytorchjob",)

    def spec(self, template: Json, nodes: int) -> Json:
        template["spec"]["containers"][0]["name"] = self.container
        # Under `Never`, a lost pod would fail the job.
        worker = {"replicas": nodes, "restartPolicy": "OnFailure", "template": template}
        return {"pytorchReplicaSpecs": {"Worker": worker}}

    def suspend(self, spec: Json) -> Json:
        return spec | {"runPolicy": {"suspend": True}}

    def is_suspended(self, spec: Json) -> bool:
        return bool(spec.get("runPolicy", {}).get("suspend"))
