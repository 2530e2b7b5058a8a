"""Which launch should be in force: the frozen one, or the one that an edited spec asks for."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import ceil
from pathlib import PurePosixPath

from kubetron.controller.kube.folders import FolderUser
from kubetron.controller.policy.chains import NO_CHAIN, ChainCheck
from kubetron.controller.policy.observation import LaunchCheck
from kubetron.manifests import names
from kubetron.objects.recipe import RecipeResource
from kubetron.objects.status import (
    SHORTAGES,
    LaunchReference,
    Reason,
    RefusedError,
    RunFolder,
    Status,
    StatusReason,
)
from kubetron.planning.hardware import likeliest_gpu
from kubetron.planning.prepare import prepare_launch
from kubetron.planning.speed import speed_of
from kubetron.planning.storage import claim_holds_the_checkpoints, with_size
from kubetron.recipe.base import Json
from kubetron.recipe.continuation import changes_since, continuation_problems, decay_of, recorded_spec
from kubetron.recipe.defaults import NO_HISTORY, History
from kubetron.recipe.launch import Launch, Owner, digest, launch_hash, spec_digest
from kubetron.recipe.problems import Problem, RecipeError
from kubetron.recipe.resolve import Basis, find_basis
from kubetron.recipe.schema.runtime import BackendName
from kubetron.recipe.schema.spec import Recipe
from kubetron.recipe.schema.training import UNUSED_FP8
from kubetron.report import Activity, Report

SIZE_OF_AN_EPOCH = ("data", "training.globalBatchSize", "training.sequenceLength")
TRAINING_DATA = tuple(
    f"data.{name}" for name in ("format", "sources", "train", "blendFile", "textField", "split", "revision")
)


def is_unedited(resource: RecipeResource, frozen: Launch) -> bool:
    """Whether the spec is the frozen one's. If so it is not resolved again, so no upgrade can refuse it."""
    reference = resource.status.launch or frozen
    return spec_digest(resource.spec) in (frozen.spec_digest, reference.spec_digest)


def follows_profile(resource: RecipeResource, leader: Report | None) -> bool:
    """Whether the run takes its profile as that now is, which it does until its first step.

    But not while it is well on its way there: an upgrade of the chart must not cut hours of tokenizing short.
    """
    if resource.status.may_have_trained or (leader and leader.progress and leader.progress.step):
        return False
    if resource.status.phase == "Preparing":
        return False
    return leader is None or leader.activity in (Activity.JOINING, Activity.STARTING) or leader.recovering


def with_size_in_spec(resource: RecipeResource, frozen: Launch) -> Launch:
    """The launch with the spec's `storage.size`. No pod reads that, so an edit of it restarts none."""
    size, had = (resource.spec.get("storage") or {}).get("size"), frozen.recipe.storage.size
    if size is None or had in (None, size):
        return frozen
    recipe = with_size(frozen.recipe, size)
    run_seconds = speed_of(recipe, likeliest_gpu(recipe, ())).run_seconds
    warnings = [text for text in frozen.warnings if not text.startswith("spec.storage.size:")]
    warnings += map(str, claim_holds_the_checkpoints(recipe, run_seconds))
    return frozen.model_copy(update={"recipe": recipe, "warnings": warnings})


def why_edit_waits(obstacle: StatusReason) -> StatusReason:
    """What a user is told of an edit that is held back."""
    message = f"the edit waits, and the run goes on as it was: {obstacle.message}. It applies once it can"
    if obstacle.reason in SHORTAGES:
        message += "; to stop now and queue for the nodes, set spec.suspend to true and then to false"
    return StatusReason(obstacle.reason, message)


