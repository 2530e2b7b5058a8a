"""The backend `jobset`."""

from kubetron.manifests import kinds
from kubetron.manifests.backends.job import JobBackend
from kubetron.recipe.base import Json

REPLICATED_JOB = "node"


class JobSetBackend(JobBackend):
    """A JobSet of one Indexed Job."""

    name = "jobset"
    kind = kinds.JOBSET

    def spec(self, template: Json, nodes: int) -> Json:
        job = {"spec": super().spec(template, nodes)}
        return {
            "network": {"enableDNSHostnames": False},  # only the leader needs a name, and it has our Service
            "replicatedJobs": [{"name": REPLICATED_JOB, "replicas": 1, "template": job}],
        }

    def pod_count(self, spec: Json) -> int:
        return super().pod_count(spec["replicatedJobs"][0]["template"]["spec"])

    def child_name(self, workload_name: str) -> str:
        return f"{workload_name}-{REPLICATED_JOB}-0"
