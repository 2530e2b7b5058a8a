"""Reconciles one recipe: observe, decide, act.

All reading is in `_observe`, and all judgement in the pure `decide`. The status is written before pods
are stopped, and a launch is recorded in it before anything is started.
"""

import asyncio
import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from http import HTTPStatus

from kubetron.controller.kube.cache import Cache
from kubetron.controller.kube.client import Api, ApiError
from kubetron.controller.kube.events import WarningIndex, record_event
from kubetron.controller.kube.workloads import WorkloadClient
from kubetron.controller.launches import LaunchStore
from kubetron.controller.observe.diagnostics import gather_diagnostics, unready_since
from kubetron.controller.observe.kueue import TWO_PLACERS
from kubetron.controller.observe.placement import SchedulerClient
from kubetron.controller.observe.reports import ReportClient
from kubetron.controller.policy.decide import Decision, decide
from kubetron.controller.policy.observation import Action, Observation
from kubetron.controller.policy.permission import with_limits
from kubetron.controller.policy.phase import find_state
from kubetron.controller.policy.pod_actions import DeletePod, LabelPod, PinPod, PodAction
from kubetron.controller.policy.stages import planned_stages, why_edit_is_unprepared
from kubetron.controller.provisioner import Provisioner
from kubetron.controller.stages import StageRunner
from kubetron.controller.storage import RunStorage
from kubetron.manifests import kinds
from kubetron.manifests.backends.job import TRACKING_FINALIZER
from kubetron.manifests.backends.registry import BACKENDS_BY_KIND
from kubetron.manifests.placers.base import PlacerContext
from kubetron.manifests.placers.kubetron import pin
from kubetron.manifests.placers.pod_group import join_subgroup
from kubetron.objects.pod import Pod
from kubetron.objects.recipe import RecipeResource
from kubetron.objects.status import Reason, RefusedError, StatusReason
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Launch
from kubetron.report import now

STALE_RETRY_SECONDS = 0.5
RECHECK_SECONDS = 120  # a refusal may rest on what no watch of ours sees
RESYNC_SECONDS = 600
CALLS_AT_ONCE = 8  # leaves connections for other runs while a large gang is pinned
# A patch's answer if the pod has gone, or another has its name. The watch will say so.
POD_IS_GONE = (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT, HTTPStatus.UNPROCESSABLE_ENTITY)

logger = logging.getLogger(__name__)


class _StaleError(Exception):
    """The recipe, or what Kueue does with it, has changed since it was observed."""


