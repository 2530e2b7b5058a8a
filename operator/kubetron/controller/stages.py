"""Runs the Jobs of the prepare and export stages, and reads what has come of them."""

from contextlib import suppress
from dataclasses import replace
from datetime import timedelta

from kubetron.controller.kube.cache import Cache
from kubetron.controller.kube.client import Api, ApiError
from kubetron.controller.kube.events import WarningIndex
from kubetron.controller.launches import LaunchStore
from kubetron.controller.observe import stages as fitting
from kubetron.controller.observe.diagnostics import stage_diagnostics, survey_volumes
from kubetron.controller.observe.rehearsal import has_user_ranges
from kubetron.controller.observe.reports import ReportClient
from kubetron.controller.policy import stages as policy
from kubetron.controller.policy.completion import LINGER
from kubetron.controller.policy.observation import Observation, StageCheck
from kubetron.controller.policy.pending import why_not_scheduled, why_not_started
from kubetron.controller.policy.phase import find_state
from kubetron.controller.policy.stages import StageWork
from kubetron.manifests import kinds, names
from kubetron.manifests.placers.kueue import QUEUE_LABEL
from kubetron.manifests.stages import StageJob
from kubetron.objects.pod import StagePod
from kubetron.objects.recipe import RecipeResource, Workload
from kubetron.objects.status import Reason, RefusedError, StageStatus, StatusReason
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Owner
from kubetron.recipe.problems import RecipeError
from kubetron.recipe.resolve import stage_settings
from kubetron.recipe.schema.stages import StageSettings
from kubetron.rules.profile_limits import ProfileLimits
from kubetron.stages import StageName, StageReport

REFIT_AFTER = timedelta(seconds=10)  # for which pod 0 may lack a node before its Job is fitted again
OVER_QUOTA = "exceeded quota"  # in the API server's words
OBJECT_COUNTS = {"count/jobs.batch", "count/pods"}

type Outcome = tuple[StageStatus, StageReport | None]


