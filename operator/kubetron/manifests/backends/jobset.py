"""The backend `jobset`."""

from kubetron.manifests import kinds
from kubetron.manifests.backends.job import JobBackend
from kubetron.recipe.base import Json

REPLICATED_JOB = "node"


class JobSetBackend(JobBackend):
    """A JobSet of one Indexed Job."""

    name = "jobset"
    kind = kinds.JOBSET
    tried_as = ("jobset", "job")

    def spec(self, template: Json, nodes: int) -> Json:
        job = {"spec": super().spec(template, nodes)}
        return {
            "network": {"enableDNSHostnames": False},  # only the leader needs a name, and it has our Service
            "replicatedJobs": [{"name": REPLICATED_JOB, "replicas": 1, "template": job}],
        }

    def pod_count(self, spec: Json) -> int:
        return super().pod_count(spec["replicatedJobs"][0]["template"]["spec"])

    def children(self, workload_name: str) -> list[tuple[kinds.Kind, str]]:
        return [(kinds.JOB, f"{workload_name}-{REPLICATED_JOB}-0")]
