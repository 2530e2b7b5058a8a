"""The operator's metrics about itself, which docs/monitoring.md lists, and the /metrics endpoint."""

import asyncio
import gzip

from aiohttp import hdrs, web
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)

REGISTRY = CollectorRegistry()

IS_LEADER = Gauge("kubetron_leader", "1 in the replica that writes, 0 in the others.", registry=REGISTRY)
QUEUE_DEPTH = Gauge("kubetron_work_queue_depth", "Recipes that wait to be reconciled.", registry=REGISTRY)
RECONCILES = Histogram(
    "kubetron_reconcile_duration_seconds",
    "Passes over one recipe.",
    ["outcome"],
    buckets=(0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30),
    registry=REGISTRY,
)
API_REQUESTS = Counter(
    "kubetron_api_requests_total",
    "Requests to the API server, but for kopf's. The code is 0 where no answer came.",
    ["method", "code"],
    registry=REGISTRY,
)
ADMISSIONS = Counter("kubetron_admissions_total", "Reviews by the webhook.", ["verdict"], registry=REGISTRY)

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

disable_created_metrics()  # type: ignore[no-untyped-call]
ProcessCollector(registry=REGISTRY)

# A series that is born at 1 shows no rate, so the first error would go unseen.
for outcome in ("ok", "error"):
    RECONCILES.labels(outcome)
for verdict in ("allowed", "denied", "error"):
    ADMISSIONS.labels(verdict)


async def serve_metrics(request: web.Request) -> web.Response:
    """Answers a scrape, in a thread: with a thousand runs it would hold up the webhook and the lease."""
    body, headers = await asyncio.to_thread(generate_latest, REGISTRY), {"Content-Type": CONTENT_TYPE}
    if "gzip" in request.headers.get(hdrs.ACCEPT_ENCODING, ""):
        body = await asyncio.to_thread(gzip.compress, body, 1)
        headers["Content-Encoding"] = "gzip"
    return web.Response(body=body, headers=headers)
