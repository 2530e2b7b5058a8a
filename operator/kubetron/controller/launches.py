"""Checks recipes, freezes their launches in ConfigMaps, and creates a launch's objects."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from http import HTTPStatus

from pydantic import ValidationError

from kubetron.controller.kube.cache import Cache
from kubetron.controller.kube.client import Api, ApiError
from kubetron.controller.kube.companions import CompanionIndex, require_served, workload_parts
from kubetron.controller.observe.kueue import KueueProbe
from kubetron.controller.observe.parents import ParentFinder
from kubetron.controller.observe.rehearsal import RehearsedPod, has_user_ranges, rehearse_pod
from kubetron.controller.policy.chains import ChainCheck, has_begun, needs_its_parents
from kubetron.controller.policy.launch_check import (
    claim_left_by,
    follows_profile,
    is_unedited,
    resolve_launch,
    should_launch,
    with_folder,
    with_size_in_spec,
)
from kubetron.controller.policy.observation import LaunchCheck
from kubetron.controller.policy.permission import require_allowed
from kubetron.manifests import kinds, names
from kubetron.manifests.backends.base import Backend
from kubetron.manifests.backends.registry import BACKENDS
from kubetron.manifests.compute_domain import channel_warnings, lacks_channel
from kubetron.manifests.placers.base import PlacerContext
from kubetron.manifests.placers.registry import PLACERS, placer_for
from kubetron.manifests.pod import pod_template
from kubetron.manifests.render import companions, config_map, for_stages, render, workload
from kubetron.objects.recipe import RecipeResource
from kubetron.objects.status import Reason, RefusedError, Status, StatusReason
from kubetron.recipe.base import Json
from kubetron.recipe.launch import LAUNCH_FILE, Launch, Owner
from kubetron.recipe.limits import check_numbers
from kubetron.recipe.pod_template import SYSTEM_CLASS_PREFIX, map_at
from kubetron.recipe.problems import Problem, RecipeError, suggest
from kubetron.recipe.resolve import without_limits
from kubetron.recipe.schema.runtime import BackendName
from kubetron.report import Report

PAUSES_FOR_WEBHOOK_SECONDS = (0.2, 1)  # it looks for a workload's parts in a cache

type EditGate = Callable[[RecipeResource, Launch, Launch], Awaitable[StatusReason | None]]
"""Given a live run's launch and the one that is to follow, says why that must wait."""


