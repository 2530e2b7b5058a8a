"""Makes and deletes the ProvisioningRequests by which waiting runs have a pool grow."""

from collections.abc import Callable, Collection
from dataclasses import replace
from datetime import datetime, timedelta
from http import HTTPStatus

from kubetron.controller.kube.cache import Cache
from kubetron.controller.kube.client import Api, ApiError
from kubetron.controller.policy.observation import Observation
from kubetron.controller.policy.provisioning import (
    RequestPlan,
    plan_request,
    retry_time,
    with_answer,
    with_remark,
)
from kubetron.manifests import kinds
from kubetron.objects.provisioning import ProvisioningRequest
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Owner
from kubetron.recipe.schema.spec import Provisioning

LOOK_AGAIN_SECONDS = 30
REFUSAL_PAUSE = timedelta(seconds=30)
BEYOND_QUOTA = (
    "no nodes are asked for, since other runs that wait for new nodes will use up the ResourceQuota"
)


class Provisioner:
    """Keeps at most one request for each run. Where the cluster does not serve that kind, it does nothing."""

    def __init__(self, api: Api, cache: Cache, quota_allows: Callable[[str, Collection[str]], bool]) -> None:
        """`quota_allows` says whether a run may start once those others have, all by their recipes' UIDs."""
        self._api, self._cache, self._quota_allows = api, cache, quota_allows
        self._requests = cache.provisioning_requests
        self._asking: set[str] = set()  # runs whose requests are being made
        self._refusals: dict[str, tuple[datetime, str]] = {}

    def forget(self, recipe_uid: str) -> None:
        self._refusals.pop(recipe_uid, None)

    def pod_annotations(self, owner: Owner) -> dict[str, str]:
        """The annotations for pods that are about to get their nodes."""
        request = self._cache.request_of(owner)
        return request.pod_annotations if request else {}

    async def update(self, seen: Observation, *, is_queued: bool) -> tuple[Observation, float | None]:
        """Returns the observation with the autoscaler's answer, and the seconds after which to look again."""
        owner, result = seen.resource.owner, seen.schedule_result
        if not (self._requests.is_served and self._requests.is_current):
            return seen, None
        profile = self._cache.profiles.get("", seen.resource.profile) or {}
        settings = Provisioning.model_validate(profile.get("provisioning") or {})
        request = self._cache.request_of(owner)
        plan = plan_request(seen, request, settings, is_queued=is_queued)
        for each in self._requests.in_namespace(owner.namespace):
            if each.recipe_uid == owner.uid and not (plan.keeps and each is request):
                await self._delete(owner.namespace, each)
        refusal = await self._ask(owner, plan, seen.now) if plan.wanted else None
        request, seconds = self._cache.request_of(owner), float(LOOK_AGAIN_SECONDS)
        if result is None or result.wait_reason is None or not (request or refusal):
            return seen, None
        if request is None:
            why = with_remark(result.wait_reason, str(refusal))
        else:
            why = with_answer(result.wait_reason, request, seen.now)
            if request.ending:
                seconds = min(seconds, (retry_time(request) - seen.now).total_seconds())
        return replace(seen, schedule_result=replace(result, wait_reason=why)), seconds

    async def _ask(self, owner: Owner, plan: RequestPlan, now: datetime) -> str | None:
        """Makes the request, or returns why it cannot."""
        assert plan.wanted is not None
        if (refused := self._refusals.get(owner.uid)) and now < refused[0]:
            return refused[1]
        others = {each.recipe_uid for each in self._requests.in_namespace(owner.namespace) if not each.ending}
        # A run that only lacks a replacement is in its quota already.
        is_new = plan.wanted.pods == plan.wanted.launch.recipe.resources.nodes
        if is_new and not self._quota_allows(owner.uid, others | self._asking):
            return BEYOND_QUOTA
        template, request = plan.wanted.objects(plan.attempt)
        name = request["metadata"]["name"]
        self._asking.add(owner.uid)
        try:
            await self._create(template)
            if made := await self._create(request):
                self._requests.set(owner.namespace, name, ProvisioningRequest.of(made))
        except ApiError as error:  # a webhook that is down, say, must not keep the status from being written
            await self._api.delete(kinds.POD_TEMPLATE, owner.namespace, name)
            self._refusals[owner.uid] = now + REFUSAL_PAUSE, f"cannot create a ProvisioningRequest: {error}"
            return self._refusals[owner.uid][1]
        finally:
            self._asking.discard(owner.uid)
        return None

    async def _create(self, body: Json) -> Json | None:
        """None if it exists. Its name is a digest of what it holds, so that is an earlier attempt's."""
        try:
            return await self._api.create(body)
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
            return None

    async def _delete(self, namespace: str, request: ProvisioningRequest) -> None:
        # The template first, since only the request tells of it.
        await self._api.delete(kinds.POD_TEMPLATE, namespace, request.name)
        await self._api.delete(kinds.PROVISIONING_REQUEST, namespace, request.name, request.uid)
        self._requests.set(namespace, request.name, None)
