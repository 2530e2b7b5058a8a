"""The placer `kubetron`: pods wait behind a scheduling gate until the operator pins each to a node."""

from collections.abc import Mapping, Sequence

from kubetron.manifests.placers.base import Placer, PlacerContext
from kubetron.manifests.pod import node_affinity, restrict_by_name
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Launch
from kubetron.recipe.pod_contract import NODE_ANNOTATION
from kubetron.recipe.pod_template import strategic_merge
from kubetron.recipe.schema.spec import GROUP

GATE = f"{GROUP}/placement"


class KubetronPlacer(Placer):
    """The operator's own queue and solver."""

    name = "kubetron"
    uses_operator_queue = True

    def patch_pod(self, template: Json, launch: Launch, context: PlacerContext) -> Json:
        return strategic_merge(template, {"spec": {"schedulingGates": [{"name": GATE}]}})

    def needs_gang_timeout(self, *, holds_nodes: bool) -> bool:
        return True  # a reservation keeps nodes idle even before a pod is bound


def pin(pod_uid: str, terms: Sequence[Json], node: str, annotations: Mapping[str, str] | None = None) -> Json:
    """The strategic patch that releases a gated pod to one node. `terms` may only gain requirements."""
    annotations = {**(annotations or {}), NODE_ANNOTATION: node}
    return {
        # Without managedFields, this and every later write of the pod costs the API server far less.
        "metadata": {"uid": pod_uid, "annotations": annotations, "managedFields": [{}]},
        "spec": {"schedulingGates": [{"$patch": "delete", "name": GATE}]}
        | node_affinity(restrict_by_name(terms, "In", [node])),
    }