def resolve_launch(
    resource: RecipeResource,
    frozen: Launch | None,
    profile: Json | None,
    backends: Collection[BackendName],
    node_labels: Sequence[Mapping[str, str]] = (),
    trained: Launch | None = None,
    *,
    renews_profile: bool = False,
    chain: ChainCheck = NO_CHAIN,
) -> Launch:
    """The launch that the spec asks for: `frozen` itself if that is the same run. Raises RefusedError.

    `trained` is the launch that made the run's steps, where that is known.
    """
    status, history = resource.status, NO_HISTORY
    # A run that its folder has turned away at once has nothing to keep, so any field may be corrected.
    kept = None if status.is_folder_mismatch and status.progress is None else frozen
    if kept and chain.has_new_parent(kept) and not status.may_have_trained:
        kept = None  # nor has one that is yet to start, and inherits anew
    if kept:
        decay_steps = decay_of(recorded_spec((trained or kept).recipe)) if status.progress else None
        history = History(kept.recipe, decay_steps, has_steps=status.may_have_trained)
    try:
        basis = _basis(resource, kept, profile, renews_profile=renews_profile)
        basis = chain.parent.keep_in(basis) if chain.parent else basis
        prepare = partial(
            prepare_launch,
            resource.owner,
            resource.spec,
            basis,
            backends=backends,
            node_labels=node_labels,
            claims=chain.claims,
        )
        wanted = prepare(history=history)
    except RecipeError as error:
        raise RefusedError(Reason.INVALID_RECIPE, str(error)) from None
    if not frozen and status.launch and wanted.recipe.training.precision == "fp8":
        with suppress(RecipeError):  # its ConfigMap is lost, and it may have had the defaults of 0.1.0
            earlier = prepare(history=History(stored=_with_first_fp8(wanted.recipe)))
            if (
                same := _with_own_hash(earlier, resource.generation, status.launch)
            ).hash == status.launch.hash:
                return same
    if frozen and _is_same_run(resource, frozen, wanted):
        return frozen
    if trained and (problems := list(_edits_without_effect(status, trained.recipe, wanted.recipe))):
        raise RefusedError(Reason.INVALID_RECIPE, str(RecipeError(problems)))
    if frozen and frozen.basis.profile != wanted.basis.profile:
        # The recipe's hash covers neither the topology nor, with no edit, the values of the profile's `env`.
        return wanted.with_hash(f"{_own_hash(wanted)}-{digest([frozen.hash, resource.generation])[:6]}")
    return _with_own_hash(wanted, resource.generation, None if frozen else status.launch)


def _with_first_fp8(recipe: Recipe) -> Recipe:
    """The recipe with delayed scaling, and Megatron's own history for it."""
    training = recipe.training.model_copy(update={"fp8": UNUSED_FP8})
    megatron = recipe.megatron.model_copy(update={"transformer": {}})
    return recipe.model_copy(update={"training": training, "megatron": megatron})


def _is_same_run(resource: RecipeResource, frozen: Launch, wanted: Launch) -> bool:
    """A decay that the user has come to set replaces the checkpoint's, even if it equals the derived one.

    Release 0.1.0 took that for no edit, and an upgrade must not act on a spec that it has accepted.
    """
    status = resource.status
    is_accepted = status.observed_generation == resource.generation and status.holds("Validated")
    is_accepted = is_accepted and not status.holds("EditPending")
    has_new_decay = wanted.sets_decay and not frozen.sets_decay and not is_accepted
    is_same = frozen.recipe.to_json() == wanted.recipe.to_json() and frozen.levels == wanted.levels
    return is_same and not has_new_decay


def _own_hash(launch: Launch) -> str:
    return digest([launch.owner.uid, launch.public_hash])


def _with_own_hash(launch: Launch, generation: int, lost: LaunchReference | None) -> Launch:
    """The launch under a hash, and so a ConfigMap's name, that no earlier recipe of its name has had.

    A kubelet does not read an immutable ConfigMap again while a pod that mounts that name is stopping. A
    recipe that is deleted and applied again unchanged would run as the deleted one, and never be heard.

    The hash goes in the run's folder, so the recipe's generation stands in for the values of `env`.

    `lost` is a launch whose ConfigMap has gone. If this is the same, its pods are left alone.
    """
    plain = launch_hash(launch.recipe, sets_decay=False)  # as release 0.1.0 had it
    ours, has_values = _own_hash(launch), launch.public_hash != plain
    if lost:
        has_same_values = not has_values or lost.spec_digest == launch.spec_digest
        if lost.hash.startswith(plain) or (lost.hash.startswith(ours) and has_same_values):
            return launch.model_copy(update={"hash": lost.hash})
    return launch.with_hash(f"{ours}-{generation}" if has_values else ours)


def _edits_without_effect(status: Status, trained: Recipe, wanted: Recipe) -> Iterator[Problem]:
    """What the launcher would refuse once it had stopped the run, as far as the status can tell."""
    made = status.checkpoint.step if status.checkpoint else 0
    if status.progress and status.phase in (
        "Running",
        "Exporting",
        "Succeeded",
    ):  # one that trains saves as it stops
        made = max(made, status.progress.step)
    if made and not _may_go_back(status):
        steps = _last_step(status, made, trained, wanted)
        yield from continuation_problems(recorded_spec(trained), made, wanted, steps, on_cluster=True)


def _may_go_back(status: Status) -> bool:
    """Whether the loss has diverged since the last save. Only the folder tells where the run then resumes."""
    fault, saved = status.restarts.last, status.checkpoint
    if status.phase in ("Exporting", "Succeeded") or not (fault and saved):
        return False
    return fault.cause.gives_up_checkpoints and fault.time >= saved.time