class Reconciler:
    """Brings one recipe's status, workload and pods up to date. The work queue calls it."""

    def __init__(
        self,
        api: Api,
        cache: Cache,
        launches: LaunchStore,
        reports: ReportClient,
        placement: SchedulerClient,
        progress_seconds: int,
    ) -> None:
        self._api, self._cache, self._launches, self._reports = api, cache, launches, reports
        self._placement, self._pods = placement, PodControl(api, cache)
        self._workloads = WorkloadClient(api, cache)
        self._provisioner = Provisioner(api, cache, placement.quota_allows)
        self._warnings, self._progress_seconds = WarningIndex(api), progress_seconds
        self._storage, self._stages = RunStorage(api), StageRunner(api, cache, launches, reports)

    async def __call__(self, uid: str) -> float | None:
        """Returns the seconds after which to requeue the recipe, or None."""
        resource = self._cache.recipes.get(uid)
        if resource is None or resource.is_deleting:
            self._launches.forget(uid)
            self._storage.forget(uid)
            self._provisioner.forget(uid)
            self._workloads.forget(uid)
            self._placement.leave_queue(uid, is_vacated=True)  # its pods count for as long as they last
            return None
        held = self._cache.folders.seconds_held(uid)  # no watch says when that is over
        try:
            seconds = await self._reconcile(resource)
        except _StaleError:
            await self._refresh(resource)
            return STALE_RETRY_SECONDS
        if seconds is not None:
            return seconds
        return held or (RESYNC_SECONDS if resource.status.holds("Validated") else RECHECK_SECONDS)

    async def _reconcile(self, resource: RecipeResource) -> float | None:
        seen = await self._observe(resource)
        seen, answer_due = await self._provisioner.update(
            seen, is_queued=self._placement.is_queued(resource.owner.uid)
        )
        decision = decide(seen)
        if decision.status.launch != resource.status.launch:
            # Nothing is started or stopped for a launch until the status has recorded it.
            await self._write_status(resource, decision)
            return 0
        refused = await self._start(seen) if decision.action is Action.START else None
        has_started, decision = decision.action is Action.START and not refused, refused or decision
        resource = await self._write_status(resource, decision)
        if decision.is_expired:
            await self._delete_expired(resource)
            return STALE_RETRY_SECONDS  # if it has changed meanwhile, it is still there
        # After the status, which must outlive the pods that it was read from.
        if decision.action is Action.STOP and seen.workload and not seen.workload.is_deleting:
            await self._confirm_unchanged(resource)
            await self._workloads.delete(resource, seen.workload)
        await self._pods.apply(
            resource.owner.namespace, decision.pod_actions, self._provisioner.pod_annotations(resource.owner)
        )
        has_ended = resource.status.is_past_training
        if (reference := resource.status.workload) and not (
            has_started or seen.live_pods or (seen.workload and not has_ended)
        ):
            kind = BACKENDS_BY_KIND[reference.kind].kind
            await self._launches.delete_companions(resource.owner, kind, has_ended=has_ended)
        # A new status may call for a next step, and the watch does not queue this replica's own writes.
        if decision.status.differs_beyond_progress(seen.resource.status):
            return 0
        return min((each for each in (decision.requeue_after, answer_due) if each is not None), default=None)

    async def _observe(self, resource: RecipeResource) -> Observation:
        uid = resource.owner.uid
        workload = await self._workloads.get(resource)
        pods = self._cache.pods_of(uid)
        leader, follower = (
            (None, None) if resource.status.is_past_training else await self._reports.poll(pods)
        )
        launch_check = await self._launches.check_and_freeze(resource, self._admit_edit, leader)
        unready = await unready_since(self._api, self._nodes_not_known_ready(pods))
        seen = Observation(
            resource,
            launch_check,
            now(),
            workload,
            pods,
            self._cache.deleted_pod_reports.get(uid),
            leader,
            follower,
            unready_nodes=unready,
            are_most_nodes_unready=bool(unready) and self._cache.are_most_nodes_unready,
            nodes=self._cache.nodes,
            node_labels=self._cache.node_labels,
            progress_seconds=self._progress_seconds,
        )
        seen = replace(seen, default_placer=await self._launches.kueue.default_placer(seen))
        seen = with_limits(seen, self._cache.profiles.by_name())
        seen = replace(seen, stages=planned_stages(seen, self._stages.settings(resource)))
        if launch := launch_check.in_force:
            seen = replace(seen, storage=await self._storage.reconcile(seen, launch))
        seen = replace(seen, stages=await self._stages.reconcile(seen))
        if launch and not resource.status.is_past_training:
            seen = replace(seen, excluded_nodes=await self._placement.excluded_nodes(seen, launch))
            if workload and seen.placer and seen.has_current_workload:
                diagnostics = await gather_diagnostics(
                    self._api, self._warnings, launch, seen.placer, workload, seen.gang
                )
                seen = replace(
                    seen, diagnostics=diagnostics, placement_score=await self._placement.score(seen, launch)
                )
        if seen.uses_operator_queue and seen.default_placer == "kueue" and workload is None:
            seen = replace(seen, start_blocker=TWO_PLACERS)
        elif launch and seen.uses_operator_queue and find_state(seen).wants_pods:
            return await self._placement.join_queue(seen, launch)
        # Its nodes stay reserved while its folder is copied.
        self._placement.leave_queue(uid, is_vacated=seen.is_vacated and not seen.storage.is_moving)
        if launch and workload is None and not seen.uses_operator_queue and find_state(seen).wants_pods:
            return replace(seen, quota_refusal=await self._placement.quota_refusal(seen, launch))
        return seen

    async def _admit_edit(
        self, resource: RecipeResource, frozen: Launch, wanted: Launch
    ) -> StatusReason | None:
        """No node is reserved for an edit until its data is ready."""
        unprepared = why_edit_is_unprepared(resource.status, frozen, wanted)
        return unprepared or await self._placement.admit_edit(resource, frozen, wanted)

    def _nodes_not_known_ready(self, pods: Iterable[Pod]) -> set[str]:
        names = {pod.node for pod in pods if pod.node and (pod.is_deleting or not pod.has_ended)}
        return {name for name in names if not ((node := self._cache.nodes.get(name)) and node.is_ready)}

    async def _start(self, seen: Observation) -> Decision | None:
        """Creates the launch's objects. Returns another decision if the cluster refuses."""
        launch = seen.launch_check.in_force
        assert launch is not None
        if await self._launches.kueue.default_placer(seen, afresh=True) != seen.default_placer:
            raise _StaleError
        reserved = seen.schedule_result.nodes if seen.schedule_result else ()
        context = PlacerContext(
            seen.resource.labels,
            list(self._cache.nodes.values()),
            seen.excluded_nodes,
            recipe_annotations=seen.resource.annotations,
            default_placer=seen.default_placer,
            leaves_export=seen.stages.statuses.leaves_export,
            reserved_nodes=[self._cache.nodes[name] for name in reserved if name in self._cache.nodes],
        )
        objects = await self._launches.render(launch, context)
        await self._confirm_unchanged(seen.resource)
        self._cache.deleted_pod_reports.pop(seen.resource.owner.uid, None)
        self._workloads.expect_change(seen.resource.owner.uid)
        try:
            if not seen.uses_operator_queue:  # which has asked already
                await self._launches.admitted_pod(launch, Reason.CREATE_FAILED)
            await self._launches.start(launch, objects, seen.resource.status)
        except RefusedError as error:
            return decide(replace(seen, start_blocker=error.why))
        except ApiError as error:  # a webhook that is down, say: the status must tell, and the nodes go free
            why = StatusReason(Reason.CREATE_FAILED, f"cannot start the run: {error}")
            return decide(replace(seen, start_blocker=why))
        return None

    async def _write_status(self, resource: RecipeResource, decision: Decision) -> RecipeResource:
        if decision.status == resource.status:
            return resource
        owner = resource.owner
        metadata = {"name": owner.name, "namespace": owner.namespace, "resourceVersion": resource.version}
        try:
            written = await self._api.replace_status(
                kinds.RECIPE.new(metadata, status=decision.status.to_json())
            )
        except ApiError as error:
            if error.status in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
                raise _StaleError from None
            raise
        updated = RecipeResource.of(written)
        if self._cache.recipes.get(owner.uid) is resource:  # unless the watch has been quicker
            self._cache.put_recipe(updated)
        for event in decision.events:
            await record_event(self._api, owner, event)
        return updated

    async def _delete_expired(self, resource: RecipeResource) -> None:
        """Deletes that very version of the recipe, so that an edit which has just reopened it saves it."""
        owner = resource.owner
        logger.info("Deleting the recipe, since its ttlSecondsAfterFinished is over")
        await self._api.delete(kinds.RECIPE, owner.namespace, owner.name, owner.uid, version=resource.version)

    async def _confirm_unchanged(self, resource: RecipeResource) -> None:
        """Reads the recipe again, since pods are never started or stopped on the word of the cache alone."""
        body = await self._api.get(kinds.RECIPE, resource.owner.namespace, resource.owner.name)
        if body is None or body["metadata"]["resourceVersion"] != resource.version:
            raise _StaleError

    async def _refresh(self, resource: RecipeResource) -> None:
        uid, known = resource.owner.uid, self._cache.recipes.get(resource.owner.uid)
        body = await self._api.get(kinds.RECIPE, resource.owner.namespace, resource.owner.name)
        if body is None or body["metadata"]["uid"] != uid:
            self._cache.drop_recipe(uid)
        elif self._cache.recipes.get(uid) is known:
            self._cache.put_recipe(RecipeResource.of(body))


