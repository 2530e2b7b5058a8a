"""A Kubeflow PyTorchJob."""

from kubetron.manifests.pod import pod_template
from kubetron.recipe.launch import Launch
from kubetron.recipe.section import Json

INDEX_LABEL = "training.kubeflow.org/replica-index"
CONTAINER = "pytorch"  # Kubeflow insists


def spec(launch: Launch) -> Json:
    """Workers only: a Master would shift every rank. Under `Never`, a lost pod would fail the job."""
    template = pod_template(launch, INDEX_LABEL)
    template["spec"]["containers"][0]["name"] = CONTAINER
    worker = {"replicas": launch.recipe.resources.nodes, "restartPolicy": "OnFailure", "template": template}
    return {"pytorchReplicaSpecs": {"Worker": worker}}
