"""A JobSet of one Indexed Job."""

from kubetron.manifests.backends import job
from kubetron.recipe.base import Json

REPLICATED_JOB = "node"


def spec(template: Json, nodes: int) -> Json:
    return {
        "network": {"enableDNSHostnames": False},  # only the leader needs a name, and it has our Service
        "replicatedJobs": [
            {"name": REPLICATED_JOB, "replicas": 1, "template": {"spec": job.spec(template, nodes)}}
        ],
    }


def job_name(jobset_name: str) -> str:
    return f"{jobset_name}-{REPLICATED_JOB}-0"