class StageRunner:
    """Keeps one Job for the stage that is due. A stage that has ended keeps its Job, for the log."""

    def __init__(self, api: Api, cache: Cache, launches: LaunchStore, reports: ReportClient) -> None:
        self._api, self._cache, self._launches, self._reports = api, cache, launches, reports
        self._warnings = WarningIndex(api)

    def settings(self, resource: RecipeResource) -> StageSettings:
        """Those that are invalid are refused by the API server, the webhook, or the check of the profile."""
        with suppress(RecipeError):
            return stage_settings(resource.spec, self._cache.profiles.get("", resource.profile) or {})
        return StageSettings()

    async def reconcile(self, seen: Observation) -> StageCheck:
        """Takes the next step of the stage that is due, and deletes the Jobs that are of no more use."""
        found, work = seen.stages, None
        if found.statuses.has_work_left:
            work = policy.due_work(seen, find_state(seen))
        if work:
            job = policy.name_of_job(seen, work.stage, work.launch, work.status)
            work = replace(work, status=work.status.model_copy(update={"job": job}))
            entry, report = await self._advance(seen, work)
            found = replace(found, statuses=found.statuses.having(**{work.entry: entry}), report=report)
            if work.stage is StageName.EXPORT and entry.state == "Skipped":
                found = replace(found, statuses=found.statuses.having(train=None))
        await self._delete_unused(seen, work)
        return replace(found, statuses=found.statuses.timed(seen.now))

    async def _advance(self, seen: Observation, work: StageWork) -> Outcome:
        owner, settings, name = work.launch.owner, seen.stages.settings, str(work.status.job)
        pods = [each for each in self._cache.stage_pods_of(owner) if each.job == name]
        leaders = sorted((each for each in pods if each.pod.index == 0), key=lambda each: each.pod.created)
        if ended := next((each for each in leaders if each.pod.exit_code == 0), None):
            return policy.by_final_report(work, ended.report, seen), ended.report
        if work.stage is StageName.PREPARE and not settings.prepare.separate:
            return policy.skipped(work, "stages.prepare.separate is false"), None
        job = await self._job(owner, name)
        if job is None:
            return await self._start(seen, work), None
        leaders = [each for each in leaders if each.pod.created >= job.created]
        if failed := policy.by_crashes(work, leaders):
            return failed, None
        leader = next((each for each in leaders if each.is_live), None)
        if leader and leader.pod.running_since:
            if late := policy.by_deadline(work, (seen.now - leader.pod.running_since).total_seconds()):
                return late, None
            report = await self._reports.ask(leader.pod, StageReport)
            return policy.by_progress(work, report, seen), report
        if leader and (fewer := policy.with_fewer_pods(work, leader, pods, seen.now)):
            return fewer, None
        if seen.now - job.created > REFIT_AFTER and not job.is_deleting:
            await self._renew_if_stuck(seen, work, job, leader, has_pods=bool(pods))
        why = await self._why_idle(work, job, leader)
        return policy.with_advice(work, why, leaders[-1] if leaders else None), None

    async def _job(self, owner: Owner, name: str) -> Workload | None:
        if job := self._cache.workloads[kinds.JOB.name].get(owner.namespace, name):
            return job
        body = await self._api.get(kinds.JOB, owner.namespace, name)  # the cache may be behind
        return Workload.of(body) if body else None

    async def _start(self, seen: Observation, work: StageWork) -> StageStatus:
        try:
            await self._launches.start_stage(
                work.launch, seen.resource.status, is_in_force=not work.is_for_edit
            )
            body = await self._fitted(seen, work)
            if isinstance(body, StageStatus):
                return body
            if await self._is_current(seen.resource):
                await self._api.create(body)
        except RefusedError as error:
            return policy.with_advice(work, _with_quota_reason(error.why))
        except ApiError as error:
            why = StatusReason(Reason.CREATE_FAILED, f"cannot create Job {work.status.job}: {error}")
            return policy.with_advice(work, _with_quota_reason(why))
        return policy.with_advice(work, StatusReason(Reason.STARTING, ""))

    async def _fitted(self, seen: Observation, work: StageWork) -> Json | StageStatus:
        """The Job to make, or the stage's entry if it is to have none. Raises RefusedError."""
        api, cache, launch, resource = self._api, self._cache, work.launch, seen.resource
        limits = ProfileLimits.of(launch, cache.profiles.by_name())
        if problems := list(limits.stage_problems(resource.spec)):
            raise RefusedError(Reason.NOT_ALLOWED, str(RecipeError(problems)))
        volumes = await survey_volumes(api, launch, needs_own_claim=True)
        if volumes.blocker and not volumes.awaits_volume:
            raise RefusedError(Reason(volumes.blocker.reason), volumes.blocker.message)
        hosts: list[str] = []
        if work.is_for_edit and volumes.is_for_one_node:
            hosts = fitting.hostnames(
                node for pod in seen.settled_pods if (node := seen.nodes.get(pod.node or ""))
            )
            if volumes.is_for_one_pod or len(hosts) != 1:
                return policy.skipped(work, "no other pod can mount the run's claim while it trains")
        elif volumes.awaits_first_pod and work.stage is StageName.PREPARE:
            hosts = await fitting.hosts_for_first_pod(cache, launch, volumes)
            if not hosts:
                cause = "a claim gets its volume where its first pod is, and no node could train the run yet"
                return policy.skipped(work, cause)
        is_alone = volumes.is_for_one_node or work.stage is StageName.EXPORT
        job = StageJob(
            launch,
            work.stage,
            seen.stages.settings,
            str(work.status.job),
            pods=1 if is_alone else work.status.pods,
            hosts=hosts,
            limit_ranges=fitting.limit_ranges(cache, launch.owner.namespace),
            has_user_ranges=await has_user_ranges(api),
        )
        job = await fitting.with_tolerations(cache, job, volumes)
        is_kueues = seen.placer is not None and seen.placer.name == "kueue"
        queue = resource.labels.get(QUEUE_LABEL) or (launch.recipe.scheduling.queue if is_kueues else None)
        return (await fitting.with_queue(api, job, queue)).manifest()

    async def _renew_if_stuck(
        self, seen: Observation, work: StageWork, job: Workload, leader: StagePod | None, *, has_pods: bool
    ) -> None:
        """Deletes a Job that will make no pod 0, or whose pod 0 has no node and is out of date."""
        is_spent = job.failure is not None or (job.is_complete and leader is None)
        is_unplaced = leader.pod.node is None if leader else not has_pods
        with suppress(RefusedError):
            # A run that starts again deletes the ConfigMaps of other launches, an edit's too.
            await self._launches.start_stage(work.launch, seen.resource.status, is_in_force=False)
            if is_unplaced and not is_spent:
                body = await self._fitted(seen, work)
                is_spent = isinstance(body, StageStatus) or job.spec_digest != _digest_in(body)
        if is_spent:
            await self._delete(seen.resource, kinds.JOB, str(work.status.job), job.uid)

    async def _why_idle(self, work: StageWork, job: Workload, leader: StagePod | None) -> StatusReason:
        pods = [leader.pod] if leader else []
        found = await stage_diagnostics(self._api, self._warnings, work.launch, job, pods)
        if found.placer_message:
            return StatusReason(Reason.WAITING_FOR_KUEUE, found.placer_message)
        why = why_not_scheduled(pods, 1, found) or why_not_started(pods, found)
        assert why is not None
        return _with_quota_reason(replace(why, message=why.message.removeprefix("0 of 1 pods exist: ")))

    async def _delete_unused(self, seen: Observation, work: StageWork | None) -> None:
        """It goes by the stored status, which must have a stage's result before its pods may go."""
        owner, stages = seen.resource.owner, seen.resource.status.stages
        jobs, pods = self._cache.stage_jobs_of(owner), self._cache.stage_pods_of(owner)
        if not (jobs or pods):
            return
        # An ended stage's pod stays for its log, unless a quota counts it or the run is to hold no pods.
        quotas = self._cache.quotas.in_namespace(owner.namespace)
        is_counted = any(OBJECT_COUNTS & quota.hard.keys() for quota in quotas)
        entries = stages.entries if stages and not seen.resource.is_suspended else []
        ended = {
            entry.job: entry for entry in entries if entry.is_over and not (is_counted and entry.is_done)
        }
        for name, job in jobs.items():
            if job.is_deleting or (work and name == work.status.job):
                continue
            if name not in ended or await self._keep_log(seen, ended[name], job, pods):
                await self._delete(seen.resource, kinds.JOB, name, job.uid)
        for each in pods:
            if each.pod.is_orphan and each.job not in ended and not each.pod.is_deleting:
                await self._delete(seen.resource, kinds.POD, each.pod.name, each.pod.uid)

    async def _keep_log(
        self, seen: Observation, entry: StageStatus, job: Workload, pods: list[StagePod]
    ) -> bool:
        """Whether an ended stage's Job must go, since it would run further pods. Its pod 0 is then kept."""
        owner = seen.resource.owner
        leaders = [each.pod for each in pods if each.job == entry.job and each.pod.index == 0]
        last = max(
            (pod for pod in leaders if pod.exit_code is not None), key=lambda pod: pod.created, default=None
        )
        if job.is_complete or last is None:
            return not job.is_complete
        if not last.has_ended:  # the kubelet has yet to say so, or an injected sidecar keeps it running
            return seen.now - (entry.completion_time or seen.now) >= LINGER
        if last.exit_code == 0 and (entry.pods or 1) == 1:
            return False
        (recipe,) = names.owned_metadata(owner, last.name, {})["ownerReferences"]
        patch = {"metadata": {"uid": last.uid, "ownerReferences": [recipe | {"controller": False}]}}
        with suppress(ApiError):  # it is only for the log
            await self._api.patch(kinds.POD, owner.namespace, last.name, patch)
        return True

    async def _delete(self, resource: RecipeResource, kind: kinds.Kind, name: str, uid: str) -> None:
        if await self._is_current(resource):
            await self._api.delete(kind, resource.owner.namespace, name, uid)

    async def _is_current(self, resource: RecipeResource) -> bool:
        """Pods are never started or stopped on the word of the cache alone. It will have the news soon."""
        body = await self._api.get(kinds.RECIPE, resource.owner.namespace, resource.owner.name)
        return body is not None and body["metadata"]["resourceVersion"] == resource.version


def _digest_in(job: Json) -> str:
    return str(job["metadata"]["annotations"][names.SPEC_ANNOTATION])


def _with_quota_reason(why: StatusReason) -> StatusReason:
    return replace(why, reason=Reason.OVER_QUOTA) if OVER_QUOTA in why.message else why
