"""Answers the API server's AdmissionReviews. When in doubt it admits, with a warning."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus

from aiohttp import web

from kubetron.controller import logs
from kubetron.controller.kube.cache import Cache
from kubetron.controller.kube.client import Api
from kubetron.controller.launches import LaunchStore
from kubetron.controller.metrics import ADMISSIONS
from kubetron.controller.observe.diagnostics import survey_volumes
from kubetron.controller.observe.placement import obstacle_to_edit
from kubetron.controller.policy.launch_check import why_edit_waits
from kubetron.controller.policy.observation import LaunchCheck
from kubetron.controller.policy.permission import label_problems
from kubetron.controller.policy.stages import why_edit_is_unprepared
from kubetron.controller.settings import Settings
from kubetron.controller.storage import RunStorage
from kubetron.manifests import kinds
from kubetron.manifests.placers.registry import warnings_of
from kubetron.objects.recipe import RecipeResource
from kubetron.objects.status import MAX_MESSAGE_LENGTH, Reason
from kubetron.recipe.base import Json
from kubetron.recipe.env import token_warnings
from kubetron.recipe.launch import Owner, spec_digest
from kubetron.recipe.pod_template import map_at
from kubetron.recipe.problems import RecipeError
from kubetron.recipe.resolve import validate_profile
from kubetron.rules.profile_limits import ProfileLimits

DEADLINE_SECONDS = 8  # the chart has the API server wait for 10
REVIEWS_AT_ONCE = 4  # each may search for a layout, in a thread that shares the interpreter with the leader
MAX_OPEN_REQUESTS = 64  # each holds its body, of some megabytes at most
ADMITTED_ANYWAY = (Reason.PROFILE_NOT_FOUND, Reason.PRIORITY_CLASS_NOT_FOUND, Reason.LAUNCH_UNREADABLE)
PREPARED_FIRST = "the run goes on as it was until the data of this edit is prepared"
UNCHECKED = "Kubetron could not check this now; its Validated condition will tell"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class AdmissionResponse:
    """The webhook's answer: a refusal, or None to admit, and warnings."""

    refusal: str | None = None
    warnings: Sequence[str] = ()

    def to_json(self, uid: str) -> Json:
        # A warning travels in a header, and one with a control character is dropped.
        response: Json = {"uid": uid, "warnings": [" ".join(text.split()) for text in self.warnings]}
        if self.refusal is None:
            return response | {"allowed": True}
        # Not 422, for which kubectl prints its own words or, with no causes listed, none.
        status = {"code": HTTPStatus.BAD_REQUEST, "message": "\n" + self.refusal[:MAX_MESSAGE_LENGTH]}
        return response | {"allowed": False, "status": status}


