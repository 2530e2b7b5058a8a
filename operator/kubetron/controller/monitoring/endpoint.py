"""Answers a scrape."""

import asyncio
import gzip

from aiohttp import hdrs, web
from prometheus_client import generate_latest

from kubetron.controller.monitoring.instruments import REGISTRY

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


async def serve_metrics(request: web.Request) -> web.Response:
    """In a thread: with a thousand runs it would hold up the webhook and the lease."""
    body, headers = await asyncio.to_thread(generate_latest, REGISTRY), {"Content-Type": CONTENT_TYPE}
    if "gzip" in request.headers.get(hdrs.ACCEPT_ENCODING, ""):
        body = await asyncio.to_thread(gzip.compress, body, 1)
        headers["Content-Encoding"] = "gzip"
    return web.Response(body=body, headers=headers)
