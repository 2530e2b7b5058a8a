"""Talks to the API server about one namespace, with the credentials that kubectl would use.

Whatever goes wrong becomes a UsageError, in a user's terms.
"""

import json
import os
import re
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

import urllib3
import yaml
from kubernetes.client import ApiClient, Configuration
from kubernetes.client.exceptions import ApiException
from kubernetes.config import ConfigException, load_incluster_config, load_kube_config
from kubernetes.config.kube_config import KubeConfigMerger
from kubernetes.dynamic import DynamicClient
from kubernetes.stream.ws_client import create_websocket, get_websocket_url
from websocket import WebSocket, WebSocketBadStatusException, WebSocketException

from kubetron.cli.options import ClusterTarget, UsageError
from kubetron.manifests.kinds import POD, PROFILE, Kind
from kubetron.recipe.base import Json
from kubetron.recipe.problems import suggest

TIMEOUT_SECONDS = 15.0
QUIET_SECONDS = 60  # a proxy can swallow a stream without closing it, so a quiet one is opened again
RETRY_SECONDS = 2.0
ONLY_METADATA = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json"
EXEC_PROTOCOL = "v4.channel.k8s.io"  # the API server passes this one through, and would translate version 5

DEFAULT_FILE = "~/.kube/config"
POD_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
INVALID = (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY)
MALFORMED = (ConfigException, yaml.YAMLError, OSError, ValueError, LookupError, TypeError, AttributeError)


class ServerUnreachableError(UsageError):
    """The API server gave no usable answer, and may give one later."""


class NotFoundError(UsageError):
    """There is no object of that name."""


class ClusterClient:
    """A client for one namespace."""

    def __init__(self, target: ClusterTarget, timeout_seconds: float = TIMEOUT_SECONDS) -> None:
        configuration, self.namespace = _load_kubeconfig(target)
        if not re.fullmatch("[a-z0-9][-a-z0-9]*", self.namespace):
            raise UsageError(f"{self.namespace!r} is not a namespace; use lower-case letters, digits and -")
        configuration.retries = False
        self._host, self._timeout_seconds = configuration.host, timeout_seconds
        self._client = DynamicClient(ApiClient(configuration), discoverer=lambda *_: None)

    def get(self, kind: Kind, name: str) -> Json:
        return self._read(f"{kind.path(self.namespace)}/{name}", {})

    def items(self, kind: Kind, **selectors: str) -> list[Json]:
        return list(self._read(kind.path(self.namespace), selectors)["items"])

    def names(self, kind: Kind) -> list[str]:
        listing = self._read(kind.path(self.namespace), {}, accept=ONLY_METADATA)
        return [item["metadata"]["name"] for item in listing["items"] or []]  # null, if there are none

    def server_version(self) -> str:
        return str(self._read("/version", {}).get("gitVersion"))

    def profile(self, name: str) -> Json:
        return self._read(f"{PROFILE.path(None)}/{name}", {})

    def serves(self, kind: Kind) -> bool:
        """Whether the cluster has that kind's API group."""
        groups = self._read("/apis", {})["groups"]
        return any(group["name"] == kind.api_version.partition("/")[0] for group in groups)

    def create(self, kind: Kind, body: Json, *, dry_run: bool = False) -> Json:
        """Makes the object. A field that the server does not know is refused, as by kubectl."""
        query = {"fieldValidation": "Strict"} | ({"dryRun": "All"} if dry_run else {})
        return self._write("POST", kind, query, body)

    def patch(self, kind: Kind, name: str, changes: Json) -> Json:
        return self._write("PATCH", kind, {}, changes, name)

    def delete(self, kind: Kind, name: str, uid: str | None = None) -> None:
        """Deletes the object and what it owns, if it is there, and does not wait."""
        options = {"propagationPolicy": "Background", "preconditions": {"uid": uid} if uid else {}}
        with suppress(NotFoundError):
            self._write("DELETE", kind, {}, options, name)

    def execute(self, pod: str, container: str, command: list[str]) -> WebSocket:
        """Starts a command in a pod. Each frame of the socket begins with the number of its stream."""
        query = [("container", container), *((name, "true") for name in ("stdin", "stdout", "stderr"))]
        url = f"{self._host}{POD.path(self.namespace)}/{pod}/exec"
        configuration = self._client.configuration
        headers = {each["key"]: each["value"] for each in configuration.auth_settings().values()}
        headers["sec-websocket-protocol"] = EXEC_PROTOCOL
        try:
            url = get_websocket_url(url, [*query, ("command", command)])
            socket: WebSocket = create_websocket(configuration, url, headers)
        except WebSocketBadStatusException as error:
            why = _parse(error.resp_body).get("message") or f"status {error.status_code}"
            raise UsageError(f"cannot run a command in pod {pod}, as `kubectl exec` does: {why}") from None
        except (WebSocketException, OSError) as error:
            raise self._unreachable(error) from None
        return socket

    def delete_all(self, kind: Kind, labels: str) -> None:
        """Deletes the objects with those labels, and does not wait."""
        self._write("DELETE", kind, {"labelSelector": labels})

    def lines(self, kind: Kind, suffix: str, **query: str) -> Generator[bytes]:
        """The lines of a watch or a log, until the server ends the stream or it falls quiet."""
        with self._explained(), closing(self._open(kind.path(self.namespace) + suffix, query)) as response:
            rest = b""
            try:
                for chunk in response.stream():
                    *whole, rest = (rest + chunk).split(b"\n")
                    yield from whole
            except urllib3.exceptions.ReadTimeoutError:
                if "follow" not in query and "watch" not in query:
                    raise
                return
            if rest:
                yield rest

    def _read(self, path: str, query: dict[str, str], accept: str = "application/json") -> Json:
        with self._explained():
            body = _parse(self._open(path, query, accept, self._timeout_seconds).data)
        if not body:
            raise ServerUnreachableError(
                f"{self._host} does not answer as Kubernetes does; check the context"
            )
        return body

    def _write(
        self, method: str, kind: Kind, query: dict[str, str], body: Json | None = None, name: str = ""
    ) -> Json:
        with self._explained(role="edit"):
            answer = self._client.request(
                method,
                f"{kind.path(self.namespace)}/{name}".removesuffix("/"),
                body,
                content_type="application/merge-patch+json" if method == "PATCH" else None,
                query_params=list(query.items()),
                serialize=False,
                _request_timeout=(self._timeout_seconds, QUIET_SECONDS),
            )
            return _parse(answer.data)

    def _open(self, path: str, query: dict[str, str], accept: str = "*/*", quiet: float | None = None) -> Any:
        return self._client.request(
            "GET",
            path,
            query_params=list(query.items()),
            header_params={"Accept": accept},
            serialize=False,
            _request_timeout=(self._timeout_seconds, quiet or QUIET_SECONDS),
        )

    @contextmanager
    def _explained(self, role: str = "view") -> Iterator[None]:
        try:
            yield
        except ApiException as error:
            raise self._refusal(error, role) from None
        except urllib3.exceptions.HTTPError as error:
            raise self._unreachable(error.__cause__ or error) from None

    def _refusal(self, error: ApiException, role: str) -> UsageError:
        answer = _parse(error.body)
        message = answer.get("message") or error.reason
        if error.status == HTTPStatus.UNAUTHORIZED:
            return UsageError(f"{self._host} does not accept your credentials; log in again")
        if role == "edit" and error.status in INVALID:
            return UsageError(message)
        if error.status == HTTPStatus.FORBIDDEN and role == "edit" and " cannot " not in message:
            return UsageError(message)  # of a quota or a policy, with which no role helps
        if error.status == HTTPStatus.FORBIDDEN:
            return UsageError(f"{message}; ask for the role {role} there, or choose a namespace with -n")
        if error.status == HTTPStatus.NOT_FOUND:
            if "name" in (answer.get("details") or {}):
                return NotFoundError(message)
            fix = "install its chart, or choose a cluster with --context"
            return UsageError(f"Kubetron is not installed in the cluster at {self._host}; {fix}")
        return self._unreachable(message)

    def _unreachable(self, problem: object) -> ServerUnreachableError:
        words = " ".join(str(getattr(problem, "strerror", None) or problem).split())
        return ServerUnreachableError(f"cannot read from {self._host}: {words}; check `kubectl cluster-info`")


