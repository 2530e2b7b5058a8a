"""The placer `scheduler`: nothing holds the pods back, so an autoscaler sees them pending."""

from kubetron.manifests.placers.base import Placer, PlacerContext, exclude_nodes
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Launch


class SchedulerPlacer(Placer):
    """The cluster's scheduler, which binds one pod at a time."""

    name = "scheduler"

    def patch_pod(self, template: Json, launch: Launch, context: PlacerContext) -> Json:
        return exclude_nodes(template, context, heeds_preferences=True)

    def needs_gang_timeout(self, *, holds_nodes: bool) -> bool:
        return holds_nodes  # it reserves nothing for pods that it has not bound
