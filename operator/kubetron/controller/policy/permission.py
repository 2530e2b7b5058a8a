"""Holds a recipe to the limits of the profiles, without ever stopping a run for them."""

from dataclasses import replace

from kubetron.controller.policy.observation import Observation
from kubetron.manifests.placers.registry import placer_for
from kubetron.objects.recipe import RecipeResource
from kubetron.objects.status import Reason, RefusedError, StatusReason
from kubetron.recipe.launch import Launch
from kubetron.recipe.pod_template import system_priority_problems
from kubetron.recipe.problems import Problem, RecipeError
from kubetron.recipe.schema.runtime import PlacerName
from kubetron.recipe.schema.spec import DEFAULT_PROFILE
from kubetron.rules.profile_limits import ProfileLimits, Profiles, namespace_problems


def require_allowed(
    resource: RecipeResource, wanted: Launch, frozen: Launch | None, profiles: Profiles, default: PlacerName
) -> None:
    """Raises RefusedError for a new or edited spec. A run that has trained keeps what it had chosen.

    `default` is the placer of `auto` for a recipe in no queue.
    """
    earlier = frozen if resource.status.progress else None
    if earlier and earlier.recipe.profile != wanted.recipe.profile:
        earlier = None
    problems = _spec_problems(wanted, earlier, profiles)
    if not (earlier and earlier.recipe.scheduling.placer == wanted.recipe.scheduling.placer):
        problems += label_problems(resource, wanted, profiles, default)
    if message := _message(resource, problems, profiles):
        raise RefusedError(Reason.NOT_ALLOWED, message)


def with_limits(seen: Observation, profiles: Profiles) -> Observation:
    """The observation, with its launch barred from a new workload if the profiles no longer allow it."""
    launch, resource = seen.launch_check.in_force, seen.resource
    if (
        launch is None
        or resource.status.is_past_training
        or resource.is_suspended
        or seen.has_current_workload
    ):
        return seen
    if seen.workload and (seen.workload.is_deleting or seen.workload.launch_hash != launch.hash):
        return seen  # it is on its way out whatever the limits are
    problems = label_problems(resource, launch, profiles, seen.default_placer)
    if seen.workload is None:
        problems += system_priority_problems(launch.recipe.pod_template)  # an earlier release took it
        if resource.status.progress is None:
            problems += _spec_problems(launch, None, profiles)
    if not (message := _message(resource, problems, profiles)):
        return seen
    refusal = seen.launch_check.refusal or StatusReason(Reason.NOT_ALLOWED, message)
    return replace(seen, launch_check=replace(seen.launch_check, refusal=refusal, is_barred=True))


def label_problems(
    resource: RecipeResource, launch: Launch, profiles: Profiles, default: PlacerName
) -> list[Problem]:
    placer = placer_for(launch, resource.labels, default)
    return list(ProfileLimits.of(launch, profiles).label_problems(resource.labels, placer.name))


def _message(resource: RecipeResource, problems: list[Problem], profiles: Profiles) -> str | None:
    """Helm deletes the default profile for a moment at each upgrade, which must lift no refusal."""
    if problems:
        return str(RecipeError(problems))
    before = resource.status.condition("Validated")
    if before is None or before.reason != Reason.NOT_ALLOWED or DEFAULT_PROFILE in profiles:
        return None
    return before.message if before.observed_generation == resource.generation else None


def _spec_problems(launch: Launch, earlier: Launch | None, profiles: Profiles) -> list[Problem]:
    problems = (
        [] if earlier else list(namespace_problems(launch.recipe.profile, launch.owner.namespace, profiles))
    )
    return problems or list(ProfileLimits.of(launch, profiles).spec_problems(earlier))
