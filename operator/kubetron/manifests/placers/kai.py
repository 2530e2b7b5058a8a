"""The placer `kai`: KAI Scheduler queues the run's PodGroup, and places it by one of its Topologies.

The PodGroup is Kubetron's own, since the one that KAI would make knows nothing of the model's groups, and is
no gang under a plain Job.
"""

from collections.abc import Iterator

from kubetron.manifests import kinds
from kubetron.manifests.placers.base import PlacerContext, narrowest_known
from kubetron.manifests.placers.pod_group import PodGroupPlacer, level_label, with_preference
from kubetron.parallelism.groups import Subgroups, required_subgroups
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Launch
from kubetron.recipe.pod_template import items_at

DEFAULT_QUEUE = "default-queue"  # which KAI's chart makes


class KaiPlacer(PodGroupPlacer):
    """KAI Scheduler, with its queues, fair share, preemption and topology."""

    name = "kai"
    title = "KAI Scheduler"
    kind = kinds.KAI_POD_GROUP
    queue_label = "kai.scheduler/queue"
    copied_labels = (queue_label,)
    subgroup_label = "kai.scheduler/subgroup-name"

    def membership(self, pod_group: str, queue: str | None) -> Json:
        return {
            "labels": {self.queue_label: queue or DEFAULT_QUEUE},
            "annotations": {"pod-group-name": pod_group, "kai.scheduler/skip-podgrouper": "true"},
        }

    def layers(self, launch: Launch) -> list[Subgroups]:
        """KAI holds a run back for a Topology that does not exist, so a mere preference needs one named."""
        required = required_subgroups(launch.recipe, launch.levels)
        return with_preference(launch, required) if launch.recipe.scheduling.kai_topology else required

    def spec(self, pod: Json, launch: Launch, context: PlacerContext) -> Json:
        recipe, layers = launch.recipe, self.layers(launch)
        spec: Json = {
            "queue": self.queue(launch, context) or DEFAULT_QUEUE,
            # By default it evicts a gang that is short of a pod for a minute, and a replacement takes longer.
            "stalenessGracePeriod": f"{recipe.recovery.gang_seconds}s",
        }
        whole_run = layers.pop(0).depth if layers and layers[0].is_whole_run else 0
        if recipe.resources.nodes > 1:
            spec |= _constraint(launch, context, whole_run)
        if not layers:
            return spec | {"minMember": recipe.resources.nodes}
        subgroups = list(_subgroups(layers, launch, context))
        return spec | {"minSubGroup": len(layers[0].blocks), "subGroups": subgroups}

    def why_pending(self, pod_group: Json) -> str | None:
        conditions = items_at(pod_group, "status", "schedulingConditions")
        newest = max(conditions, key=lambda each: each.get("lastTransitionTime") or "", default={})
        messages = (reason.get("message", "") for reason in items_at(newest, "reasons") or [newest])
        return "; ".join(dict.fromkeys(filter(None, messages)))


def _subgroups(layers: list[Subgroups], launch: Launch, context: PlacerContext) -> Iterator[Json]:
    """A tree, parents first. KAI's webhook wants pods counted in the leaves, and children in the others."""
    parents: dict[int, str] = {}
    for layer, inner in zip(layers, [*layers[1:], None], strict=True):
        constraint = _constraint(launch, context, layer.depth)
        for block in layer.blocks:
            first = block[0]
            name = f"level{layer.depth}-{first}" if inner else str(first)
            count = {"minSubGroup": layer.size // inner.size} if inner else {"minMember": layer.size}
            parent = {"parent": parents[first]} if first in parents else {}
            yield {"name": name, **parent, **count, **constraint}
            parents |= dict.fromkeys(block, name)


def _constraint(launch: Launch, context: PlacerContext, required: int) -> Json:
    """The field that keeps pods within the level at that depth, if any, and as close as they fit."""
    named, levels = launch.recipe.scheduling.kai_topology, {}
    if required:
        levels["requiredTopologyLevel"] = level_label(launch, required)
    for preferred in narrowest_known(launch.levels, context.nodes):
        if named and preferred > required:
            levels["preferredTopologyLevel"] = level_label(launch, preferred)
    return {"topologyConstraint": {"topology": named or launch.recipe.profile} | levels} if levels else {}
