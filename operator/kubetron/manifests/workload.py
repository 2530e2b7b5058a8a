"""Three kinds of workload, one behavior: each keeps N indexed pods alive."""

from collections.abc import Callable
from dataclasses import dataclass

from kubetron.manifests import job, jobset, kinds, names, pytorchjob
from kubetron.recipe.launch import Launch
from kubetron.recipe.runtime import Backend
from kubetron.recipe.section import Json


@dataclass(frozen=True)
class WorkloadType:
    kind: kinds.Kind
    index_label: str
    spec: Callable[[Launch], Json]


WORKLOAD_TYPES: dict[Backend, WorkloadType] = {
    "jobset": WorkloadType(kinds.JOBSET, job.INDEX_LABEL, jobset.spec),
    "pytorchjob": WorkloadType(kinds.PYTORCHJOB, pytorchjob.INDEX_LABEL, pytorchjob.spec),
    "job": WorkloadType(kinds.JOB, job.INDEX_LABEL, job.spec),
}


def workload(launch: Launch) -> Json:
    chosen = WORKLOAD_TYPES[launch.backend]
    metadata = names.owned_metadata(launch.owner, names.base_name(launch.owner), names.launch_labels(launch))
    return chosen.kind.new(metadata, spec=chosen.spec(launch))
