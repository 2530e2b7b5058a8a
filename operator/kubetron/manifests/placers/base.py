"""What a workload needs so that its placer, and nobody else, gives its pods their nodes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from kubetron.manifests.pod import node_affinity
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Launch, digest
from kubetron.recipe.pod_contract import NODE_ANNOTATION
from kubetron.recipe.pod_template import required_terms, strategic_merge
from kubetron.recipe.schema.runtime import Placer
from kubetron.recipe.schema.spec import GROUP
from kubetron.rules.placement import limits_that_kueue_tightens

GATE = f"{GROUP}/placement"
ROUTE_LABEL = f"{GROUP}/route"
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
KUEUE_LABELS = (QUEUE_LABEL, "kueue.x-k8s.io/priority-class", "kueue.x-k8s.io/max-exec-time-seconds")


def kueue_labels(labels: Mapping[str, str]) -> dict[str, str]:
    return {key: labels[key] for key in KUEUE_LABELS if key in labels}


@dataclass(frozen=True)
class Route:
    """Who admits a launch. It is not frozen with the launch, because a recipe's labels take part."""

    placer: Placer
    queue_labels: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, launch: Launch, recipe_labels: Mapping[str, str]) -> Self:
        placer = launch.recipe.scheduling.placer
        if placer == "auto":
            placer = "kueue" if QUEUE_LABEL in recipe_labels else "kubetron"
        return cls(placer, kueue_labels(recipe_labels) if placer == "kueue" else {})

    @property
    def digest(self) -> str:
        """A workload is compared by this and not by Kueue's labels, which others may edit."""
        return f"{self.placer}-{digest(dict(self.queue_labels))}" if self.queue_labels else self.placer

    @property
    def labels(self) -> dict[str, str]:
        return {ROUTE_LABEL: self.digest, **self.queue_labels}


def warnings_of(launch: Launch, recipe_labels: Mapping[str, str]) -> list[str]:
    """The launch's own, and those that follow from its labels."""
    if launch.recipe.scheduling.placer == "auto" and Route.of(launch, recipe_labels).placer == "kueue":
        return [*launch.warnings, *map(str, limits_that_kueue_tightens(launch.recipe, launch.levels))]
    return launch.warnings


@dataclass(frozen=True)
class Scheduling:
    route: Route
    annotations: Mapping[str, str] = field(default_factory=dict)
    """The topology that Kueue is asked for."""
    left_out: Sequence[str] = ()
    """Nodes that another placer must not choose."""

    def apply(self, template: Json) -> Json:
        if self.route.placer == "kubetron":
            return strategic_merge(template, {"spec": {"schedulingGates": [{"name": GATE}]}})
        if self.left_out:
            terms = _by_name(required_terms(template["spec"]), "NotIn", self.left_out)
            template = strategic_merge(template, {"spec": node_affinity(terms)})
        # Kueue refuses a mix, and whoever wrote such annotations into podTemplate meant them.
        if any(key.startswith("kueue.x-k8s.io/podset-") for key in template["metadata"]["annotations"]):
            return template
        return strategic_merge(template, {"metadata": {"annotations": dict(self.annotations)}})


def pin(pod_uid: str, terms: Sequence[Json], node: str) -> Json:
    """The strategic patch that releases a gated pod to one node. `terms` may only gain requirements."""
    return {
        # Without managedFields, this and every later write of the pod costs the API server far less.
        "metadata": {"uid": pod_uid, "annotations": {NODE_ANNOTATION: node}, "managedFields": [{}]},
        "spec": {"schedulingGates": [{"$patch": "delete", "name": GATE}]}
        | node_affinity(_by_name(terms, "In", [node])),
    }


def _by_name(terms: Sequence[Json], operator: str, nodes: Sequence[str]) -> list[Json]:
    # A field requirement takes exactly one value.
    ours = [{"key": "metadata.name", "operator": operator, "values": [node]} for node in nodes]
    return [term | {"matchFields": [*term.get("matchFields", []), *ours]} for term in terms or [{}]]
