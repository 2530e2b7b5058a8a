"""What the placers share that schedule a run as one PodGroup, with the model's groups as its subgroups.

Subgroups go by a label, and the pods of a workload are all alike. So they are made behind a scheduling gate,
and the operator labels each one as it lifts that.
"""

from abc import abstractmethod
from collections.abc import Mapping, Sequence

from kubetron.manifests import names
from kubetron.manifests.kinds import Kind
from kubetron.manifests.placers.base import ROUTE_LABEL, Placer, PlacerContext, exclude_nodes
from kubetron.parallelism.groups import Subgroups, blocks_of
from kubetron.placement.demand import TrafficGraph
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Launch, digest
from kubetron.recipe.pod_template import strategic_merge
from kubetron.recipe.schema.runtime import HOSTNAME_LABEL, SCHEDULER_NAMES
from kubetron.recipe.schema.spec import GROUP, Recipe
from kubetron.rules.placement import subgroup_problems

SUBGROUP_GATE = f"{GROUP}/subgroup"
# On the pod, so that a replacement joins the subgroup that its PodGroup has, whichever release made that.
AXES_ANNOTATION = f"{GROUP}/subgroup-axes"


class PodGroupPlacer(Placer):
    """A scheduler that binds all of a PodGroup's pods or none, and keeps them pending until then."""

    title: str
    """What messages call it."""
    kind: Kind
    queue_label: str
    subgroup_label: str

    @abstractmethod
    def membership(self, pod_group: str, queue: str | None) -> Json:
        """The metadata by which a pod joins that PodGroup."""

    @abstractmethod
    def spec(self, pod: Json, launch: Launch, context: PlacerContext) -> Json:
        """The PodGroup's spec for pods of that spec, but for its priority class."""

    @abstractmethod
    def why_pending(self, pod_group: Json) -> str | None:
        """The scheduler's own words, from the PodGroup's status."""

    def event_selector(self, pod_group: Json) -> str | None:
        """A field selector, if one of the PodGroup's events may say more than its status."""
        return None

    @abstractmethod
    def layers(self, launch: Launch) -> list[Subgroups]:
        """The nested subgroups to ask for, widest first."""

    def patch_pod(self, template: Json, launch: Launch, context: PlacerContext) -> Json:
        ours: Json = {"metadata": self.membership(pod_group_name(launch), self.queue(launch, context))}
        # A podTemplate may name the same scheduler as its installation has renamed it.
        if template["spec"].get("schedulerName") in (None, "default-scheduler", *SCHEDULER_NAMES.values()):
            ours["spec"] = {"schedulerName": SCHEDULER_NAMES[self.name]}
        patched = strategic_merge(exclude_nodes(template, context), ours)
        if not (layers := self.layers(launch)) or layers[-1].is_whole_run:
            return patched
        gated = {
            "metadata": {"annotations": {AXES_ANNOTATION: ",".join(layers[-1].axes)}},
            "spec": {"schedulingGates": [{"name": SUBGROUP_GATE}]},
        }
        return strategic_merge(patched, gated)

    def companions(self, template: Json, launch: Launch, context: PlacerContext) -> list[Json]:
        spec = self.spec(template["spec"], launch, context)
        if priority_class := template["spec"].get("priorityClassName"):
            spec["priorityClassName"] = priority_class
        return [self.kind.new(names.companion_metadata(launch) | {"name": pod_group_name(launch)}, spec=spec)]

    def needs_gang_timeout(self, *, holds_nodes: bool) -> bool:
        return holds_nodes  # to the scheduler, a bound pod that never starts is as good as any

    def auto_warnings(self, launch: Launch) -> list[str]:
        return [str(problem) for problem in subgroup_problems(launch.recipe, launch.levels, self.name)]

    def workload_labels(self, launch: Launch, recipe_labels: Mapping[str, str]) -> dict[str, str]:
        return {ROUTE_LABEL: self.route(recipe_labels)}  # the queue is in the PodGroup

    def queue(self, launch: Launch, context: PlacerContext) -> str | None:
        return context.recipe_labels.get(self.queue_label) or launch.recipe.scheduling.queue


def pod_group_name(launch: Launch) -> str:
    """Unique in the cluster, since KAI tells PodGroups apart by their names alone."""
    owner = launch.owner
    return f"{names.base_name(owner)}-{digest([owner.namespace, owner.uid])[:8]}"


def level_label(launch: Launch, depth: int) -> str:
    """The node label of the level at that depth."""
    return [*(level.node_label for level in launch.levels), HOSTNAME_LABEL][depth - 1]


def with_preference(launch: Launch, layers: list[Subgroups]) -> list[Subgroups]:
    """The required layers, and inside them the heaviest groups, which had better be close together."""
    recipe, levels = launch.recipe, launch.levels
    if not levels or (layers and layers[-1].depth >= len(levels)):
        return layers
    outer_axes, outer_size = (
        (layers[-1].axes, layers[-1].size) if layers else (("all",), recipe.resources.nodes)
    )
    for axis in TrafficGraph.of(recipe).axes:
        inner = Subgroups(0, (axis,), blocks_of(recipe, [axis]))
        if inner.size < outer_size == len(blocks_of(recipe, [*outer_axes, axis])[0]):
            return [*layers, inner]
    return layers


def subgroup_names(recipe: Recipe, axes: Sequence[str]) -> dict[int, str]:
    """By each pod's index, its narrowest subgroup, which is named for its first pod."""
    return {pod: str(block[0]) for block in blocks_of(recipe, axes) for pod in block}


def join_subgroup(pod_uid: str, labels: Mapping[str, str]) -> Json:
    """The strategic patch that labels a gated pod, and releases it to its scheduler."""
    return {
        "metadata": {"uid": pod_uid, "labels": dict(labels)},
        "spec": {"schedulingGates": [{"$patch": "delete", "name": SUBGROUP_GATE}]},
    }
