"""A JobSet of one Indexed Job."""

from kubetron.manifests import job
from kubetron.recipe.launch import Launch
from kubetron.recipe.section import Json

REPLICATED_JOB = "node"


def spec(launch: Launch) -> Json:
    return {
        "network": {"enableDNSHostnames": False},  # only the leader needs a name, and it has our Service
        "replicatedJobs": [{"name": REPLICATED_JOB, "replicas": 1, "template": {"spec": job.spec(launch)}}],
    }


def job_name(jobset_name: str) -> str:
    return f"{jobset_name}-{REPLICATED_JOB}-0"
