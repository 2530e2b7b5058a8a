"""What `scale.py` serves itself, on the loopback interface: the runs' leaders, and other people's pods."""

import asyncio
import json
import random
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from ipaddress import IPv4Address
from itertools import count

import aiohttp
from aiohttp import web

from kubetron.manifests import kinds, names
from kubetron.report import LEADER_PORT, MAX_POINTS, REPORT_PATH, Activity, Identity, Progress, Report, now
from tests.support import api
from tests.support.cluster import node_of, pod_index

FIRST_LEADER = IPv4Address("127.1.0.1")
CONNECTIONS = 4
PODS_PER_NODE = 10
LOSS_CURVE = " ".join(f"{100 * point}:{10 / (point + 3):.5g}" for point in range(MAX_POINTS))
MANAGED_FIELDS = [{"fieldsV1": {f"f:field{n}": {".": {}, "f:name": {}, "f:value": {}} for n in range(140)}}]


@contextmanager
def serving(application, listeners):
    """Serves in a thread of its own."""
    loop = asyncio.new_event_loop()
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.1, handler_cancellation=True)
    loop.run_until_complete(runner.setup())
    for listener in listeners:
        loop.run_until_complete(web.SockSite(runner, listener).start())
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextmanager
def training(namespace):
    """Marks the bound pods as running, and answers for each run's leader with a step a second.

    Gives the number of those runs.
    """
    pods = [pod for pod in namespace.list("pods", labels=names.UID_LABEL) if node_of(pod)]
    leaders = (pod["metadata"]["labels"] for pod in pods if pod_index(pod) == 0)
    identities = {
        str(FIRST_LEADER + number): Identity(
            uid=labels[names.UID_LABEL], hash=labels[names.LAUNCH_LABEL], attempt=0
        )
        for number, labels in enumerate(leaders)
    }
    addresses, started = {identity.uid: address for address, identity in identities.items()}, time.monotonic()

    noise = random.Random(0)

    async def report(request):
        step = 100 * MAX_POINTS + int(time.monotonic() - started)
        pace, steps = noise.uniform(0.98, 1.02), random.Random(request.url.host).randrange(10**4, 10**5)
        progress = Progress(
            step=step,
            steps=steps,
            loss=1 / step,
            tokens_per_second=1e5 / pace,
            step_seconds=pace,
            gpu="NVIDIA H100 80GB HBM3",
            eta=now() + timedelta(seconds=round(pace * (steps - step))),
            loss_curve=LOSS_CURVE,
        )
        told = Report(identity=identities[request.url.host], activity=Activity.TRAINING, progress=progress)
        response = web.json_response(told.to_json())
        response.force_close()  # as a launcher does
        return response

    def start(pod):
        state = {"running": {"startedAt": now().isoformat()}}
        container = {"name": pod["spec"]["containers"][0]["name"], "ready": True, "state": state}
        status = {"phase": "Running", "containerStatuses": [container]}
        if pod_index(pod) == 0:
            status["podIP"] = addresses[pod["metadata"]["labels"][names.UID_LABEL]]
        api.patch("pods", f"{pod['metadata']['name']}/status", {"status": status}, namespace.name)

    api.delete("services", namespace=namespace.name)  # no endpoint may have a loopback address
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        list(pool.map(start, pods))
    application = web.Application()
    application.router.add_get(REPORT_PATH, report)
    with serving(application, [socket.create_server((address, LEADER_PORT)) for address in identities]):
        yield len(identities)


def other_pod(number, node_count):
    """About 7 kB, which is usual."""
    metadata = {
        "name": f"p{number}",
        "namespace": "others",
        "uid": f"u{number}",
        "managedFields": MANAGED_FIELDS,
    }
    container = {"name": "main", "resources": {"requests": {"cpu": "100m", "memory": "64Mi"}}}
    spec = {"nodeName": f"gpu-{number // PODS_PER_NODE % node_count}", "containers": [container]}
    return {"metadata": metadata, "spec": spec, "status": {"phase": "Running"}}


class OtherPods:
    """A proxy of the API server that answers by itself for the pods that are no run's.

    A real server would need gigabytes to hold them.
    """

    def __init__(self, upstream, pod_count, node_count):
        self._upstream, self._node_count, self._session = upstream, node_count, None
        self._numbers, self._versions = range(pod_count), count(1)
        self.replaced_per_second = 0

    @contextmanager
    def served(self):
        """Gives its URL."""
        application, listener = web.Application(), socket.create_server(("127.0.0.1", 0))
        application.router.add_route("*", "/{path:.*}", self._answer)
        application.cleanup_ctx.append(self._connected)
        with serving(application, [listener]):
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"

    async def _connected(self, _application):
        unlimited = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout()}
        async with aiohttp.ClientSession(self._upstream, **unlimited) as self._session:
            yield

    async def _answer(self, request):
        if request.path != kinds.POD.path(None) or request.query.get("labelSelector") == names.UID_LABEL:
            return await self._relay(request)
        if "watch" in request.query:
            return await self._watch(request)
        first = int(request.query.get("continue", 0))
        last = first + int(request.query["limit"])
        metadata = {"resourceVersion": "1", "continue": str(last) if self._numbers[last:] else ""}
        items = [other_pod(number, self._node_count) for number in self._numbers[first:last]]
        return web.json_response({"metadata": metadata, "items": items})

    async def _watch(self, request):
        stream = web.StreamResponse()
        await stream.prepare(request)
        for _ in range(int(request.query["timeoutSeconds"])):
            await asyncio.sleep(1)
            for _ in range(self.replaced_per_second):
                old, new = self._numbers.start, self._numbers.stop
                self._numbers = range(old + 1, new + 1)
                for change, number in (("DELETED", old), ("ADDED", new)):
                    body = other_pod(number, self._node_count)
                    body["metadata"]["resourceVersion"] = str(next(self._versions))
                    await stream.write(json.dumps({"type": change, "object": body}).encode() + b"\n")
        return stream

    async def _relay(self, request):
        options = {"data": await request.read() or None, "headers": request.headers}
        async with self._session.request(request.method, request.rel_url, **options) as answer:
            stream = web.StreamResponse(status=answer.status, headers={"Content-Type": answer.content_type})
            await stream.prepare(request)
            async for chunk in answer.content.iter_any():
                await stream.write(chunk)
        return stream
