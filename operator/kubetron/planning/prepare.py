"""The one path from a user's spec to a launch. The command and the controller both take it."""

from collections.abc import Collection

from kubetron.planning.storage import claim_holds_the_checkpoints, with_claim_size
from kubetron.recipe.follow import NO_HISTORY, History
from kubetron.recipe.launch import Launch, Owner, digest, spec_digest
from kubetron.recipe.problems import Problem, RecipeError, either
from kubetron.recipe.resolve import Basis, resolve
from kubetron.recipe.runtime import BACKENDS, Backend
from kubetron.recipe.section import Json
from kubetron.rules import check
from kubetron.rules.edits import decay_kept_from_before, forbidden_edits
from kubetron.rules.wishes import unmet_wishes


def prepare(
    owner: Owner,
    spec: Json,
    basis: Basis,
    *,
    backends: Collection[Backend] = BACKENDS,
    history: History = NO_HISTORY,
) -> Launch:
    """Resolves and checks. `backends` are those on offer. Raises RecipeError with every error at once."""
    recipe = resolve(spec, basis, folder=owner.default_folder, history=history)
    recipe = with_claim_size(recipe, history.launched)
    # Much else follows from a forbidden edit, and would only distract from it.
    if history.launched and (forbidden := list(forbidden_edits(history.launched, recipe))):
        raise RecipeError(forbidden)
    problems = [*check(recipe), *claim_holds_the_checkpoints(recipe), *unmet_wishes(recipe, spec, basis)]
    problems += decay_kept_from_before(recipe, spec, history)
    wanted = recipe.scheduling.backend
    usable = [backend for backend in BACKENDS if backend in backends and wanted in ("auto", backend)]
    if not usable:
        fix = f"install it, or use {either(['auto', *backends])}"
        problems.append(Problem("scheduling.backend", f"this cluster does not have {wanted}", fix))
    if errors := [problem for problem in problems if not problem.is_warning]:
        raise RecipeError(errors)
    recipe = recipe.model_copy(update={"suspend": False})  # a resumed run is the same launch
    return Launch(
        owner=owner,
        hash=digest(recipe.to_json()),
        backend=usable[0],
        recipe=recipe,
        basis=basis,
        spec_digest=spec_digest(spec),
        warnings=list(map(str, problems)),
    )
