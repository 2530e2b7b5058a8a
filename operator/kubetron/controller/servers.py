"""What the operator listens for: probes and scrapes in plain HTTP, and the API server's reviews over TLS."""

import asyncio
import ssl
from collections.abc import Sequence

from aiohttp import web
from yarl import URL

from kubetron.controller.monitoring.endpoint import serve_metrics
from kubetron.controller.webhook.reviews import Reviews

MAX_REVIEW_BYTES = 8 * 2**20  # an object before and after an edit, each as large as the API server takes


async def serve_probes(address: URL, ready_after: Sequence[asyncio.Event]) -> None:
    async def is_alive(_: web.Request) -> web.Response:
        return web.Response(text="ok")

    async def is_ready(request: web.Request) -> web.Response:
        if not all(event.is_set() for event in ready_after):
            raise web.HTTPServiceUnavailable
        return await is_alive(request)

    routes = [
        web.get(address.path, is_alive),
        web.get("/readyz", is_ready),
        web.get("/metrics", serve_metrics),
    ]
    await _listen(routes, address.host, address.port)


async def serve_webhook(reviews: Reviews, port: int, context: ssl.SSLContext) -> None:
    await _listen([web.post("/validate", reviews.serve)], None, port, context)


async def _listen(
    routes: Sequence[web.RouteDef], host: str | None, port: int | None, context: ssl.SSLContext | None = None
) -> None:
    application = web.Application(client_max_size=MAX_REVIEW_BYTES)
    application.add_routes(routes)
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=2)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port, ssl_context=context).start()
        await asyncio.Event().wait()
    finally:
        await runner.cleanup()
