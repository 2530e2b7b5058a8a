"""Deletes the claims that Kubetron made, whose recipe is gone, and which hold nothing.

An owner reference cannot do this safely: any pod can write to a claim while the operator is away, and the
reference would then take the files with the recipe. So a claim has a label until it is known to hold
something, and one that has a volume is deleted only after a Job has looked into it. Any doubt keeps it.
"""

import asyncio
import logging
import time
from collections.abc import Sequence
from datetime import datetime, timedelta

from kubetron.controller.kube.cache import Cache
from kubetron.controller.kube.client import Api, ApiError
from kubetron.controller.observe.rehearsal import has_user_ranges, small_resources_in
from kubetron.controller.policy.claims import is_bound
from kubetron.manifests import kinds, names
from kubetron.manifests.backends.job import INDEX_LABEL
from kubetron.manifests.claim_pod import FILES_LABEL, UNUSED_LABEL, bare_launch, mounts_claim
from kubetron.manifests.inspection import DEADLINE_SECONDS, inspection_job, inspection_name
from kubetron.manifests.pod import pod_template
from kubetron.objects.claim_use import names_claim
from kubetron.objects.recipe import Workload
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Owner
from kubetron.recipe.pod_template import map_at
from kubetron.recipe.problems import RecipeError
from kubetron.recipe.schema.spec import DEFAULT_PROFILE
from kubetron.report import now

LOOK_SECONDS = 2
RESYNC_SECONDS = 600
FRESH = timedelta(seconds=10)  # for which a Job's finding holds

logger = logging.getLogger(__name__)


class EmptyClaimCollector:
    """Lists the labelled claims whenever a recipe goes or first saves, and until each is settled."""

    def __init__(self, api: Api, cache: Cache, namespaces: Sequence[str | None]) -> None:
        self._api, self._cache, self._namespaces = api, cache, namespaces

    async def serve(self) -> None:
        known: set[tuple[str, bool]] = set()
        due = 0.0
        while True:
            await self._cache.current.wait()
            latest = {(uid, run.status.checkpoint is None) for uid, run in self._cache.recipes.items()}
            if known - latest or time.monotonic() > due:
                due = 0 if await self.collect() else time.monotonic() + RESYNC_SECONDS
            known = latest
            await asyncio.sleep(LOOK_SECONDS)

    async def collect(self) -> bool:
        """Takes each claim's next step. Returns whether any has another."""
        owners = {
            (run.owner.namespace, names.new_claim_name(run.owner)): run
            for run in self._cache.recipes.values()
        }
        has_more = False
        for namespace in self._namespaces:
            try:
                claims = [
                    each async for each in self._api.list(kinds.PVC, namespace, labelSelector=UNUSED_LABEL)
                ]
            except ApiError as error:
                logger.info("Cannot list the claims that may be empty: %s", error)
                has_more, claims = has_more or not error.is_refusal, []
            for claim in claims:
                metadata = claim["metadata"]
                place = metadata["namespace"], metadata["name"]
                try:
                    if run := owners.get(place):
                        if run.status.checkpoint:
                            await self._keep(claim)
                    elif "deletionTimestamp" not in metadata:
                        has_more |= await self._advance(claim)
                except (ApiError, RecipeError) as error:
                    logger.info("Cannot collect claim %s/%s: %s", *place, error)
                    has_more |= isinstance(error, ApiError) and not error.is_refusal
        return has_more

    async def _advance(self, claim: Json) -> bool:
        """For a claim whose recipe is not in the cache. Returns whether there is a further step."""
        namespace, name, inspection = (
            claim["metadata"]["namespace"],
            claim["metadata"]["name"],
            inspection_name(claim),
        )
        job = await self._api.get(kinds.JOB, namespace, inspection)
        if job and _is_at_work(found := Workload.of(job)):
            return True  # with no list of the namespace's pods and recipes, which may be long
        pods = [pod async for pod in self._api.list(kinds.POD, namespace) if mounts_claim(pod, name)]
        labels = [map_at(pod, "metadata", "labels") for pod in pods]
        others = [each for each in labels if each.get(FILES_LABEL) != inspection]
        if any(FILES_LABEL not in each and not names.MANAGED_BY.items() <= each.items() for each in others):
            return await self._keep(claim)  # someone has a use for it
        if others or await self._is_wanted(namespace, name):
            await self._forget(job)
            # The pods of another run may stay for weeks, and its deletion brings the next look.
            users = {each.get(label) for each in others for label in (names.UID_LABEL, names.STAGE_OF_LABEL)}
            return bool(others) and not any(uid and self._cache.recipes.get(uid) for uid in users)
        if not is_bound(claim):
            # One that is being restored from a backup has no volume either.
            is_new = not any(map(claim["spec"].get, ("volumeName", "dataSource", "dataSourceRef")))
            return await self._delete(claim) if is_new else False
        if job is None:
            return await self._inspect(claim)
        await self._forget(job)
        if not found.is_complete:
            return await self._keep(claim)
        is_fresh = now() - datetime.fromisoformat(job["status"]["completionTime"]) < FRESH
        return await self._delete(claim) if is_fresh else True

    async def _is_wanted(self, namespace: str, name: str) -> bool:
        """Whether a recipe or a profile uses it, by the API server's word."""
        async for body in self._api.list(kinds.RECIPE, namespace):
            owner = Owner(name=body["metadata"]["name"], namespace=namespace, uid="")
            if names.new_claim_name(owner) == name or names_claim(body, name):
                return True
        return names_claim(self._cache.profiles.by_name(), name)

    async def _inspect(self, claim: Json) -> bool:
        """The pod is the default profile's. What the claim says of its recipe, anyone could have written."""
        namespace, profile = (
            claim["metadata"]["namespace"],
            self._cache.profiles.by_name().get(DEFAULT_PROFILE),
        )
        if profile is None:  # as during an upgrade of the chart
            return False
        launch = bare_launch(Owner(name="inspect", namespace=namespace, uid=""), {}, profile)
        trainer = pod_template(launch, INDEX_LABEL, has_user_ranges=await has_user_ranges(self._api))
        await self._api.create(inspection_job(claim, trainer, await small_resources_in(self._api, namespace)))
        return True

    async def _forget(self, job: Json | None) -> None:
        if job:
            metadata = job["metadata"]
            await self._api.delete(kinds.JOB, metadata["namespace"], metadata["name"], metadata["uid"])

    async def _keep(self, claim: Json) -> bool:
        metadata = claim["metadata"]
        patch = {"metadata": {"uid": metadata["uid"], "labels": {UNUSED_LABEL: None}}}
        await self._api.patch(kinds.PVC, metadata["namespace"], metadata["name"], patch)
        return False

    async def _delete(self, claim: Json) -> bool:
        """Deletes that very version, so a claim that has been bound or written to meanwhile stays."""
        namespace, name, uid, version = map(
            claim["metadata"].get, ("namespace", "name", "uid", "resourceVersion")
        )
        logger.info("Deleting claim %s/%s, which holds nothing and whose recipe is gone", namespace, name)
        await self._api.delete(kinds.PVC, namespace, name, uid, version=version)
        return True


def _is_at_work(job: Workload) -> bool:
    """A Job's own deadline does not run while it is suspended, as by Kueue for want of a queue."""
    is_overdue = (now() - job.created).total_seconds() > DEADLINE_SECONDS
    return job.is_deleting or not (job.is_complete or job.failure is not None or is_overdue)
