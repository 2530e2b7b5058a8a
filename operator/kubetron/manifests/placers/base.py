"""The Placer interface: all that the operator must know of whoever gives a run's pods their nodes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from kubetron.manifests.kinds import Kind
from kubetron.manifests.pod import require_one_of
from kubetron.placement.cluster import Node
from kubetron.placement.score import narrowest_depth
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Launch, digest
from kubetron.recipe.pod_template import PREFERRED, items_at, strategic_merge
from kubetron.recipe.schema.runtime import HOSTNAME_LABEL, Level, PlacerName
from kubetron.recipe.schema.spec import GROUP
from kubetron.recipe.schema.stages import StageSettings

ROUTE_LABEL = f"{GROUP}/route"
KARPENTER_LABEL = "karpenter.sh/nodepool"


@dataclass(frozen=True)
class PlacerContext:
    """What a placer is told besides the launch. It can change during a run, so it is not frozen with it."""

    recipe_labels: Mapping[str, str] = field(default_factory=dict)
    nodes: Sequence[Node] = ()
    """All of the cluster's, or none where the cluster is not known."""
    excluded_nodes: Sequence[str] = ()
    """Nodes that the placer must not choose."""
    recipe_annotations: Mapping[str, str] = field(default_factory=dict)
    default_placer: PlacerName = "kubetron"
    """What `auto` means for a recipe that is in no queue."""
    reserved_nodes: Sequence[Node] = ()
    """The run's own, where the operator's queue has chosen them."""
    serves_compute_domains: bool = True
    has_user_ranges: bool = False
    """Whether the cluster gives each namespace's pods their user, as OpenShift does."""
    limit_ranges: Sequence[Json] = ()
    """The specs of the namespace's."""
    leaves_export: bool = False
    """Whether the training pods leave the export to its stage."""
    stages: StageSettings = field(default_factory=StageSettings)


@dataclass(frozen=True)
class WaitQuery:
    """Which of a placer's objects say why it keeps a workload suspended, and how to read them."""

    kinds: Sequence[Kind]
    """The versions of that kind. The first that the cluster serves is listed."""
    uid_label: str
    """The label in which those objects carry the workload's UID."""
    explain: Callable[[list[Json]], str]
    """The status message, from the objects that were found."""
    not_installed: str
    """The status message where the cluster serves none of `kinds`."""


class Placer(ABC):
    """A scheduler or queue that admits a run and chooses its nodes. Its methods are pure."""

    name: PlacerName
    uses_operator_queue: bool = False
    """Whether the operator's own queue reserves the nodes, and pins the pods to them."""
    starts_suspended: bool = False
    """Whether the workload is made suspended, for the placer to resume."""
    queue_label: str | None = None
    """The label that puts a recipe in one of the placer's queues, and so makes `auto` choose it."""
    copied_labels: Sequence[str] = ()
    """The labels of a recipe that it reads."""
    labels_as_annotations: Sequence[str] = ()
    """Those of them that a recipe may have as annotations instead."""
    copied_annotation_prefixes: tuple[str, ...] = ()
    """Likewise for its annotations, but an edit of those does not replace the workload."""
    wait_query: WaitQuery | None = None

    @abstractmethod
    def patch_pod(self, template: Json, launch: Launch, context: PlacerContext) -> Json:
        """The pod template, changed so that this placer, and no other, gives the pods their nodes."""

    def companions(self, template: Json, launch: Launch, context: PlacerContext) -> list[Json]:
        """The objects of `kinds.COMPANIONS` that it needs for pods of that patched template."""
        return []

    @abstractmethod
    def needs_gang_timeout(self, *, holds_nodes: bool) -> bool:
        """Whether it falls to the operator to time out an incomplete gang, by `recovery.gangSeconds`."""

    def auto_warnings(self, launch: Launch) -> list[str]:
        """Warnings for a recipe that `auto` gave this placer, which the rules, seeing no labels, missed."""
        return []

    def route(self, recipe_labels: Mapping[str, str]) -> str:
        """The placer's name and a digest of its labels. A workload with another route is replaced.

        Workloads are compared by this and not by the labels themselves, which others may edit.
        """
        copied = self._copy(recipe_labels)
        return f"{self.name}-{digest(copied)}" if copied else self.name

    def workload_labels(self, launch: Launch, recipe_labels: Mapping[str, str]) -> dict[str, str]:
        queue = launch.recipe.scheduling.queue
        default = {self.queue_label: queue} if self.queue_label and queue else {}
        return {ROUTE_LABEL: self.route(recipe_labels)} | default | self._copy(recipe_labels)

    def copied_annotations(self, recipe_annotations: Mapping[str, str]) -> dict[str, str]:
        prefixes = self.copied_annotation_prefixes
        return {key: value for key, value in recipe_annotations.items() if key.startswith(prefixes)}

    def _copy(self, recipe_labels: Mapping[str, str]) -> dict[str, str]:
        return {key: recipe_labels[key] for key in self.copied_labels if key in recipe_labels}


def narrowest_known(levels: Sequence[Level], nodes: Sequence[Node]) -> list[int]:
    """The narrowest depth that another scheduler can be expected to know, if there is one."""
    if not nodes:  # most clusters have no NVLink labels
        return [depth for depth, level in enumerate(levels, 1) if not level.nvlink][-1:]
    return [depth] if (depth := narrowest_depth(levels, nodes)) <= len(levels) else []


def exclude_nodes(template: Json, context: PlacerContext, *, heeds_preferences: bool = False) -> Json:
    """The pod template, with a node affinity that keeps it off the context's excluded nodes.

    Karpenter starts no node for a pod that requires anything of a node's name or hostname label. Where it
    runs, a placer that `heeds_preferences` is given the strongest preference instead.
    """
    if not context.excluded_nodes:
        return template
    labels = {node.name: node.labels for node in context.nodes}
    hostnames = [labels.get(name, {}).get(HOSTNAME_LABEL, name) for name in context.excluded_nodes]
    elsewhere = {"matchExpressions": [{"key": HOSTNAME_LABEL, "operator": "NotIn", "values": hostnames}]}
    pod = dict(template["spec"])
    if heeds_preferences and any(KARPENTER_LABEL in each for each in labels.values()):
        preferred = [
            *items_at(pod, "affinity", "nodeAffinity", PREFERRED),
            {"weight": 100, "preference": elsewhere},
        ]
        pod = strategic_merge(pod, {"affinity": {"nodeAffinity": {PREFERRED: preferred}}})
    else:
        require_one_of(pod, [elsewhere])
    return template | {"spec": pod}