class LaunchStore:
    """The frozen launch of each recipe, read from its ConfigMap once and then kept in memory."""

    def __init__(self, api: Api, cache: Cache, polled_from: str | None = None) -> None:
        """`polled_from` is the namespace that each run's NetworkPolicy lets in; None for no policies."""
        self._api, self._cache, self._polled_from = api, cache, polled_from
        self._frozen: dict[str, Launch] = {}  # by the recipe's UID; their ConfigMaps are immutable
        self._harmless_profiles: dict[str, Json] = {}  # changed since the launch, in nothing that it uses
        self._companions = CompanionIndex(api)
        self._parents = ParentFinder(api, cache, self._read)
        self.kueue = KueueProbe(api)

    def frozen(self, recipe_uid: str) -> Launch | None:
        return self._frozen.get(recipe_uid)

    def forget(self, recipe_uid: str) -> None:
        self._frozen.pop(recipe_uid, None)
        self._harmless_profiles.pop(recipe_uid, None)
        self._companions.forget(recipe_uid)

    async def check_and_freeze(
        self, resource: RecipeResource, gate: EditGate | None = None, leader: Report | None = None
    ) -> LaunchCheck:
        """Checks a new or edited spec, and freezes it if it is to take over."""
        checked, frozen = await self.check(resource, gate, leader), self.frozen(resource.owner.uid)
        # With no await since the check, so that no other recipe has been given the folder meanwhile.
        if checked.folder and (latest := self._cache.recipes.get(resource.owner.uid)):
            self._cache.folders.decide(latest, checked.folder)
        if checked.in_force and checked.in_force is not frozen:
            try:
                await self._ensure(config_map(checked.in_force, frozen), Reason.REJECTED)
            except RefusedError as error:
                return LaunchCheck(in_force=frozen, refusal=error.why, folder=checked.folder)
        return checked

    async def check(
        self, resource: RecipeResource, gate: EditGate | None = None, leader: Report | None = None
    ) -> LaunchCheck:
        """What `check_and_freeze` would find. It stores nothing, so the webhook asks it too."""
        try:
            frozen = await self._load(resource)
        except RefusedError as error:
            return LaunchCheck(refusal=error.why)
        found = await self._check_in_chain(resource, frozen, follows=follows_profile(resource, leader))
        if (new := found.in_force) and new is not frozen:
            found = replace(found, replaced=frozen, left_claim=claim_left_by(resource.status, frozen, new))
            obstacle = (
                await gate(resource, frozen, new) if gate and frozen and resource.status.is_live else None
            )
            if obstacle:
                found = LaunchCheck(in_force=frozen, wanted=new, edit_obstacle=obstacle)
        is_awaited = any(map(needs_its_parents, self._cache.chains.children(resource)))
        return replace(with_folder(resource, found, frozen, self._cache.folders.rival), is_awaited=is_awaited)

    async def _check_in_chain(
        self, resource: RecipeResource, frozen: Launch | None, *, follows: bool
    ) -> LaunchCheck:
        """A recipe that waits for another is checked in full, and no launch of it takes over."""
        try:
            chain = await self._parents.check(resource, frozen)
        except RefusedError as error:
            return LaunchCheck(
                in_force=frozen, refusal=error.why, parent_wait=None if has_begun(resource) else error.why
            )
        if chain.is_unresolvable:
            return LaunchCheck(in_force=frozen, parent_wait=chain.wait)
        found = await self._check_spec(resource, frozen, chain, follows=follows)
        if found.refusal and chain.has_new_parent(frozen) and not has_begun(resource):
            return replace(found, parent_wait=found.refusal)  # the old launch would load what has gone
        return replace(found, in_force=frozen, parent_wait=chain.wait) if chain.wait else found

    async def _check_spec(
        self, resource: RecipeResource, frozen: Launch | None, chain: ChainCheck, *, follows: bool
    ) -> LaunchCheck:
        has_new_profile = follows and frozen and self._has_new_profile(resource, frozen)
        is_outdated = has_new_profile or chain.has_new_parent(frozen) or chain.claims.is_source_gone
        if frozen and is_unedited(resource, frozen) and not is_outdated:
            return LaunchCheck(in_force=frozen, wanted=frozen)
        launch_check = LaunchCheck(in_force=frozen)
        try:
            profiles = await self._profiles()
            profile_spec = profiles.get(resource.profile)
            backends = await self._backends(resource)
            node_labels = self._cache.node_labels
            trained = await self._trained(resource, frozen)
            wanted = await asyncio.to_thread(
                resolve_launch,
                resource,
                frozen,
                profile_spec,
                backends,
                node_labels,
                trained,
                renews_profile=follows,
                chain=chain,
            )
            if wanted is frozen and follows and profile_spec is not None:
                self._harmless_profiles[resource.owner.uid] = without_limits(profile_spec)
            takes_over = wanted is not frozen and should_launch(resource, wanted, frozen)
            if takes_over or (wanted is not frozen and resource.is_suspended):
                await self._check_permission(resource, wanted, frozen, profiles)
            if not takes_over:
                return replace(launch_check, wanted=wanted)
            if resource.status.workload is None:
                wanted = await self.kueue.with_managed_backend(wanted, backends)
            await self.kueue.refuse_two_placers(wanted)
            await self._dry_run(wanted)
            pod = await self.admitted_pod(wanted, Reason.REJECTED)
            wanted = wanted.model_copy(update={"warnings": [*wanted.warnings, *pod.warnings]})
            await self._try_companions(wanted, resource)
            wanted = await self._with_channel_warnings(wanted)
        except RefusedError as error:
            return replace(launch_check, refusal=error.why)
        return LaunchCheck(in_force=wanted, wanted=wanted)

    def _has_new_profile(self, resource: RecipeResource, frozen: Launch) -> bool:
        """A run that has ended, or is suspended, takes it up once a user starts it again."""
        profile = self._cache.profiles.get("", resource.profile)
        if profile is None or resource.status.has_ended or resource.is_suspended:
            return False
        return without_limits(profile) not in (
            frozen.basis.profile,
            self._harmless_profiles.get(resource.owner.uid),
        )

    async def render(self, launch: Launch, context: PlacerContext) -> list[Json]:
        """The launch's objects. In a thread, since a placer may search the cluster's topology."""
        if self._lacks_channel(launch):
            context = replace(context, serves_compute_domains=await self._api.serves(kinds.COMPUTE_DOMAIN))
        ranges = self._cache.limit_ranges.in_namespace(launch.owner.namespace)
        context = replace(context, has_user_ranges=await has_user_ranges(self._api), limit_ranges=ranges)
        return await asyncio.to_thread(render, launch, context, self._polled_from)

    async def start(self, launch: Launch, objects: list[Json], status: Status) -> None:
        """Creates those of the objects that are missing, and deletes older launches. Raises RefusedError."""
        await require_served(self._api, objects, Reason.CREATE_FAILED)
        if not await self.delete_companions(launch.owner, BACKENDS[launch.backend].kind):
            return  # until those of the last workload have gone
        self._companions.expect(launch.owner, objects)
        backend, made = BACKENDS[launch.backend], list[Json]()
        for body in objects:
            if kinds.Kind.of(body) == backend.kind:
                await self._ensure_workload(backend, body, workload_parts(made))
            elif not _would_replace_lost_claim(body, status):
                made.append(await self._ensure(body, Reason.CREATE_FAILED))
        await self._delete_outdated(launch, status)

    async def start_stage(self, launch: Launch, status: Status, *, is_in_force: bool) -> None:
        """Creates what a stage's Job needs. Older launches stay beside an edit's. Raises RefusedError."""
        frozen = self.frozen(launch.owner.uid)
        for body in for_stages(launch, self._polled_from, frozen):
            if not _would_replace_lost_claim(body, status):
                await self._ensure(body, Reason.CREATE_FAILED)
        if is_in_force:
            await self._delete_outdated(launch, status)

    async def _delete_outdated(self, launch: Launch, status: Status) -> None:
        namespace = launch.owner.namespace
        kept = ",".join({launch.hash, status.trained_launch or launch.hash})  # edits are compared with that
        outdated = f"{names.UID_LABEL}={launch.owner.uid},{names.LAUNCH_LABEL} notin ({kept})"
        async for item in self._api.list(kinds.CONFIG_MAP, namespace, labelSelector=outdated):
            await self._api.delete(
                kinds.CONFIG_MAP, namespace, item["metadata"]["name"], item["metadata"]["uid"]
            )

    async def delete_companions(
        self, owner: Owner, workload_kind: kinds.Kind, *, has_ended: bool = False
    ) -> bool:
        """Deletes the companions of a run with no pods, unless in use. Returns whether none is left."""
        if not await self._companions.of(owner):
            return True
        found = await self._api.get(workload_kind, owner.namespace, names.base_name(owner))
        has_workload = found is not None and names.recipe_uid_of(found) == owner.uid
        if has_workload and not has_ended:
            return False
        return await self._companions.delete(owner, keeps_workload=has_workload)

    async def _load(self, resource: RecipeResource) -> Launch | None:
        owner, reference = resource.owner, resource.status.launch
        launch = self._frozen.get(owner.uid)
        if not (launch and reference and launch.hash == reference.hash):
            self._frozen.pop(owner.uid, None)
            self._harmless_profiles.pop(owner.uid, None)
            launch = await self._read(owner, reference.hash) if reference else None
        if launch:
            launch = self._frozen[owner.uid] = with_size_in_spec(resource, launch)
        return launch

    async def _trained(self, resource: RecipeResource, frozen: Launch | None) -> Launch | None:
        launch_hash = resource.status.trained_hash
        if frozen and frozen.hash == launch_hash:
            return frozen
        with suppress(RefusedError):  # the launcher compares too
            return await self._read(resource.owner, launch_hash) if launch_hash else None
        return None

    async def _read(self, owner: Owner, launch_hash: str) -> Launch | None:
        name = names.config_map_name(owner, launch_hash)
        stored = await self._api.get(kinds.CONFIG_MAP, owner.namespace, name)
        return _verified_launch(stored, owner) if stored else None

    async def _backends(self, resource: RecipeResource) -> list[BackendName]:
        """A run keeps the kind of workload that it started with."""
        if started := resource.status.workload:
            return [name for name, backend in BACKENDS.items() if backend.kind.name == started.kind]
        return [name for name, backend in BACKENDS.items() if await self._serves(backend.kind)]

    async def _serves(self, kind: kinds.Kind) -> bool:
        """The cache may not yet know of a kind that has just been installed."""
        store = self._cache.workloads[kind.name]
        return (store.is_current and store.is_served) or await self._api.serves(kind)

    async def _profiles(self) -> dict[str, Json]:
        """Their specs by name. Not from the cache, since one may be the file's previous document."""
        return {
            item["metadata"]["name"]: map_at(item, "spec") async for item in self._api.list(kinds.PROFILE)
        }

    async def _check_permission(
        self, resource: RecipeResource, wanted: Launch, frozen: Launch | None, profiles: dict[str, Json]
    ) -> None:
        require_allowed(resource, wanted, frozen, profiles, await self.kueue.default_for(wanted))
        name = map_at(wanted.recipe.pod_template, "spec").get("priorityClassName")
        if not (name and isinstance(name, str)):
            return
        classes = [item["metadata"]["name"] async for item in self._api.list(kinds.PRIORITY_CLASS)]
        if name not in classes:
            usable = [each for each in classes if not each.startswith(SYSTEM_CLASS_PREFIX)]
            fix = suggest(name, usable) if usable else "have it created, or leave it out"
            problem = Problem("podTemplate.spec.priorityClassName", f"there is no PriorityClass {name}", fix)
            raise RefusedError(Reason.PRIORITY_CLASS_NOT_FOUND, str(problem))

    async def _dry_run(self, launch: Launch) -> None:
        """Has the API server check the workload, before a good launch is stopped for a bad one.

        Always as a Job too: the other kinds accept pod templates from which no pod can be made.
        """
        for backend in dict.fromkeys(["job", *BACKENDS[launch.backend].tried_as]):
            trial = launch.model_copy(update={"backend": backend})
            body = workload(trial, PLACERS["scheduler"], PlacerContext())
            body["metadata"]["name"] = f"rehearsal-{launch.hash}"
            try:
                await self._api.create(body, dry_run=True)
            except ApiError as error:
                if error.status in (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY):
                    message = f"the API server refuses the pods; check spec.podTemplate and spec.env: {error}"
                    raise RefusedError(Reason.REJECTED, message) from None
                if not error.is_refusal:  # a quota, say, is for the real attempt to report
                    raise

    async def _with_channel_warnings(self, launch: Launch) -> Launch:
        if not self._lacks_channel(launch):
            return launch
        found = channel_warnings(launch.recipe, is_served=await self._api.serves(kinds.COMPUTE_DOMAIN))
        return launch.model_copy(update={"warnings": [*launch.warnings, *found]})

    def _lacks_channel(self, launch: Launch) -> bool:
        pod = pod_template(launch, BACKENDS[launch.backend].index_label)["spec"]
        return lacks_channel(launch.recipe, pod, list(self._cache.nodes.values()))

    async def admitted_pod(self, launch: Launch, reason: Reason) -> RehearsedPod:
        """What admission makes of the launch's pods. Raises RefusedError with that reason."""
        pod = await rehearse_pod(self._api, launch)
        if pod.refusal:
            raise RefusedError(reason, pod.refusal)
        return pod

    async def _try_companions(self, launch: Launch, resource: RecipeResource) -> None:
        """Has the API server check the workload's companions, whose kinds it may not even have."""
        # Not the ComputeDomain: a run may do without, and is only warned.
        context = PlacerContext(resource.labels, serves_compute_domains=False)
        objects = companions(launch, placer_for(launch, resource.labels), context)
        await require_served(self._api, objects, Reason.REJECTED)
        for body in objects:
            body["metadata"]["name"] = f"rehearsal-{launch.hash}"
            try:
                await self._api.create(body, dry_run=True)
            except ApiError as error:
                if not error.is_refusal:
                    raise
                message = f"the API server refuses the run's {body['kind']}: {error}"
                raise RefusedError(Reason.REJECTED, message) from None

    async def _ensure_workload(self, backend: Backend, body: Json, parts: list[Json]) -> None:
        """Creates the workload, unless the last one's child is still there. `parts` also come to own it."""
        metadata = body["metadata"]
        if not backend.deletes_in_foreground:
            kind, name = backend.children(metadata["name"])[0]
            if child := await self._api.get(kind, metadata["namespace"], name):
                _require_same_recipe(child, body)  # the new workload would take it for its own
                return
        metadata["ownerReferences"] += parts
        for pause in PAUSES_FOR_WEBHOOK_SECONDS if parts else ():
            with suppress(RefusedError):
                await self._ensure(body, Reason.CREATE_FAILED)
                return
            await asyncio.sleep(pause)
        await self._ensure(body, Reason.CREATE_FAILED)

    async def _ensure(self, body: Json, reason: Reason) -> Json:
        """Creates the object unless the recipe has it already. Raises RefusedError with that reason."""
        kind, metadata = kinds.Kind.of(body), body["metadata"]
        # Asked first, because a quota that is used up refuses even to say that the object exists.
        existing = await self._api.get(kind, metadata["namespace"], metadata["name"])
        if existing is None:
            try:
                return await self._api.create(body)
            except ApiError as error:
                if not error.is_refusal:
                    raise
                raise RefusedError(reason, f"cannot create {kind.name} {metadata['name']}: {error}") from None
        if kind != kinds.PVC:
            _require_same_recipe(existing, body)
        return existing


