"""A Kubeflow PyTorchJob."""

from kubetron.recipe.base import Json

INDEX_LABEL = "training.kubeflow.org/replica-index"
CONTAINER = "pytorch"  # Kubeflow insists
SUSPEND = {"runPolicy": {"suspend": True}}


def spec(template: Json, nodes: int) -> Json:
    """Workers only: a Master would shift every rank. Under `Never`, a lost pod would fail the job."""
    template["spec"]["containers"][0]["name"] = CONTAINER
    worker = {"replicas": nodes, "restartPolicy": "OnFailure", "template": template}
    return {"pytorchReplicaSpecs": {"Worker": worker}}
