"""One replica of the operator, with its servers for probes, metrics and the webhook.

One replica of the operator. Each watches the cluster and answers the webhook; only the leader writes.

What the operator listens for: probes and scrapes in plain HTTP, and the API server's reviews over TLS.
"""

import asyncio
import logging
import ssl
from collections.abc import Coroutine, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import aiohttp
from aiohttp import web
from yarl import URL

from kubetron.controller.informers import Informers
from kubetron.controller.kube.cache import Cache
from kubetron.controller.kube.client import Api
from kubetron.controller.kube.leader_election import LeaderElection
from kubetron.controller.kube.workqueue import WorkQueue
from kubetron.controller.metrics import IS_LEADER, QUEUE_DEPTH, REGISTRY, serve_metrics
from kubetron.controller.observe.launches import Launches
from kubetron.controller.observe.placement import Placing
from kubetron.controller.observe.reports import ReportClient
from kubetron.controller.queue.scheduler import GangScheduler, ReservationStore
from kubetron.controller.reconciler import Reconciler
from kubetron.controller.run_metrics import RunCollector
from kubetron.controller.settings import Settings
from kubetron.controller.webhook.certs import CertRotator
from kubetron.controller.webhook.validator import Validator

WORKERS = 16
THREADS = 2 * WORKERS
URGENT_SECONDS = 5  # for the lease and the webhook, which have deadlines of their own

logger = logging.getLogger(__name__)

MAX_REVIEW_BYTES = 8 * 2**20  # an object before and after an edit, each as large as the API server takes


class Manager:
    def __init__(self, settings: Settings, session: aiohttp.ClientSession) -> None:
        self._settings, self._cache = settings, Cache()
        self._election = None
        if settings.namespace:
            urgent = Api(connections=1, timeout_seconds=URGENT_SECONDS)
            self._election = LeaderElection(urgent, settings.namespace, settings.identity)
        api, leaders = Api(THREADS, may_write=self._may_write), ReportClient(session)
        self._queue = WorkQueue(self._cache.owner_of)
        self._dispatcher = GangScheduler(
            self._cache, ReservationStore(api, settings.watch), notify=self._queue.add
        )
        self._launches = Launches(api, self._cache, settings.polled_from)
        placing = Placing(api, self._cache, self._dispatcher)
        self._reconciler = Reconciler(
            api, self._cache, self._launches, leaders, placing, settings.progress_seconds
        )
        self._watches = Informers(api, self._cache, self._queue, leaders, self._dispatcher, settings.watches)

    async def run(self) -> None:
        """Until a signal. A replica that is deposed raises, so that it comes back remembering nothing."""
        async with asyncio.TaskGroup() as tasks:
            duties = [tasks.create_task(duty) for duty in self._duties()]
            await self._watches.watch_until_signalled()
            for duty in duties:
                duty.cancel()
        if self._election:
            with suppress(Exception):  # the lease then runs out
                await self._election.resign()

    def _duties(self) -> Iterator[Coroutine[None, None, None]]:
        settings, ready_after = self._settings, [self._watches.listed]
        yield self._watches.relist_forever()
        yield self._lead()
        if settings.namespace and settings.webhook_port:
            api = Api(connections=4, timeout_seconds=URGENT_SECONDS)
            trust = CertRotator(api, settings.namespace)
            ready_after.append(trust.established)
            yield trust.keep()
            yield serve_webhook(Validator(api, self._cache, settings), settings.webhook_port, trust.context)
        if settings.health:
            yield serve_probes(URL(settings.health), ready_after)

    async def _lead(self) -> None:
        # First, or a run whose pods and nodes are not yet known would look as if it had lost them.
        await self._watches.listed.wait()
        async with asyncio.TaskGroup() as tasks:
            if self._election:
                tasks.create_task(self._election.campaign())
                await self._election.won.wait()
            logger.info("This replica leads")
            await self._dispatcher.restore()
            IS_LEADER.set_function(self._may_write)
            QUEUE_DEPTH.set_function(partial(len, self._queue))
            REGISTRY.register(RunCollector(self._cache, self._launches.frozen))
            self._queue.open(self._cache.recipes)
            tasks.create_task(self._dispatcher.serve())
            for _ in range(WORKERS):
                tasks.create_task(self._queue.serve(self._reconciler))

    def _may_write(self) -> bool:
        return self._election is None or self._election.may_write()


async def operate(settings: Settings) -> None:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(THREADS))
    async with aiohttp.ClientSession() as session:
        await Manager(settings, session).run()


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


async def serve_webhook(reviews: Validator, port: int, context: ssl.SSLContext) -> None:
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
