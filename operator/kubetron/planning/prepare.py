"""The one path from a user's spec to a launch. The command and the controller both take it."""

from collections.abc import Collection, Iterable, Mapping
from functools import partial

from kubetron.planning.chains.parent import parent_problems, with_start
from kubetron.planning.chains.sources import NO_KNOWN_CLAIMS, KnownClaims
from kubetron.planning.hardware import NodeCensus, largest_gpu, likeliest_gpu
from kubetron.planning.host import limits_hold_the_workers
from kubetron.planning.memory.fit import fits_the_gpu, gpu_mismatches
from kubetron.planning.search.choose import choose
from kubetron.planning.search.evaluate import spec_with
from kubetron.planning.speed import speed_of
from kubetron.planning.storage import claim_holds_the_checkpoints, with_claim_size
from kubetron.recipe.base import Json
from kubetron.recipe.defaults import NO_HISTORY, History
from kubetron.recipe.launch import Launch, Owner, launch_hash, spec_digest
from kubetron.recipe.merge import merge
from kubetron.recipe.problems import Problem, RecipeError, either
from kubetron.recipe.resolve import Basis, resolve
from kubetron.recipe.schema.runtime import BACKEND_NAMES, BackendName
from kubetron.recipe.schema.spec import Recipe
from kubetron.rules import check
from kubetron.rules.edits import (
    decay_kept_from_before,
    forbidden_edits,
    forbidden_storage_edits,
    ineffective_settings,
)
from kubetron.rules.init_from import mock_data_is_asked_for
from kubetron.rules.model import original_context_takes_effect
from kubetron.rules.placement import placement_problems
from kubetron.rules.pods import nulls_remove_nothing
from kubetron.rules.storage import paths_stay_in_the_namespace


def prepare_launch(
    owner: Owner,
    spec: Json,
    basis: Basis,
    *,
    backends: Collection[BackendName] = BACKEND_NAMES,
    history: History = NO_HISTORY,
    node_labels: Iterable[Mapping[str, str]] = (),
    claims: KnownClaims = NO_KNOWN_CLAIMS,
) -> Launch:
    """Resolves and checks. Raises RecipeError with every error at once.

    `backends` are those on offer, and `node_labels` tell how much memory the cluster's GPUs have.
    """
    written, kept_basis = spec, basis
    spec, basis = with_start(owner, spec, basis, history, claims)

    def resolved(spec: Json) -> Recipe:
        recipe = resolve(spec, basis, folder=owner.default_folder, history=history)
        return with_claim_size(recipe, history.trained)

    recipe, node_labels = resolved(spec), NodeCensus.of(node_labels)
    # Much else follows from a forbidden edit, and would only distract from it.
    forbidden = list(forbidden_edits(history.launched, recipe)) if history.launched else []
    forbidden += forbidden_storage_edits(history.trained, recipe) if history.trained else []
    if forbidden:
        raise RecipeError(forbidden)
    choice = choose(recipe, spec, basis, history, node_labels) if recipe.parallelism.auto else None
    laid_out = spec_with(spec, choice.layout) if choice else spec
    recipe = resolved(laid_out) if choice else recipe
    problems = list(choice.problems) if choice else []
    problems += parent_problems(recipe, written, kept_basis, history)
    problems += check(recipe)
    problems += ineffective_settings(recipe, spec, basis)
    problems += mock_data_is_asked_for(recipe, spec, history)
    problems += original_context_takes_effect(recipe, spec)
    problems += nulls_remove_nothing(spec)
    problems += paths_stay_in_the_namespace(recipe, owner.namespace, basis, history.launched)
    problems += decay_kept_from_before(recipe, spec, history)
    # The arithmetic means nothing for a layout that the rules refuse.
    if _passes(problems):
        speed = speed_of(recipe, likeliest_gpu(recipe, node_labels))
        problems += claim_holds_the_checkpoints(recipe, speed.run_seconds)
        problems += placement_problems(recipe, basis.levels)
        problems += limits_hold_the_workers(recipe)
    if _passes(problems) and recipe.resources.on_gpu:
        capacity = largest_gpu(recipe, node_labels)
        memory_problems = fits_the_gpu(
            recipe, capacity, history.launched, partial(_rewritten, laid_out, basis)
        )
        problems += (choice.explained(problem, recipe) if choice else problem for problem in memory_problems)
        problems += gpu_mismatches(recipe, node_labels)
    wanted = recipe.scheduling.backend
    usable = [backend for backend in BACKEND_NAMES if backend in backends and wanted in ("auto", backend)]
    if not usable:
        fix = f"install it, or use {either(['auto', *backends])}"
        problems.append(Problem("scheduling.backend", f"this cluster does not have {wanted}", fix))
    if errors := [problem for problem in problems if not problem.is_warning]:
        raise RecipeError(errors)
    # Only the operator reads these, and an edit of them leaves the launch the same.
    recipe = recipe.model_copy(
        update={"suspend": False, "after": None, "ttl_seconds_after_finished": None, "stages": None}
    )
    return Launch(
        owner=owner,
        hash=launch_hash(recipe, sets_decay=bool((spec.get("schedule") or {}).get("decaySteps"))),
        backend=usable[0],
        recipe=recipe,
        basis=kept_basis,
        spec_digest=spec_digest(written),
        warnings=list(map(str, problems)),
        runners_up=[resolved(spec_with(spec, other)) for other in choice.runners_up] if choice else [],
    )


def _rewritten(spec: Json, basis: Basis, changes: Json) -> Recipe | None:
    try:
        recipe = resolve(merge(spec, changes), basis, folder="rewritten")
    except RecipeError:
        return None
    return recipe if _passes(check(recipe)) and _passes(placement_problems(recipe, basis.levels)) else None


def _passes(problems: Iterable[Problem]) -> bool:
    return all(problem.is_warning for problem in problems)
