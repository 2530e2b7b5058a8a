"""The table of placers, and which one a run gets."""

from collections.abc import Mapping

from kubetron.manifests.placers.base import Placer
from kubetron.manifests.placers.kai import KaiPlacer
from kubetron.manifests.placers.kube_scheduler import SchedulerPlacer
from kubetron.manifests.placers.kubetron import KubetronPlacer
from kubetron.manifests.placers.kueue import KueuePlacer
from kubetron.manifests.placers.volcano import VolcanoPlacer
from kubetron.recipe.launch import Launch
from kubetron.recipe.schema.runtime import PlacerName

PLACERS: dict[PlacerName, Placer] = {
    placer.name: placer
    for placer in (KubetronPlacer(), KueuePlacer(), VolcanoPlacer(), KaiPlacer(), SchedulerPlacer())
}


def placer_for(launch: Launch, recipe_labels: Mapping[str, str], default: PlacerName = "kubetron") -> Placer:
    """The placer that the recipe names; for `auto`, the one whose queue it is in, or else the default."""
    name = launch.recipe.scheduling.placer
    if name == "auto":
        return placer_by_queue_label(recipe_labels) or PLACERS[default]
    return PLACERS[name]


def placer_of_route(route: str | None) -> Placer | None:
    """The placer that a workload was made for."""
    return next((placer for placer in PLACERS.values() if placer.name == (route or "").split("-")[0]), None)


def placer_by_queue_label(labels: Mapping[str, str]) -> Placer | None:
    """The placer in whose queue those labels put a recipe or a workload."""
    return next((placer for placer in PLACERS.values() if placer.queue_label in labels), None)


def placer_labels(labels: Mapping[str, str], annotations: Mapping[str, str]) -> dict[str, str]:
    """Those of a recipe's labels that some placer reads, with the annotations that stand in for them."""
    found: dict[str, str] = {}
    for placer in PLACERS.values():
        found |= {key: annotations[key] for key in placer.labels_as_annotations if key in annotations}
        found |= {key: labels[key] for key in placer.copied_labels if key in labels}
    return found


def placer_annotations(annotations: Mapping[str, str]) -> dict[str, str]:
    """Those of a recipe's annotations that some placer reads."""
    return dict(
        item for placer in PLACERS.values() for item in placer.copied_annotations(annotations).items()
    )


def warnings_of(launch: Launch, recipe_labels: Mapping[str, str]) -> list[str]:
    """The launch's own warnings, and those that follow from the placer that its labels choose."""
    if launch.recipe.scheduling.placer == "auto":
        return [*launch.warnings, *placer_for(launch, recipe_labels).auto_warnings(launch)]
    return launch.warnings