def _parse(body: str | bytes | None) -> Json:
    try:
        parsed = json.loads(body or "")
    except ValueError:
        return {}
    return parsed if isinstance(parsed, dict) else {}


def _load_kubeconfig(target: ClusterTarget) -> tuple[Configuration, str]:
    """The server, its credentials and the namespace, from where kubectl would find them."""
    files = target.kubeconfig or os.environ.get("KUBECONFIG") or DEFAULT_FILE
    configuration = Configuration()
    try:
        present = [path for path in files.split(os.pathsep) if _has_content(Path(path).expanduser())]
        if present:
            namespace = _from_files(os.pathsep.join(present), target.context, configuration)
        elif "KUBERNETES_SERVICE_HOST" in os.environ and not (target.kubeconfig or target.context):
            load_incluster_config(configuration)
            namespace = POD_NAMESPACE_FILE.read_text(encoding="utf-8").strip()
        else:
            raise UsageError(f"there is no cluster in {files}; set KUBECONFIG, or give --kubeconfig FILE")
    except MALFORMED as error:
        # The parser's own message would quote a line of the file, which holds credentials.
        problem = "it is not YAML" if isinstance(error, yaml.YAMLError) else " ".join(str(error).split())
        raise UsageError(f"cannot use {files}: {problem}; check it with `kubectl config view`") from None
    return configuration, target.namespace or namespace or "default"


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _from_files(files: str, name: str | None, configuration: Configuration) -> str:
    merged = KubeConfigMerger(files)
    contexts = {entry["name"]: entry.value.get("context") or {} for entry in merged.config.value["contexts"]}
    # kubectl takes the first file's current context, where the Python client would take the last one's.
    current = (content.get("current-context") for content in merged.config_files.values())
    name = name or next(filter(None, current), None)
    if not contexts:
        raise UsageError(f"there is no context in {files}; set KUBECONFIG, or give --kubeconfig FILE")
    if name is None:
        raise UsageError(f"{files} has no current context; give --context, and {suggest('', contexts)}")
    if name not in contexts:
        raise UsageError(f"there is no context {name!r} in {files}; {suggest(name, contexts)}")
    configuration.host = ""  # or with no server named, it would ask localhost
    load_kube_config(files, name, configuration)
    if not configuration.host:
        raise ConfigException(f"the cluster of the context {name} names no server")
    return str(contexts[name].get("namespace") or "")
