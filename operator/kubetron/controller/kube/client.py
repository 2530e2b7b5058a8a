"""An asynchronous client for the API server, in plain JSON.

The Kubernetes library only reads the credentials. Its own client blocks, repeats a write by itself, and
takes several times as long for each call.
"""

import asyncio
import math
import ssl
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from http import HTTPStatus
from typing import Self

import aiohttp
import kubernetes.client
import kubernetes.config
from aiohttp import hdrs
from kubernetes.client.rest import should_bypass_proxies
from pydantic_core import from_json, to_json

from kubetron.controller.metrics import API_REQUESTS
from kubetron.manifests.backends.registry import BACKENDS
from kubetron.manifests.kinds import Kind
from kubetron.recipe.base import Json

TIMEOUT_SECONDS = 30
OPEN_WATCH_SECONDS = 5  # the cache is behind meanwhile
DISCOVERY_SECONDS = 1  # each recipe asks about a dozen kinds, and a sweep brings several a second
TOKEN_SECONDS = 10
MAX_EVENT_BYTES = 16 * 2**20
PAGE_SIZE = 200  # a page of GPU nodes is some megabytes of JSON, and several times that once parsed
FOREGROUND_KINDS = frozenset(backend.kind for backend in BACKENDS.values() if backend.deletes_in_foreground)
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


class ThrottledError(Exception):
    """The API server has asked for a longer wait than the call had time for. That is no refusal."""

    def __init__(self, seconds: float) -> None:
        super().__init__(f"the API server is busy, and asks for a wait of {seconds:.0f} s")
        self.seconds = seconds


class WriteHeldBackError(Exception):
    """A write was not sent, because this replica cannot be sure of its lease or of its cache."""