def _last_step(status: Status, made: int, trained: Recipe, wanted: Recipe) -> int | None:
    """The step at which `wanted` ends, or None if only the trainer can say."""
    after, progress = wanted.training, status.progress
    if after.given_steps is not None:
        return after.given_steps
    if progress is None or _may_be_longer(trained, wanted):
        return None
    changes = changes_since(recorded_spec(trained), wanted)
    has_other_epoch = any(change.is_in(*SIZE_OF_AN_EPOCH) for change in changes)
    is_known = made >= progress.steps or not (has_other_epoch or status.trained_launch)
    asked, had = (getattr(each, after.length_field) for each in (after, trained.training))
    return ceil(progress.steps * (asked / had)) if is_known else None


def _may_be_longer(before: Recipe, after: Recipe) -> bool:
    """Whether `epochs` or `tokens` may come to more steps: they are raised, or the data is other."""
    old, new = before.training, after.training
    if new.epochs > old.epochs or (new.tokens or 0) > (old.tokens or 0):
        return True
    changes = changes_since(recorded_spec(before), after) if new.epochs else []
    return any(change.is_in(*TRAINING_DATA) for change in changes)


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
    is_longer = recipe.training.steps > steps_done or _may_be_longer(before, recipe)
    wants_export = recipe.export.format != "none" and recipe.export != before.export
    url, is_retried = recipe.checkpoint.copy_to, recipe.attempt != before.attempt
    wants_copy = bool(url and (url != before.checkpoint.copy_to or (is_retried and status.copy_shortfall)))
    return status.phase == "Failed" or is_longer or wants_export or wants_copy


def folder_of(launch: Launch) -> RunFolder:
    """The launch's folder, with no owner."""
    path = PurePosixPath(launch.recipe.storage.path or "")
    return RunFolder(claim_name=names.claim_name(launch), path=str(path))


def claim_left_by(status: Status, frozen: Launch | None, wanted: Launch) -> str | None:
    """The claim from which the run's folder must be copied before `wanted` can start."""
    recorded = status.folder if status.launch else None  # for a launch whose ConfigMap is lost
    old, new = folder_of(frozen) if frozen else recorded, folder_of(wanted)
    is_anothers = status.is_folder_mismatch and not status.may_have_trained
    if old is None or is_anothers or old.path != new.path or old.claim_name == new.claim_name:
        return None
    return old.claim_name


def with_folder(
    resource: RecipeResource,
    found: LaunchCheck,
    frozen: Launch | None,
    rival_for: Callable[[Owner, RunFolder], FolderUser | None],
) -> LaunchCheck:
    """The check with its launch's folder. If that is another recipe's, no new launch takes over."""
    launch = found.in_force or found.wanted
    if launch is None:
        return found
    folder = folder_of(launch)
    rival = rival_for(resource.owner, folder)
    if rival is None:
        return replace(found, folder=folder.model_copy(update={"owner": resource.owner.name}))
    taken = folder.model_copy(update={"owner": rival.recipe.name})
    if launch is frozen and resource.status.has_ended:  # it asks for nothing
        return replace(found, folder=taken)
    refusal = StatusReason(Reason.FOLDER_IN_USE, str(_folder_in_use(folder, rival, frozen)))
    keeps_another = frozen is not None and folder_of(frozen) != folder
    return LaunchCheck(in_force=frozen, refusal=refusal, folder=None if keeps_another else taken)


def _folder_in_use(folder: RunFolder, rival: FolderUser, frozen: Launch | None) -> Problem:
    ours, theirs, name = PurePosixPath(folder.path), PurePosixPath(rival.folder.path), rival.recipe.name
    relation = "is"
    if ours != theirs:
        relation = f"{'lies in' if ours.is_relative_to(theirs) else 'holds'} {theirs},"
    elsewhere = "apply this one under a new name with another" if frozen else "use another"
    return Problem(
        "storage.path",
        f"{ours} on claim {folder.claim_name} {relation} the folder of recipe {name}",
        f"{elsewhere} storage.path (initFrom.recipe starts from a run's weights), or delete {name}",
    )


def _basis(
    resource: RecipeResource, frozen: Launch | None, profile: Json | None, *, renews_profile: bool
) -> Basis:
    if frozen and frozen.recipe.profile == resource.profile and (profile is None or not renews_profile):
        return frozen.basis
    if profile is None:
        raise RefusedError(
            Reason.PROFILE_NOT_FOUND,
            f"spec.profile: there is no TrainingProfile {resource.profile!r};"
            " create it, or name one from `kubectl get trainingprofiles`",
        )
    basis = find_basis(resource.spec, profile)
    return frozen.basis.model_copy(update={"profile": basis.profile}) if frozen else basis