class PodControl:
    """Pins, labels, untracks and deletes single pods, a few at a time."""

    def __init__(self, api: Api, cache: Cache) -> None:
        self._api, self._cache = api, cache

    async def apply(self, namespace: str, actions: list[PodAction], annotations: Mapping[str, str]) -> None:
        """`annotations` go on the pods that are pinned."""
        limit = asyncio.Semaphore(CALLS_AT_ONCE)

        async def limited(action: PodAction) -> None:
            async with limit:
                await self._apply_one(namespace, action, annotations)

        async with asyncio.TaskGroup() as tasks:
            for action in actions:
                tasks.create_task(limited(action))

    async def _apply_one(self, namespace: str, action: PodAction, annotations: Mapping[str, str]) -> None:
        pod = action.pod
        if isinstance(action, PinPod):
            await self._patch(namespace, pod, pin(pod.uid, pod.gated_terms or [], action.node, annotations))
            return
        if isinstance(action, LabelPod):
            await self._patch(namespace, pod, join_subgroup(pod.uid, action.labels))
            return
        if pod.is_tracked:
            metadata = {"uid": pod.uid, "$deleteFromPrimitiveList/finalizers": [TRACKING_FINALIZER]}
            await self._patch(namespace, pod, {"metadata": metadata})
        if isinstance(action, DeletePod):
            await self._api.delete(
                kinds.POD, namespace, pod.name, pod.uid, grace_seconds=action.grace_seconds
            )

    async def _patch(self, namespace: str, pod: Pod, patch: Json) -> None:
        try:
            patched = await self._api.patch(kinds.POD, namespace, pod.name, patch)
        except ApiError as error:
            if error.status not in POD_IS_GONE:
                raise
            logger.info("Cannot patch pod %s/%s: %s", namespace, pod.name, error)
            return
        self._cache.update_pod(pod, Pod.of(patched))
