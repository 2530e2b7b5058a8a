"""Keeps a run's claim as its recipe asks: grows it, and moves the run's folder to another."""

from dataclasses import replace
from datetime import timedelta

from kubetron.controller.kube.client import Api, ApiError
from kubetron.controller.kube.events import last_event
from kubetron.controller.observe.diagnostics import storage_class_of, survey_volumes
from kubetron.controller.observe.rehearsal import has_user_ranges, small_resources_in
from kubetron.controller.policy import claims
from kubetron.controller.policy.observation import Observation, StorageCheck
from kubetron.controller.policy.phase import find_state
from kubetron.manifests import kinds, names
from kubetron.manifests.move import KEPT_SECONDS, MOVE_LABEL, move_job, move_name
from kubetron.objects.recipe import RecipeResource, Workload
from kubetron.objects.status import Reason, StatusReason
from kubetron.recipe.base import Json
from kubetron.recipe.defaults import is_set
from kubetron.recipe.launch import Launch, Owner
from kubetron.recipe.pod_template import items_at
from kubetron.recipe.problems import Problem
from kubetron.recipe.quantities import thousandths

MOVE_START_TIME = timedelta(seconds=60)  # before a pod that does not start counts as stuck
ON_ITS_WAY = ("ContainerCreating", "PodInitializing")


class RunStorage:
    """The claim of each run. One that is as its recipe asks is not read again until the recipe changes."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._settled: dict[str, object] = {}

    def forget(self, recipe_uid: str) -> None:
        self._settled.pop(recipe_uid, None)

    async def reconcile(self, seen: Observation, launch: Launch) -> StorageCheck:
        """Grows the claim. If the run has no pods and wants some, it also moves its folder."""
        found = StorageCheck(warnings=await self.resize(seen.resource, launch))
        if seen.workload or not ((state := find_state(seen)).wants_pods or state.stage):
            return found
        if source := seen.resource.status.moving_from:
            if why := await self._move(seen, launch, source):
                return replace(found, blocker=why)
            # No pod starts until the status says so, or a copy could follow that replaced newer checkpoints.
            done = StatusReason(
                Reason.MOVING_FOLDER, f"the run's folder is on claim {names.claim_name(launch)}"
            )
            return replace(found, blocker=done, has_moved=True)
        if not seen.uses_operator_queue:  # the queue asks for itself, as it needs the volumes' nodes too
            volumes = await survey_volumes(self._api, launch)
            if volumes.is_unsuitable:
                return replace(found, blocker=volumes.blocker)
        return found

    async def resize(self, resource: RecipeResource, launch: Launch, *, dry_run: bool = False) -> list[str]:
        """Has the run's own claim grow to `storage.size`. Returns warnings for what it cannot become."""
        owner, storage, size = launch.owner, launch.recipe.storage, launch.recipe.storage.size
        asked = storage, resource.generation
        if size is None or self._settled.get(owner.uid) == asked:
            return []
        claim = await self._api.get(kinds.PVC, owner.namespace, names.claim_name(launch))
        problems: list[Problem] = []
        if claim and claims.is_bound(claim):
            sets_size = is_set(resource.spec, "storage.size")
            problems += claims.settings_without_effect(launch, claim, sets_size=sets_size)
            if claims.is_too_small(claim, size) and (why := await self._grow(claim, size, dry_run=dry_run)):
                problems.append(claims.cannot_grow(claim, size, why))
        if claim is None or (claims.is_bound(claim) and not (problems or claims.is_too_small(claim, size))):
            self._settled[owner.uid] = asked
        return list(map(str, problems))

    async def _grow(self, claim: Json, size: str, *, dry_run: bool) -> str | None:
        """Asks for that size. Returns why the claim will not get it."""
        why = claims.why_not_expandable(claim, await storage_class_of(self._api, claim))
        if why or dry_run or thousandths(size) <= thousandths(claims.requested_size(claim)):
            return why
        metadata = claim["metadata"]
        patch = {"metadata": {"uid": metadata["uid"]}, "spec": {"resources": {"requests": {"storage": size}}}}
        try:
            await self._api.patch(kinds.PVC, metadata["namespace"], metadata["name"], patch)
        except ApiError as error:
            if not error.is_refusal:
                raise
            return str(error)
        return None

    async def _move(self, seen: Observation, launch: Launch, source: str) -> StatusReason | None:
        """Takes the next step of a move. Returns None once the launch's claim has the run's folder."""
        owner, name = launch.owner, move_name(launch.owner)
        body = await self._api.get(kinds.JOB, owner.namespace, name)
        if body is None:
            return await self._start_move(seen, launch, source)
        job = Workload.of(body)
        if job.launch_hash != launch.hash:  # an edit has overtaken it
            await self._api.delete(kinds.JOB, owner.namespace, name, job.uid)
            return _moving(launch, source)
        if job.is_complete:
            return None
        if job.failure is not None:
            cause = await self._trouble_of(owner, job) or job.failure
            return _move_failed(launch, source, f"{cause}; it is tried again in {KEPT_SECONDS // 60} minutes")
        if seen.now - job.created > MOVE_START_TIME and (trouble := await self._trouble_of(owner, job)):
            return _move_failed(launch, source, trouble)
        return _moving(launch, source)

    async def _start_move(self, seen: Observation, launch: Launch, source: str) -> StatusReason | None:
        if source == names.claim_name(launch):  # the edit has been undone
            return None
        is_required, namespace = seen.resource.status.may_have_trained, launch.owner.namespace
        claim = await self._api.get(kinds.PVC, namespace, source)
        if not (claim and claims.is_bound(claim)):
            return _move_failed(launch, source, "the old claim has no volume") if is_required else None
        if blocker := (await survey_volumes(self._api, launch, needs_own_claim=True)).blocker:
            return blocker
        job = move_job(
            launch,
            source,
            await small_resources_in(self._api, namespace),
            is_required=is_required,
            has_user_ranges=await has_user_ranges(self._api),
        )
        try:
            await self._api.create(job)
        except ApiError as error:
            if not error.is_refusal:
                raise
            return _move_failed(launch, source, str(error))
        return _moving(launch, source)

    async def _trouble_of(self, owner: Owner, job: Workload) -> str | None:
        """Why the Job's pod has failed, or is not running."""
        async for pod in self._api.list(
            kinds.POD, owner.namespace, labelSelector=f"{MOVE_LABEL}={owner.uid}"
        ):
            for container in items_at(pod, "status", "containerStatuses"):
                state = container["state"].get("terminated") or container["state"].get("waiting")
                if state is None or state.get("exitCode") == 0:
                    return None
                if state.get("reason") not in ON_ITS_WAY:
                    return str(state.get("message") or state.get("reason")).strip()
            return await self._last_warning(owner.namespace, pod["metadata"]["uid"])
        return await self._last_warning(owner.namespace, job.uid)

    async def _last_warning(self, namespace: str, uid: str) -> str | None:
        event = await last_event(self._api, namespace, f"involvedObject.uid={uid},type=Warning")
        return event.message if event else None


def _moving(launch: Launch, source: str) -> StatusReason:
    message = f"copying the run's folder from claim {source} to {names.claim_name(launch)}"
    return StatusReason(Reason.MOVING_FOLDER, f"{message}, in Job {move_name(launch.owner)}")


def _move_failed(launch: Launch, source: str, cause: str) -> StatusReason:
    return StatusReason(
        Reason.MOVE_FAILED,
        f"cannot copy the run's folder from claim {source} to {names.claim_name(launch)}: {cause}."
        f" Nothing on {source} has changed: undo the edit to go on there",
    )
