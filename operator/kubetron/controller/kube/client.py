"""A client for the API server, in plain JSON. The library is synchronous, so calls run in threads."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus

import kubernetes.client
import kubernetes.config
from kubernetes.client.exceptions import ApiException
from kubernetes.dynamic import DynamicClient

from kubetron.controller.metrics import API_REQUESTS
from kubetron.manifests.backends.registry import BACKENDS
from kubetron.manifests.kinds import Kind
from kubetron.recipe.base import Json

TIMEOUT_SECONDS = 30
PAGE_SIZE = 200  # a page of GPU nodes is some megabytes of JSON, and several times that once parsed
WORKLOAD_KINDS = frozenset(backend.kind for backend in BACKENDS.values())
STRATEGIC_PATCH = "application/strategic-merge-patch+json"


class ApiError(Exception):
    """An error from the API server, with its HTTP status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_refusal(self) -> bool:
        """Whether the server understood the request, and said no."""
        return self.status in (400, 403, 404, 413, 422)


class NotLeadingError(Exception):
    """A write was held back, because this replica cannot be sure that it still leads."""


class Api:
    """An asynchronous client. Each has threads of its own, so that a busy one delays no other."""

    def __init__(
        self,
        connections: int,
        *,
        may_write: Callable[[], bool] = lambda: True,
        timeout_seconds: int = TIMEOUT_SECONDS,
    ) -> None:
        self._threads = ThreadPoolExecutor(connections)
        self._may_write, self._timeout_seconds = may_write, timeout_seconds
        configuration = kubernetes.client.Configuration()
        try:
            kubernetes.config.load_incluster_config(configuration)
        except kubernetes.config.ConfigException:
            kubernetes.config.load_kube_config(client_configuration=configuration)
        configuration.connection_pool_maxsize = connections
        # Paths are known, so no discovery: it caches to a file, and would miss CRDs installed later.
        self._client = DynamicClient(kubernetes.client.ApiClient(configuration), discoverer=lambda *_: None)

    async def serves(self, kind: Kind) -> bool:
        """Whether the cluster has that kind."""
        listing = await self._get(kind.group_path)
        return listing is not None and any(item["name"] == kind.plural for item in listing["resources"])

    async def get(self, kind: Kind, namespace: str | None, name: str) -> Json | None:
        return await self._get(f"{kind.path(namespace)}/{name}")

    async def list(self, kind: Kind, namespace: str | None = None, **selectors: str) -> AsyncIterator[Json]:
        query = selectors | {"limit": str(PAGE_SIZE)}
        while True:
            page = await self._request("GET", kind.path(namespace), None, **query)
            for item in page["items"]:
                yield item
            if not page["metadata"].get("continue"):
                return
            query["continue"] = page["metadata"]["continue"]

    async def create(self, body: Json, *, dry_run: bool = False) -> Json:
        # Strict, or the server would drop a misspelt field of a podTemplate without a word.
        query = {"fieldValidation": "Strict"} | ({"dryRun": "All"} if dry_run else {})
        return await self._request("POST", Kind.of(body).path(body["metadata"]["namespace"]), body, **query)

    async def replace(self, body: Json) -> Json:
        return await self._request("PUT", _path_of(body), body)

    async def patch(self, kind: Kind, namespace: str, name: str, strategic_patch: Json) -> Json:
        return await self._request("PATCH", f"{kind.path(namespace)}/{name}", strategic_patch)

    async def replace_status(self, body: Json) -> Json:
        return await self._request("PUT", f"{_path_of(body)}/status", body)

    async def delete(
        self, kind: Kind, namespace: str, name: str, uid: str | None = None, *, by_force: bool = False
    ) -> None:
        """Deletes the object, if it exists and has that UID. A workload stays until its pods have gone."""
        options: Json = {"preconditions": {"uid": uid}} if uid else {}
        if kind in WORKLOAD_KINDS:
            options["propagationPolicy"] = "Foreground"
        if by_force:
            options["gracePeriodSeconds"] = 0
        try:
            await self._request("DELETE", f"{kind.path(namespace)}/{name}", options)
        except ApiError as error:
            if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                raise

    async def _get(self, path: str) -> Json | None:
        try:
            return await self._request("GET", path)
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return None

    async def _request(self, method: str, path: str, body: Json | None = None, **query: str) -> Json:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads, self._send, method, path, body, query)

    def _send(self, method: str, path: str, body: Json | None, query: dict[str, str]) -> Json:
        if method != "GET" and not self._may_write():
            raise NotLeadingError(f"{method} {path}")
        status = 0
        try:
            response = self._client.request(
                method,
                path,
                body,
                query_params=list(query.items()),
                content_type=STRATEGIC_PATCH if method == "PATCH" else "application/json",
                serialize=False,
                _request_timeout=self._timeout_seconds,
            )
            status = response.status
            return dict(json.loads(response.data))
        except ApiException as error:
            status = error.status
            raise ApiError(error.status, _message(error)) from None
        finally:
            API_REQUESTS.labels(method, str(status)).inc()


def _path_of(body: Json) -> str:
    return f"{Kind.of(body).path(body['metadata'].get('namespace'))}/{body['metadata']['name']}"


def _message(error: ApiException) -> str:
    try:
        return str(json.loads(error.body)["message"])
    except (TypeError, ValueError, KeyError):
        return str(error.body or error.reason)
