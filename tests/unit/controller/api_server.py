"""A stand-in for the API server on the loopback interface, whose answers a test can spoil."""

import asyncio
import json
import socket
import time
from collections import defaultdict
from contextlib import asynccontextmanager
from itertools import count

from aiohttp import web
from kubernetes.config import kube_config

from kubetron.manifests import kinds


def failure(code, **headers):
    return web.json_response(_status(code), status=code, headers=headers)


def _status(code):
    return {"kind": "Status", "status": "Failure", "code": code, "message": f"failure {code}"}


async def until(condition, seconds=30):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.01)


class ApiServer:
    """Keeps objects by their plural. `spoil` sees each request first, and may answer it."""

    def __init__(self):
        self.objects, self.requests = defaultdict(dict), []
        self.spoil = lambda _request: None
        self._watches, self._history, self._versions = defaultdict(list), defaultdict(list), count(2)
        self._version = 1

    def put(self, plural, body, is_told=True):
        """With `is_told` false no watch hears of it."""
        name, self._version = body["metadata"]["name"], next(self._versions)
        known = {"uid": f"uid-{name}", "creationTimestamp": "2026-01-01T00:00:00Z", "generation": 1}
        metadata = known | body["metadata"] | {"resourceVersion": str(self._version)}
        self.objects[plural][name] = body = body | {"metadata": metadata}
        if is_told:
            self._tell(plural, {"type": "MODIFIED", "object": body})
        return body

    def delete(self, plural, name):
        body, self._version = self.objects[plural].pop(name), next(self._versions)
        metadata = body["metadata"] | {"resourceVersion": str(self._version)}
        self._tell(plural, {"type": "DELETED", "object": body | {"metadata": metadata}})

    def watches(self, plural):
        return len(self._watches[plural])

    def break_watches(self, plural, code):
        for queue in self._watches[plural]:
            queue.put_nowait({"type": "ERROR", "object": _status(code)})

    def drop_watches(self, plural):
        for queue in self._watches[plural]:
            queue.put_nowait(None)

    def times_of(self, method):
        return [at for at, asked, _ in self.requests if asked == method]

    def _tell(self, plural, event):
        self._history[plural].append((self._version, event))
        for queue in self._watches[plural]:
            queue.put_nowait(event)

    async def answer(self, request):
        self.requests.append((time.monotonic(), request.method, request.path_qs))
        spoiled = self.spoil(request)
        if (spoiled := await spoiled if asyncio.iscoroutine(spoiled) else spoiled) is not None:
            return spoiled
        words = request.path.strip("/").split("/")
        words = words[2 if words[0] == "api" else 3 :]
        if not words:
            return _discovery(request.path.rstrip("/"))
        plural, name, *_ = *(words[2:] if words[0] == "namespaces" and words[2:] else words), None
        if request.method == "GET" and name is None:
            return await (self._watch if "watch" in request.query else self._list)(request, plural)
        if name and name not in self.objects[plural]:
            return failure(404)
        if request.method == "GET":
            return web.json_response(self.objects[plural][name])
        return self._write(request, plural, name, await request.json())

    def _write(self, request, plural, name, body):
        if request.method == "POST":
            body["metadata"].setdefault("name", f"generated-{self._version}")
            is_taken = body["metadata"]["name"] in self.objects[plural]
            return failure(409) if is_taken else web.json_response(self.put(plural, body))
        known = self.objects[plural][name]
        asked = body.get("preconditions") or body.get("metadata") or {}
        if any(key in asked and asked[key] != known["metadata"][key] for key in ("uid", "resourceVersion")):
            return failure(409)
        if request.method == "DELETE":
            self.delete(plural, name)
            return web.json_response({})
        return web.json_response(self.put(plural, known | body | {"metadata": known["metadata"]}))

    async def _list(self, request, plural):
        items = [body for body in self.objects[plural].values() if _is_selected(request, body)]
        first = int(request.query.get("continue", 0))
        last = first + int(request.query["limit"])
        metadata = {"resourceVersion": str(self._version), "continue": str(last) if items[last:] else ""}
        return web.json_response({"metadata": metadata, "items": items[first:last]})

    async def _watch(self, request, plural):
        queue, stream = asyncio.Queue(), web.StreamResponse()
        for version, event in self._history[plural]:
            if version > int(request.query["resourceVersion"]):
                queue.put_nowait(event)
        self._watches[plural].append(queue)
        try:
            await stream.prepare(request)
            while event := await queue.get():
                if event["type"] == "ERROR" or _is_selected(request, event["object"]):
                    await stream.write(json.dumps(event).encode() + b"\n")
            return stream
        finally:
            self._watches[plural].remove(queue)


def _is_selected(request, body):
    """Of label selectors it knows only `key` and `!key`."""
    selector = request.query.get("labelSelector")
    return not selector or (selector.lstrip("!") in body["metadata"].get("labels", {})) != (
        selector[0] == "!"
    )


def _discovery(path):
    group, version = kinds.RECIPE.api_version.split("/")
    named = {"groupVersion": kinds.RECIPE.api_version, "version": version}
    recipes = {"name": kinds.RECIPE.plural, "singularName": "trainingrecipe", "kind": kinds.RECIPE.name}
    namespaces = {"name": "namespaces", "singularName": "namespace", "kind": "Namespace"}
    verbs = {"verbs": ["list", "watch", "patch"]}
    answers = {
        "/api": {"versions": ["v1"]},
        "/api/v1": {"resources": [namespaces | verbs | {"namespaced": False}]},
        "/apis": {"groups": [{"name": group, "versions": [named], "preferredVersion": named}]},
        kinds.RECIPE.group_path: {"resources": [recipes | verbs | {"namespaced": True}]},
    }
    return web.json_response(answers[path]) if path in answers else failure(404)


@asynccontextmanager
async def api_server(monkeypatch, folder, host="127.0.0.1"):
    """Serves, and makes that server the only cluster that this process knows."""
    server, application = ApiServer(), web.Application()
    application.router.add_route("*", "/{path:.*}", server.answer)
    runner = web.AppRunner(application, shutdown_timeout=0.01, handler_cancellation=True, access_log=None)
    await runner.setup()
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    site = web.SockSite(runner, listener)
    await site.start()
    config = {
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "clusters": [{"name": "test", "cluster": {"server": site.name}}],
        "users": [{"name": "test", "user": {"token": "unused"}}],
    }
    (folder / "kubeconfig").write_text(json.dumps(config))
    monkeypatch.setattr(kube_config, "KUBE_CONFIG_DEFAULT_LOCATION", str(folder / "kubeconfig"))
    monkeypatch.setenv("KUBECONFIG", str(folder / "kubeconfig"))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    try:
        yield server
    finally:
        await runner.cleanup()
