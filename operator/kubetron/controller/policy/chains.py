"""When a recipe waits for the ones that it names in `after` and `initFrom.recipe`, and what it says of that.

A child follows its parent until its own pods have their nodes: it waits again if the parent is reopened or
replaced, and takes the new last checkpoint. From then on its launch has pinned that checkpoint, and nothing
that happens to the parent concerns it.
"""

from dataclasses import dataclass

from kubetron.objects.recipe import RecipeResource
from kubetron.objects.status import Reason, StatusReason
from kubetron.planning.chains.links import AFTER, PARENT
from kubetron.planning.chains.parent import Parent
from kubetron.planning.chains.sources import NO_KNOWN_CLAIMS, KnownClaims
from kubetron.recipe.launch import Launch

HELD_UP = (Reason.PARENT_NOT_FOUND, Reason.PARENT_FAILED)


@dataclass(frozen=True)
class ChainCheck:
    """What came of looking at the runs that a recipe starts from or waits for."""

    parent: Parent | None = None
    """What its launch should inherit from. None leaves a launch with the parent that it has."""
    claims: KnownClaims = NO_KNOWN_CLAIMS
    wait: StatusReason | None = None
    is_unresolvable: bool = False
    """Whether the recipe cannot be checked, for want of a parent to inherit from."""

    def has_new_parent(self, launch: Launch | None) -> bool:
        """Whether the parent is no longer as that launch has it."""
        return bool(launch and self.parent and self.parent.to_json() != launch.basis.variants.get(PARENT))


NO_CHAIN = ChainCheck()


def has_begun(resource: RecipeResource) -> bool:
    status = resource.status
    return status.may_have_trained or status.is_live


def needs_its_parents(child: RecipeResource) -> bool:
    """Whether their ttlSecondsAfterFinished waits for that recipe."""
    status = child.status
    has_ended = status.has_ended and status.observed_generation == child.generation
    return not (has_begun(child) or has_ended or child.is_deleting)


def why_it_waits(name: str, field: str, earlier: RecipeResource | None) -> StatusReason | None:
    """Why a recipe must wait for the one that its `field` names. None once that has succeeded."""
    if earlier is None:
        instead = "remove spec.after"
        if field != AFTER:
            instead = "give the folder that it left as initFrom.checkpoint: pvc/CLAIM:PATH"
        message = (
            f"recipe {name}, which spec.{field} names, has not been applied in this namespace, or has been"
            f" deleted; apply it, and this one follows by itself, or {instead}"
        )
        return StatusReason(Reason.PARENT_NOT_FOUND, message)
    status, failed = earlier.status, earlier.status.condition("Failed")
    is_current = status.observed_generation == earlier.generation
    if is_current and status.phase == "Succeeded":
        return None
    if is_current and status.phase == "Failed" and failed:
        message = (
            f"recipe {name}, which this one waits for, has failed ({failed.reason}); see `kubetron status"
            f" {name}`, mend the cause and raise its spec.attempt, and this one starts once it succeeds"
        )
        return StatusReason(Reason.PARENT_FAILED, message)
    validated, remark = status.condition("Validated"), ""
    if earlier.is_suspended:
        remark = "; it is suspended"
    elif is_current and validated and validated.status == "False" and status.launch is None:
        remark = f"; it is refused ({validated.reason}), and `kubetron status {name}` says why"
    elif is_current and (running := status.condition("Running")) and running.reason in HELD_UP:
        remark = (
            f"; it waits for a recipe that is missing or has failed, which `kubetron status {name}` names"
        )
    return StatusReason(Reason.WAITING_FOR_PARENT, f"waiting for recipe {name} to succeed{remark}")
