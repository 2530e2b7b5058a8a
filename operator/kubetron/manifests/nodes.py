"""Which nodes a pod may take."""

from collections.abc import Sequence

from kubetron.manifests import names
from kubetron.planning.hardware import GPUS, PRODUCT_LABEL
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Launch
from kubetron.recipe.pod_template import PREFERRED, REQUIRED, items_at, required_terms, strategic_merge
from kubetron.recipe.schema.runtime import HOSTNAME_LABEL, Resources


def spread_over_nodes(launch: Launch) -> Json:
    """Nothing else keeps pods that request no devices from landing on one node."""
    if launch.recipe.resources.resource_name:
        return {}
    apart = {
        "labelSelector": {"matchLabels": names.launch_labels(launch)},
        "topologyKey": HOSTNAME_LABEL,
    }
    return {"affinity": {"podAntiAffinity": {PREFERRED: [{"weight": 100, "podAffinityTerm": apart}]}}}


def require_devices(pod: Json, resources: Resources) -> None:
    """Adds to what a podTemplate has said, since a merge would replace these lists."""
    if resources.resource_name:
        ours = {"key": resources.resource_name, "operator": "Exists", "effect": "NoSchedule"}
        pod["tolerations"] = [*items_at(pod, "tolerations"), ours]
    if gpu := GPUS.get(resources.device):
        alternatives = [
            {"key": PRODUCT_LABEL, "operator": "In", "values": list(gpu.products)},
            {"key": PRODUCT_LABEL, "operator": "DoesNotExist"},
        ]
        require_one_of(pod, [{"matchExpressions": [alternative]} for alternative in alternatives])


def require_one_of(pod: Json, alternatives: Sequence[Json]) -> None:
    """Node selector terms, on top of those that the pod has."""
    terms = [
        {key: [*items_at(term, key), *items_at(alternative, key)] for key in term | alternative}
        for term in required_terms(pod) or [{}]
        for alternative in alternatives
    ]
    pod |= strategic_merge(pod, node_affinity(terms))


def node_affinity(terms: list[Json]) -> Json:
    return {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}}
