"""Which launch should be in force: the frozen one, or the one that an edited spec asks for."""

from collections.abc import Collection, Mapping, Sequence

from kubetron.objects.recipe import RecipeResource
from kubetron.objects.status import Reason, RefusedError
from kubetron.planning.prepare import prepare_launch
from kubetron.recipe.base import Json
from kubetron.recipe.defaults import NO_HISTORY, History
from kubetron.recipe.launch import Launch, spec_digest
from kubetron.recipe.problems import RecipeError
from kubetron.recipe.resolve import Basis, find_basis
from kubetron.recipe.schema.runtime import BackendName


def is_unedited(resource: RecipeResource, frozen: Launch) -> bool:
    """Whether the spec is the frozen one's. If so it is not resolved again, so no upgrade can refuse it."""
    return frozen.spec_digest == spec_digest(resource.spec)


def resolve_launch(
    resource: RecipeResource,
    frozen: Launch | None,
    profile: Json | None,
    backends: Collection[BackendName],
    node_labels: Sequence[Mapping[str, str]] = (),
) -> Launch:
    """The launch that the spec asks for: `frozen` itself if that is the same run. Raises RefusedError."""
    history = NO_HISTORY
    if frozen:
        has_trained = resource.status.progress is not None
        history = History(frozen.recipe, frozen.recipe.schedule.decay_steps if has_trained else None)
    try:
        basis = _basis(resource, frozen, profile)
        wanted = prepare_launch(
            resource.owner, resource.spec, basis, backends=backends, history=history, node_labels=node_labels
        )
    except RecipeError as error:
        raise RefusedError(Reason.INVALID_RECIPE, str(error)) from None
    return frozen if frozen and frozen.recipe.to_json() == wanted.recipe.to_json() else wanted


def should_launch(resource: RecipeResource, wanted: Launch, frozen: Launch | None) -> bool:
    """Whether `wanted` takes over now. Only a user's edit ever reopens a run that has ended."""
    status = resource.status
    if resource.is_suspended:
        return False
    if status.launch is None or not status.has_ended:
        return True
    if wanted.hash == status.launch.hash or wanted.spec_digest == status.launch.spec_digest:
        return False
    steps_done = status.progress.step if status.progress else 0
    recipe, before = wanted.recipe, (frozen or wanted).recipe
    is_longer = recipe.training.steps > steps_done or recipe.training.epochs > before.training.epochs
    wants_export = recipe.export.format != "none" and recipe.export != before.export
    return status.phase == "Failed" or is_longer or wants_export


def _basis(resource: RecipeResource, frozen: Launch | None, profile: Json | None) -> Basis:
    if frozen and frozen.recipe.profile == resource.profile:
        return frozen.basis
    if profile is None:
        raise RefusedError(
            Reason.PROFILE_NOT_FOUND,
            f"spec.profile: there is no TrainingProfile {resource.profile!r};"
            " create it, or name one from `kubectl get trainingprofiles`",
        )
    basis = find_basis(resource.spec, profile)
    return frozen.basis.model_copy(update={"profile": profile}) if frozen else basis