def _would_replace_lost_claim(body: Json, status: Status) -> bool:
    """An empty claim in place of a lost one would send the run back to step 0 without a word."""
    return status.checkpoint is not None and kinds.Kind.of(body) == kinds.PVC


def _require_same_recipe(existing: Json, ours: Json) -> None:
    if names.recipe_uid_of(existing) != names.recipe_uid_of(ours):
        name = f"{existing['kind']} {existing['metadata']['name']}"
        raise RefusedError(
            Reason.NAME_IN_USE, f"{name} belongs to something else; delete it, or rename the recipe"
        )


def _verified_launch(config_map: Json, owner: Owner) -> Launch | None:
    """The launch in a ConfigMap, if it is that recipe's: anyone in the namespace can write one."""
    try:
        launch = Launch.parse(config_map.get("data", {}).get(LAUNCH_FILE, ""))
    except ValidationError as error:
        raise RefusedError(Reason.LAUNCH_UNREADABLE, _unreadable_message(config_map, error)) from None
    try:
        check_numbers(launch.recipe)
    except RecipeError:
        return None
    return launch if launch.owner == owner else None


def _unreadable_message(config_map: Json, error: ValidationError) -> str:
    first = error.errors()[0]
    where = ".".join(map(str, first["loc"])) or LAUNCH_FILE
    return (
        f"ConfigMap {config_map['metadata']['name']}, which holds this run's frozen recipe, cannot be read"
        f" ({where}: {first['msg']}); if a later Kubetron wrote it, upgrade again;"
        " or copy its schedule.decaySteps to the spec and delete it, and the spec is resolved afresh"
    )
