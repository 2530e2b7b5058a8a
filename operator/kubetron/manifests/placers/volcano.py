"""The placer `volcano`: Volcano queues the run's PodGroup, and places it on its HyperNodes.

A tier is named by its level's node label, as Volcano's discovery from labels names it.
"""

import re

from kubetron.manifests import kinds
from kubetron.manifests.placers.base import PlacerContext
from kubetron.manifests.placers.pod_group import PodGroupPlacer, level_label, with_preference
from kubetron.parallelism.groups import Subgroups, in_one_layer, required_subgroups
from kubetron.placement.cluster import ONE_A_NODE, pod_requests
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Launch
from kubetron.recipe.pod_template import items_at, map_at
from kubetron.recipe.quantities import ONE
from kubetron.recipe.schema.spec import GROUP

# Counts of pods come before the cause, and then the name of any one pod, which changes at each cycle.
BEFORE_THE_CAUSE = re.compile(r".*Origin reason is[^:]*: ")


class VolcanoPlacer(PodGroupPlacer):
    """Volcano, with its queues, preemption and network topology."""

    name = "volcano"
    title = "Volcano"
    kind = kinds.VOLCANO_POD_GROUP
    queue_label = "scheduling.volcano.sh/queue-name"
    copied_labels = labels_as_annotations = (queue_label,)
    subgroup_label = f"{GROUP}/subgroup"

    def membership(self, pod_group: str, queue: str | None) -> Json:
        return {"annotations": {"scheduling.k8s.io/group-name": pod_group}}

    def layers(self, launch: Launch) -> list[Subgroups]:
        """A pod can be in only one subgroup."""
        required = in_one_layer(required_subgroups(launch.recipe, launch.levels))
        return with_preference(launch, required) if all(each.is_whole_run for each in required) else required

    def spec(self, pod: Json, launch: Launch, context: PlacerContext) -> Json:
        pods = launch.recipe.resources.nodes
        spec: Json = {"minMember": pods, "minResources": _requests_of_all(pod, pods)}
        if queue := self.queue(launch, context):  # or else the namespace's, or `default`
            spec["queue"] = queue
        if launch.levels and pods > 1:
            spec["networkTopology"] = {"mode": "soft"}
        for layer in self.layers(launch):
            topology = {"mode": "soft"}
            if layer.depth:
                topology = {"mode": "hard", "highestTierName": level_label(launch, layer.depth)}
            if layer.is_whole_run:
                spec["networkTopology"] = topology
                continue
            policy = {
                "name": "-".join(layer.axes),
                "subGroupSize": layer.size,
                "minSubGroups": len(layer.blocks),
                "matchLabelKeys": [self.subgroup_label],
                "networkTopology": topology,
            }
            spec["subGroupPolicy"] = [policy]
        return spec

    def why_pending(self, pod_group: Json) -> str | None:
        # Conditions are never taken back, so the newest is the one that holds.
        conditions = items_at(pod_group, "status", "conditions")
        newest = max(conditions, key=lambda each: each.get("lastTransitionTime") or "", default={})
        if (newest.get("type"), newest.get("status")) != ("Unschedulable", "True"):
            return None
        return BEFORE_THE_CAUSE.sub("", newest.get("message", ""))

    def event_selector(self, pod_group: Json) -> str | None:
        """Only an event says that the queue's quota keeps a PodGroup out."""
        is_kept_out = map_at(pod_group, "status").get("phase") == "Pending"
        return "type=Normal,reason=Unschedulable" if is_kept_out else None


def _requests_of_all(pod: Json, pods: int) -> dict[str, str]:
    """Without this sum, Volcano would let the PodGroup into its queue whatever the quota."""
    try:
        requests = pod_requests(pod)
    except ValueError:  # a malformed quantity, which the API server names when it refuses the pods
        return {}
    totals = {name: amount * pods for name, amount in requests.items() if not name.startswith(ONE_A_NODE)}
    return {name: f"{total}m" if total % ONE else str(total // ONE) for name, total in sorted(totals.items())}