class Validator:
    """The validating webhook for recipes and profiles."""

    def __init__(self, api: Api, cache: Cache, settings: Settings) -> None:
        self._api, self._cache, self._settings = api, cache, settings
        self._open_requests, self._turns = 0, asyncio.Semaphore(REVIEWS_AT_ONCE)
        self._reviews: set[asyncio.Task[AdmissionResponse]] = set()

    async def serve(self, request: web.Request) -> web.Response:
        if self._open_requests >= MAX_OPEN_REQUESTS:
            ADMISSIONS.labels("error").inc()
            raise web.HTTPTooManyRequests  # the API server then admits, and the controller checks
        self._open_requests += 1
        try:
            return await self._answer(request)
        finally:
            self._open_requests -= 1

    async def _answer(self, request: web.Request) -> web.Response:
        try:
            review = await request.json()
            asked = review.pop("request")
            uid = asked["uid"]
            subject = Owner(name=asked.get("name", ""), namespace=asked.get("namespace", ""), uid="")
        except (ValueError, LookupError, TypeError, AttributeError):
            raise web.HTTPBadRequest(text="expected an AdmissionReview") from None
        with logs.about(subject):
            response = await self._review_in_time(asked)
        return web.json_response(review | {"response": response.to_json(uid)})

    async def _review_in_time(self, asked: Json) -> AdmissionResponse:
        try:
            async with asyncio.timeout(DEADLINE_SECONDS):
                response = await self._review(asked["object"], asked.get("oldObject"))
        except Exception:
            logger.exception("A review failed")
            ADMISSIONS.labels("error").inc()
            return AdmissionResponse(warnings=[UNCHECKED])
        ADMISSIONS.labels("allowed" if response.refusal is None else "denied").inc()
        return response

    async def _review(self, body: Json, before: Json | None) -> AdmissionResponse:
        spec = body.get("spec") or {}
        is_edited = not before or spec_digest(spec) != spec_digest(before.get("spec") or {})
        is_edited = is_edited or spec.get("stages") != map_at(before, "spec").get("stages")
        if kinds.Kind.of(body) == kinds.PROFILE:
            return _review_profile(spec) if is_edited else AdmissionResponse()
        resource = RecipeResource.of(body)
        if before and resource.labels != RecipeResource.of(before).labels:
            response = await self._in_turn(self._review_labels, resource)
            if response.refusal:
                return response
        # Whatever is wrong with a recipe, it can be suspended and deleted.
        return await self._in_turn(self._review_recipe, resource) if is_edited else AdmissionResponse()

    async def _in_turn(
        self,
        review: Callable[[RecipeResource], Coroutine[None, None, AdmissionResponse]],
        resource: RecipeResource,
    ) -> AdmissionResponse:
        """A thread cannot be stopped, so a review that is given up keeps its turn until it has ended."""
        await self._cache.current.wait()
        await self._turns.acquire()
        task = asyncio.create_task(review(resource))
        self._reviews.add(task)
        task.add_done_callback(self._end_turn)
        return await asyncio.shield(task)

    def _end_turn(self, task: asyncio.Task[AdmissionResponse]) -> None:
        self._reviews.discard(task)
        self._turns.release()

    async def _review_labels(self, resource: RecipeResource) -> AdmissionResponse:
        """A queue's labels choose a placer and a priority, as the spec does."""
        launches = LaunchStore(self._api, self._cache)
        found = await launches.check(resource)
        if (launch := found.wanted or found.in_force) is None:
            return AdmissionResponse()
        default = await launches.kueue.default_for(launch)
        problems = label_problems(resource, launch, self._cache.profiles.by_name(), default)
        return AdmissionResponse(refusal=str(RecipeError(problems)) if problems else None)

    async def _review_recipe(self, resource: RecipeResource) -> AdmissionResponse:
        if not self._settings.watches(namespace := resource.owner.namespace):
            value = "added to the chart's watchNamespaces"
            if not self._settings.watch:
                value = "removed from the chart's protectedNamespaces"
            return AdmissionResponse(
                refusal=f"Kubetron may write nothing in the namespace {namespace}, so this would never run;"
                f" apply it in another namespace, or have this one {value}"
            )
        gate = partial(obstacle_to_edit, self._api, self._cache)
        found = await LaunchStore(self._api, self._cache).check(resource, gate)
        if found.refusal is None:
            return await self._review_launch(resource, found)
        # A profile or a class may be the next document of the file, and mending a launch may take an edit.
        if found.refusal.reason in ADMITTED_ANYWAY:
            return AdmissionResponse(warnings=[found.refusal.message])
        owner = found.folder.owner if found.folder and found.refusal.reason is Reason.FOLDER_IN_USE else None
        if owner and await self._api.get(kinds.RECIPE, namespace, owner) is None:
            return AdmissionResponse()  # it has just been deleted, and the cache has yet to hear
        return AdmissionResponse(refusal=found.refusal.message)

    async def _review_launch(self, resource: RecipeResource, found: LaunchCheck) -> AdmissionResponse:
        """Judges a recipe that passes every rule by the cluster's claims, and says if its edit must wait."""
        waits = [wait.message] if (wait := found.parent_wait) and wait.is_warning else []
        if (launch := found.wanted) is None:
            return AdmissionResponse(warnings=waits)
        if problems := list(
            ProfileLimits.of(launch, self._cache.profiles.by_name()).stage_problems(resource.spec)
        ):
            return AdmissionResponse(refusal=str(RecipeError(problems)))
        warnings, reference = warnings_of(launch, resource.labels), resource.status.launch
        warnings = [*waits, *warnings, *await RunStorage(self._api).resize(resource, launch, dry_run=True)]
        if reference is None or reference.hash != launch.hash:
            volumes = await survey_volumes(self._api, launch, is_new=reference is None)
            if volumes.blocker and volumes.is_unsuitable:
                if not volumes.unbound:  # else it is an empty claim, which can be made afresh
                    return AdmissionResponse(refusal=volumes.blocker.message)
                warnings.append(volumes.blocker.message)
        if found.edit_obstacle:
            warnings.append(why_edit_waits(found.edit_obstacle).message)
        elif (
            resource.status.is_live
            and found.replaced
            and why_edit_is_unprepared(resource.status, found.replaced, launch)
        ):
            warnings.append(PREPARED_FIRST)
        return AdmissionResponse(warnings=warnings)


def _review_profile(spec: Json) -> AdmissionResponse:
    try:
        validate_profile(spec)
    except RecipeError as error:
        return AdmissionResponse(refusal=str(error))
    return AdmissionResponse(warnings=list(map(str, token_warnings(spec))))
