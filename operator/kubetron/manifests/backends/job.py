"""The backend `job`."""

from collections.abc import Sequence

from kubetron.manifests import kinds
from kubetron.manifests.backends.base import Backend
from kubetron.recipe.base import INT32_MAX, Json
from kubetron.recipe.schema.runtime import BackendName

INDEX_LABEL = "batch.kubernetes.io/job-completion-index"
TRACKING_FINALIZER = "batch.kubernetes.io/job-tracking"


class JobBackend(Backend):
    """An Indexed Job, which needs no add-on.

    It only keeps N pods alive and replaces a lost one alone; the launchers decide when to give up.
    """

    name: BackendName = "job"
    kind = kinds.JOB
    index_label = INDEX_LABEL
    tried_as: Sequence[BackendName] = ("job",)

    def spec(self, template: Json, nodes: int) -> Json:
        template["spec"]["restartPolicy"] = "Never"
        return {
            "completionMode": "Indexed",
            "completions": nodes,
            "parallelism": nodes,
            # Per index, or each lost pod would double the wait for the next.
            "backoffLimitPerIndex": INT32_MAX,
            "podReplacementPolicy": "Failed",  # never two pods with one index
            "template": template,
        }

    def pod_count(self, spec: Json) -> int:
        """How many pods a workload with that spec has."""
        return int(spec["completions"])