class Api:
    """A client, to use with `async with`. Each has its own connections, so a busy one delays no other."""

    def __init__(
        self,
        connections: int,
        *,
        may_write: Callable[[], bool] = lambda: True,
        timeout_seconds: int = TIMEOUT_SECONDS,
    ) -> None:
        """`connections` is the most at once, or 0 for any number. A call's retries share its timeout."""
        self._may_write, self._timeout_seconds = may_write, timeout_seconds
        self._configuration = configuration = _load_configuration()
        self._token, self._token_expires_at = dict[str, str](), -math.inf
        self._discovered: dict[str, tuple[float, Json | None]] = {}
        hooks = aiohttp.TraceConfig()
        hooks.on_request_headers_sent.append(self._hold_back_write)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=connections, ssl=_tls_context(configuration)),
            headers={hdrs.USER_AGENT: "kubetron", hdrs.ACCEPT_ENCODING: "identity"},
            timeout=aiohttp.ClientTimeout(total=None),
            trace_configs=[hooks],
        )
        is_direct = should_bypass_proxies(configuration.host, configuration.no_proxy or "")
        self._proxy = None if is_direct else configuration.proxy

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def serves(self, kind: Kind) -> bool:
        """Whether the cluster has that kind."""
        asked_at, listing = self._discovered.get(kind.group_path, (-math.inf, None))
        if time.monotonic() - asked_at > DISCOVERY_SECONDS:
            asked_at, listing = time.monotonic(), await self._get(kind.group_path)
            self._discovered[kind.group_path] = asked_at, listing
        return listing is not None and any(item["name"] == kind.plural for item in listing["resources"])

    async def get(self, kind: Kind, namespace: str | None, name: str) -> Json | None:
        return await self._get(f"{kind.path(namespace)}/{name}")

    async def list(self, kind: Kind, namespace: str | None = None, **selectors: str) -> AsyncIterator[Json]:
        async for page in self.pages(kind, namespace, **selectors):
            for item in page["items"]:
                yield item

    async def pages(self, kind: Kind, namespace: str | None = None, **selectors: str) -> AsyncIterator[Json]:
        query = selectors | {"limit": str(PAGE_SIZE)}
        while True:
            page = await self._request("GET", kind.path(namespace), None, **query)
            yield page
            if not page["metadata"].get("continue"):
                return
            query["continue"] = page["metadata"]["continue"]

    async def watch(
        self, kind: Kind, namespace: str | None, version: str, seconds: int, **selectors: str
    ) -> AsyncGenerator[Json]:
        """The events since that resource version, until the server ends the watch after `seconds`."""
        query = {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(seconds)}
        query |= selectors | {"resourceVersion": version}
        async with asyncio.timeout(OPEN_WATCH_SECONDS):
            response = await self._send("GET", kind.path(namespace), None, query, OPEN_WATCH_SECONDS)
        async with response:
            while line := await response.content.readline(max_line_length=MAX_EVENT_BYTES):
                event = from_json(line)
                if event["type"] == "ERROR":
                    raise ApiError(event["object"]["code"], event["object"]["message"])
                yield event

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
        self,
        kind: Kind,
        namespace: str,
        name: str,
        uid: str | None = None,
        *,
        version: str | None = None,
        grace_seconds: int | None = None,
    ) -> None:
        """Deletes the object, if it has that UID and version. Most workloads stay until their pods go."""
        given = {key: value for key, value in (("uid", uid), ("resourceVersion", version)) if value}
        options: Json = {"preconditions": given} if given else {}
        if kind in FOREGROUND_KINDS:
            options["propagationPolicy"] = "Foreground"
        if grace_seconds is not None:
            options["gracePeriodSeconds"] = grace_seconds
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
        async with asyncio.timeout(self._timeout_seconds):
            async with await self._send(method, path, body, query, self._timeout_seconds) as response:
                answer: Json = from_json(await response.read())
        return answer

    async def _send(
        self, method: str, path: str, body: Json | None, query: dict[str, str], seconds: float
    ) -> aiohttp.ClientResponse:
        """Sends the request, and again for up to `seconds` while the server answers with Retry-After."""
        deadline = time.monotonic() + seconds
        while not (response := await self._send_once(method, path, body, query)).ok:
            async with response:
                error = ApiError(response.status, _message(await response.read()) or str(response.reason))
            if (wait := _retry_after(response)) is None:
                raise error
            if time.monotonic() + wait >= deadline:
                raise ThrottledError(wait)
            await asyncio.sleep(wait)
        return response

    async def _send_once(
        self, method: str, path: str, body: Json | None, query: dict[str, str]
    ) -> aiohttp.ClientResponse:
        content_type = STRATEGIC_PATCH if method == "PATCH" else "application/json"
        status = 0
        try:
            response = await self._session.request(
                method,
                self._configuration.host.rstrip("/") + path,
                params=query,
                data=None if body is None else to_json(body),
                headers={hdrs.CONTENT_TYPE: content_type, **self._credentials()},
                proxy=self._proxy,
                server_hostname=self._configuration.tls_server_name,
            )
            status = response.status
            return response
        finally:
            API_REQUESTS.labels(method, str(status)).inc()

    def _credentials(self) -> dict[str, str]:
        """The token's header. The kubelet replaces the token, but asking for it takes as long as a call."""
        if time.monotonic() > self._token_expires_at:
            self._token = {
                item["key"]: item["value"] for item in self._configuration.auth_settings().values()
            }
            self._token_expires_at = time.monotonic() + TOKEN_SECONDS
        return self._token

    async def _hold_back_write(
        self, _session: object, _context: object, request: aiohttp.TraceRequestHeadersSentParams
    ) -> None:
        """Runs just before a request's first byte: after any wait for a connection, and for each retry."""
        if request.method != "GET" and not self._may_write():
            raise WriteHeldBackError(f"{request.method} {request.url.path} was held back")


def _load_configuration() -> kubernetes.client.Configuration:
    configuration = kubernetes.client.Configuration()
    try:
        kubernetes.config.load_incluster_config(configuration)
    except kubernetes.config.ConfigException:
        kubernetes.config.load_kube_config(client_configuration=configuration)
    return configuration


def _tls_context(configuration: kubernetes.client.Configuration) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=configuration.ssl_ca_cert)
    if configuration.cert_file:
        context.load_cert_chain(configuration.cert_file, configuration.key_file)
    if not configuration.verify_ssl:  # a kubeconfig's insecure-skip-tls-verify
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def _retry_after(response: aiohttp.ClientResponse) -> int | None:
    """The seconds to wait, if the server has asked for the request again."""
    asked = response.headers.get(hdrs.RETRY_AFTER, "")
    if asked.isdecimal():
        return max(1, int(asked))
    return 1 if response.status == HTTPStatus.TOO_MANY_REQUESTS else None


def _path_of(body: Json) -> str:
    return f"{Kind.of(body).path(body['metadata'].get('namespace'))}/{body['metadata']['name']}"


def _message(answer: bytes) -> str:
    try:
        return str(from_json(answer)["message"])
    except (TypeError, ValueError, KeyError):
        return answer.decode(errors="replace").strip()
