"""Answers the API server's AdmissionReviews. When in doubt it admits, with a warning."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from http import HTTPStatus

from aiohttp import web

from kubetron.controller import logs
from kubetron.controller.kube.cache import Cache
from kubetron.controller.kube.client import Api
from kubetron.controller.launches import LaunchStore
from kubetron.controller.metrics import ADMISSIONS
from kubetron.controller.settings import Settings
from kubetron.manifests import kinds
from kubetron.manifests.placers.registry import warnings_of
from kubetron.objects.recipe import RecipeResource
from kubetron.objects.status import MAX_MESSAGE_LENGTH, Reason
from kubetron.recipe.base import Json
from kubetron.recipe.env import token_warnings
from kubetron.recipe.launch import Owner, spec_digest
from kubetron.recipe.problems import RecipeError
from kubetron.recipe.resolve import validate_profile

DEADLINE_SECONDS = 8  # the chart has the API server wait for 10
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

    async def serve(self, request: web.Request) -> web.Response:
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
        # Whatever is wrong with a recipe, it can be suspended, labeled and deleted.
        if before and spec_digest(spec) == spec_digest(before.get("spec") or {}):
            return AdmissionResponse()
        if kinds.Kind.of(body) == kinds.PROFILE:
            return _review_profile(spec)
        return await self._review_recipe(RecipeResource.of(body))

    async def _review_recipe(self, resource: RecipeResource) -> AdmissionResponse:
        if not self._settings.watches(namespace := resource.owner.namespace):
            fix = "apply it elsewhere, or have the namespace added to the chart's watchNamespaces"
            return AdmissionResponse(
                warnings=[f"Kubetron does not watch {namespace}, so this will not run; {fix}"]
            )
        found = await LaunchStore(self._api, self._cache).check(resource)
        if found.refusal is None:
            return AdmissionResponse(
                warnings=warnings_of(found.wanted, resource.labels) if found.wanted else ()
            )
        # The profile may be the next document of the file, and mending a launch may take an edit.
        if found.refusal.reason in (Reason.PROFILE_NOT_FOUND, Reason.LAUNCH_UNREADABLE):
            return AdmissionResponse(warnings=[found.refusal.message])
        owner = found.folder.owner if found.folder and found.refusal.reason is Reason.FOLDER_IN_USE else None
        if owner and await self._api.get(kinds.RECIPE, namespace, owner) is None:
            return AdmissionResponse()  # it has just been deleted, and the cache has yet to hear
        return AdmissionResponse(refusal=found.refusal.message)


def _review_profile(spec: Json) -> AdmissionResponse:
    try:
        validate_profile(spec)
    except RecipeError as error:
        return AdmissionResponse(refusal=str(error))
    return AdmissionResponse(warnings=list(map(str, token_warnings(spec))))
