"""Three kinds of workload, one behavior: each keeps N indexed pods alive."""

from collections.abc import Callable
from dataclasses import dataclass

from kubetron.manifests import kinds, names
from kubetron.manifests.backends import job, jobset, pytorchjob
from kubetron.manifests.placers.base import Scheduling
from kubetron.manifests.pod import pod_template
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Launch
from kubetron.recipe.schema.runtime import Backend


@dataclass(frozen=True)
class WorkloadType:
    kind: kinds.Kind
    index_label: str
    spec: Callable[[Json, int], Json]
    suspend: Json


WORKLOAD_TYPES: dict[Backend, WorkloadType] = {
    "jobset": WorkloadType(kinds.JOBSET, job.INDEX_LABEL, jobset.spec, job.SUSPEND),
    "pytorchjob": WorkloadType(kinds.PYTORCHJOB, pytorchjob.INDEX_LABEL, pytorchjob.spec, pytorchjob.SUSPEND),
    "job": WorkloadType(kinds.JOB, job.INDEX_LABEL, job.spec, job.SUSPEND),
}


def pod_spec(launch: Launch) -> Json:
    """What a placer has to find room for."""
    spec: Json = pod_template(launch, WORKLOAD_TYPES[launch.backend].index_label)["spec"]
    return spec


def workload(launch: Launch, scheduling: Scheduling) -> Json:
    chosen, route = WORKLOAD_TYPES[launch.backend], scheduling.route
    spec = chosen.spec(
        scheduling.apply(pod_template(launch, chosen.index_label)), launch.recipe.resources.nodes
    )
    if route.placer == "kueue":  # or with no Kueue to suspend it, it would run outside every quota
        spec |= chosen.suspend
    labels = names.launch_labels(launch) | route.labels
    return chosen.kind.new(
        names.owned_metadata(launch.owner, names.base_name(launch.owner), labels), spec=spec
    )
