"""Looks up the recipes and the claims that a recipe starts from or waits for.

Recipes are read from the API server and not from the cache, since one may be the file's previous document.
"""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import replace

from kubetron.controller.kube.cache import Cache
from kubetron.controller.kube.client import Api
from kubetron.controller.policy.chains import NO_CHAIN, ChainCheck, has_begun, why_it_waits
from kubetron.controller.policy.launch_check import is_unedited
from kubetron.manifests import kinds, names
from kubetron.manifests.claim_pod import is_for_one_node
from kubetron.objects.recipe import RecipeResource
from kubetron.objects.status import Reason, RefusedError, StatusReason
from kubetron.planning.chains.links import AFTER, PARENT, Links, cycle_problem, lineage
from kubetron.planning.chains.parent import Parent, unlaunched_parent
from kubetron.planning.chains.sources import KnownClaims, path_on_own_claim, source_claim
from kubetron.recipe.launch import Launch, Owner
from kubetron.recipe.pod_template import map_at
from kubetron.recipe.problems import Problem, RecipeError

type LaunchReader = Callable[[Owner, str], Awaitable[Launch | None]]
type Recipes = Mapping[str, RecipeResource]


class ParentFinder:
    """Makes a recipe's `ChainCheck`. For a recipe that names no other run, it asks nothing."""

    def __init__(self, api: Api, cache: Cache, read_launch: LaunchReader) -> None:
        self._api, self._cache, self._read_launch = api, cache, read_launch

    async def check(self, resource: RecipeResource, frozen: Launch | None) -> ChainCheck:
        """Raises RefusedError for a cycle, and for a new parent of a run that has trained."""
        links, status = Links.of(resource.spec), resource.status
        is_edited = frozen is None or not is_unedited(resource, frozen)
        if not (links.fields or resource.spec.get("initFrom")) or (status.has_ended and not is_edited):
            return NO_CHAIN
        found = ChainCheck(claims=await self._known_claims(resource, frozen))
        if not links.fields or (has_begun(resource) and not is_edited):
            return found
        recipes = await self._ancestors(resource)
        if problem := cycle_problem(resource.owner.name, {name: each.spec for name, each in recipes.items()}):
            raise RefusedError(Reason.INVALID_RECIPE, str(problem))
        pinned = Parent.kept_in(frozen.basis) if frozen else None
        is_pinned = links.parent in (None, pinned and pinned.name)
        if frozen and status.may_have_trained and not is_pinned:
            fix = "undo the edit, or apply it under a new name"
            problem = Problem(PARENT, "the run has trained, and goes on from its own weights", fix)
            raise RefusedError(Reason.INVALID_RECIPE, str(problem))
        if has_begun(resource) and is_pinned:
            return found
        # A folder outlives its recipe, so a launched run has no need of a parent that has been deleted.
        has_had = {PARENT: is_pinned, AFTER: not is_edited}
        waits = [
            why_it_waits(name, field, recipes.get(name))
            for name, field in links.fields.items()
            if name in recipes or not has_had[field]
        ]
        wait = max(filter(None, waits), key=lambda why: why.is_warning, default=None)
        # One that has trained gets here only if its launch's ConfigMap is lost.
        found = replace(found, wait=None if status.may_have_trained else wait)
        if links.parent is None:
            return found
        if is_pinned and links.parent not in recipes:
            return replace(found, parent=pinned)
        if parent := await self._describe(links.parent, recipes):
            return replace(found, parent=parent)
        unreadable = StatusReason(Reason.WAITING_FOR_PARENT, f"waiting for recipe {links.parent} to be valid")
        return replace(found, wait=wait or unreadable, is_unresolvable=True)

    async def _ancestors(self, resource: RecipeResource) -> Recipes:
        """The recipe and all that it waits for, by name. One that is being deleted counts as gone."""
        found, wanted = {resource.owner.name: resource}, list(Links.of(resource.spec).fields)
        for name in wanted:  # which grows
            body = (
                None if name in found else await self._api.get(kinds.RECIPE, resource.owner.namespace, name)
            )
            if body and not (earlier := RecipeResource.of(body)).is_deleting:
                found[name] = earlier
                wanted += Links.of(earlier.spec).fields
        return found

    async def _describe(self, name: str, recipes: Recipes) -> Parent | None:
        """The parent as its launch has it, or else as its spec and those before it resolve."""
        unlaunched, parent = list[RecipeResource](), None
        for each in reversed(lineage(name, {name: each.spec for name, each in recipes.items()})):
            if parent := await self._launched(recipes[each]):
                break
            unlaunched.insert(0, recipes[each])
        for resource in unlaunched:
            owner, profile = resource.owner, self._cache.profiles.get("", resource.profile) or {}
            try:
                parent = unlaunched_parent(owner, resource.spec, profile, parent, names.new_claim_name(owner))
            except RecipeError:
                return None
        if parent is None:
            return None
        resource = recipes[name]
        claim = await self._api.get(kinds.PVC, resource.owner.namespace, parent.claim)
        is_shared = not is_for_one_node(claim) if claim else parent.is_shared
        saved = None if why_it_waits(name, PARENT, resource) else resource.status.checkpoint
        return parent.model_copy(update={"step": saved.step if saved else 0, "is_shared": is_shared})

    async def _launched(self, resource: RecipeResource) -> Parent | None:
        """None also while an edit is yet to be looked at, which may be of the file that has the child."""
        status, launch = resource.status, None
        if status.launch and (status.has_ended or status.observed_generation == resource.generation):
            with suppress(RefusedError):
                launch = await self._read_launch(resource.owner, status.launch.hash)
        if launch is None:
            return None
        return Parent.of(resource.owner.name, launch.recipe, launch.basis, names.claim_name(launch))

    async def _known_claims(self, resource: RecipeResource, frozen: Launch | None) -> KnownClaims:
        owner, status = resource.owner, resource.status
        if status.may_have_trained:
            source = (
                frozen
                and status.checkpoint
                and _needs_a_pod(resource, frozen)
                and source_claim(frozen.recipe)
            )
            is_gone = bool(source) and not await self._has_claim(owner, str(source))
            return KnownClaims(has_saved=status.checkpoint is not None, is_source_gone=is_gone)
        path = map_at(resource.spec, "initFrom").get("checkpoint")
        if not (path and path_on_own_claim(path)) or (frozen and is_unedited(resource, frozen)):
            return KnownClaims()
        # A suspended recipe's claim can be filled before it starts.
        is_new = not (resource.is_suspended or await self._has_claim(owner, names.new_claim_name(owner)))
        return KnownClaims(self._cache.folders.claims_in(owner), is_own_new=is_new)

    async def _has_claim(self, owner: Owner, name: str) -> bool:
        claim = await self._api.get(kinds.PVC, owner.namespace, name)
        return claim is not None and "deletionTimestamp" not in claim["metadata"]


def _needs_a_pod(resource: RecipeResource, frozen: Launch) -> bool:
    """Whether the run waits for a new pod: to train, to export, or for an edit that is held back."""
    status = resource.status
    if status.is_past_training:
        return not (status.stages and status.stages.export and status.stages.export.state == "Running")
    return not status.holds("Scheduled") or (
        status.holds("EditPending") and not is_unedited(resource, frozen)
    )
