"""The backend `trainjob`, for Kubeflow Trainer 2."""

from kubetron.manifests import kinds, names
from kubetron.manifests.backends.job import JobBackend
from kubetron.manifests.backends.jobset import JobSetBackend
from kubetron.manifests.kinds import Kind
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Launch, digest

ANCESTOR_LABEL = "trainer.kubeflow.org/trainjob-ancestor-step"


class TrainJobBackend(JobBackend):
    """A TrainJob, and a TrainingRuntime of its own that holds what the backend `jobset` would make.

    A TrainJob alone can set neither a Job's retries nor much of a pod. The runtime names no framework, so
    Trainer adds no settings for torchrun.
    """

    name = "trainjob"
    kind = kinds.TRAINJOB
    container = "node"  # Trainer insists
    tried_as = ("jobset", "job")  # its webhook refuses a TrainJob whose runtime does not exist
    deletes_in_foreground = False  # Trainer would make the JobSet again while the TrainJob waits for it to go

    def spec(self, template: Json, nodes: int) -> Json:
        runtime = {"name": _runtime_name(template), "kind": kinds.TRAINING_RUNTIME.name}
        return {"runtimeRef": runtime, "trainer": {"numNodes": nodes}}

    def companions(self, template: Json, launch: Launch) -> list[Json]:
        metadata = names.companion_metadata(launch) | {"name": _runtime_name(template)}
        nodes, (trainer, *others) = launch.recipe.resources.nodes, template["spec"]["containers"]
        pod = template["spec"] | {"containers": [trainer | {"name": self.container}, *others]}
        jobset = JobSetBackend().spec(template | {"spec": pod}, nodes)
        jobset["replicatedJobs"][0]["template"]["metadata"] = {"labels": {ANCESTOR_LABEL: "trainer"}}
        spec = {
            "mlPolicy": {"numNodes": nodes},
            "template": {"metadata": {"labels": names.launch_labels(launch)}, "spec": jobset},
        }
        return [kinds.TRAINING_RUNTIME.new(metadata, spec=spec)]

    def pod_count(self, spec: Json) -> int:
        return int(spec["trainer"]["numNodes"])

    def children(self, workload_name: str) -> list[tuple[Kind, str]]:
        return [(kinds.JOBSET, workload_name), *JobSetBackend().children(workload_name)]


def _runtime_name(template: Json) -> str:
    """A name that follows the contents: Trainer reads from a cache, which may still hold the last runtime."""
    return f"{template['metadata']['labels'][names.RECIPE_LABEL]}-{digest(template)[:8]}"
