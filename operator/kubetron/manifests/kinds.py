"""The kinds of object that Kubetron reads or makes, and where the API server keeps them."""

from dataclasses import dataclass

from kubetron.recipe.base import Json
from kubetron.recipe.schema.spec import API_VERSION, PROFILE_KIND, RECIPE_KIND


@dataclass(frozen=True)
class Kind:
    """A kind of Kubernetes object, at one API version."""

    api_version: str
    name: str

    @property
    def plural(self) -> str:
        word = self.name.lower()
        return f"{word[:-1]}ies" if word.endswith("y") else f"{word}es" if word.endswith("s") else f"{word}s"

    @property
    def group_path(self) -> str:
        return f"/{'apis' if '/' in self.api_version else 'api'}/{self.api_version}"

    def path(self, namespace: str | None) -> str:
        scope = f"/namespaces/{namespace}" if namespace else ""
        return f"{self.group_path}{scope}/{self.plural}"

    @classmethod
    def of(cls, body: Json) -> "Kind":
        return cls(body["apiVersion"], body["kind"])

    def new(self, metadata: Json, **fields: object) -> Json:
        """An object of this kind."""
        return {"apiVersion": self.api_version, "kind": self.name, "metadata": metadata, **fields}


RECIPE = Kind(API_VERSION, RECIPE_KIND)
PROFILE = Kind(API_VERSION, PROFILE_KIND)
PVC = Kind("v1", "PersistentVolumeClaim")
CONFIG_MAP = Kind("v1", "ConfigMap")
EVENT = Kind("v1", "Event")
NAMESPACE = Kind("v1", "Namespace")
NODE = Kind("v1", "Node")
POD = Kind("v1", "Pod")
LIMIT_RANGE = Kind("v1", "LimitRange")
RESOURCE_QUOTA = Kind("v1", "ResourceQuota")
POD_TEMPLATE = Kind("v1", "PodTemplate")
SECRET = Kind("v1", "Secret")
SERVICE = Kind("v1", "Service")
VOLUME = Kind("v1", "PersistentVolume")
DEPLOYMENT = Kind("apps/v1", "Deployment")
LEASE = Kind("coordination.k8s.io/v1", "Lease")
NETWORK_POLICY = Kind("networking.k8s.io/v1", "NetworkPolicy")
WEBHOOKS = Kind("admissionregistration.k8s.io/v1", "ValidatingWebhookConfiguration")
CLUSTER_ROLE = Kind("rbac.authorization.k8s.io/v1", "ClusterRole")
PRIORITY_CLASS = Kind("scheduling.k8s.io/v1", "PriorityClass")
RUNTIME_CLASS = Kind("node.k8s.io/v1", "RuntimeClass")
STORAGE_CLASS = Kind("storage.k8s.io/v1", "StorageClass")
DEVICE_CLASS = Kind("resource.k8s.io/v1", "DeviceClass")
RESOURCE_CLAIM = Kind("resource.k8s.io/v1", "ResourceClaim")
RESOURCE_SLICE = Kind("resource.k8s.io/v1", "ResourceSlice")
# OpenShift's, which is only ever looked for. Its name is given in the singular, so that `plural` is right.
SECURITY_CONTEXT_CONSTRAINTS = Kind("security.openshift.io/v1", "SecurityContextConstraint")
JOB = Kind("batch/v1", "Job")
JOBSET = Kind("jobset.x-k8s.io/v1alpha2", "JobSet")
PYTORCHJOB = Kind("kubeflow.org/v1", "PyTorchJob")
TRAINJOB = Kind("trainer.kubeflow.org/v1alpha1", "TrainJob")
TRAINING_RUNTIME = Kind("trainer.kubeflow.org/v1alpha1", "TrainingRuntime")
COMPUTE_DOMAIN = Kind("resource.nvidia.com/v1beta1", "ComputeDomain")
PROVISIONING_REQUEST = Kind("autoscaling.x-k8s.io/v1", "ProvisioningRequest")
KAI_POD_GROUP = Kind("scheduling.run.ai/v2alpha2", "PodGroup")
VOLCANO_POD_GROUP = Kind("scheduling.volcano.sh/v1beta1", "PodGroup")


@dataclass(frozen=True)
class Companion:
    """An add-on's kind, of which a workload may need an object made before it."""

    advice: str
    """What to do where the cluster does not serve the kind."""
    is_part_of_workload: bool = False
    """Whether it stays with the workload of a run that has ended. Otherwise it goes with the last pod."""


# The chart's role must get, list, create and delete each.
COMPANIONS = {
    COMPUTE_DOMAIN: Companion("install NVIDIA's DRA driver"),
    KAI_POD_GROUP: Companion("install KAI Scheduler, or choose another scheduling.placer"),
    TRAINING_RUNTIME: Companion(
        "install Kubeflow Trainer 2, or choose another scheduling.backend", is_part_of_workload=True
    ),
    VOLCANO_POD_GROUP: Companion("install Volcano, or choose another scheduling.placer"),
}
