"""One replica of the operator, and its servers: probes and metrics in plain HTTP, the webhook over TLS."""

import asyncio
import logging
import signal
import ssl
from collections.abc import Coroutine, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from functools import partial

import aiohttp
from aiohttp import web
from yarl import URL

from kubetron.controller.empty_claims import EmptyClaimCollector
from kubetron.controller.informers import Informers
from kubetron.controller.kube.cache import Cache
from kubetron.controller.kube.client import Api
from kubetron.controller.kube.leader_election import LeaderElection
from kubetron.controller.kube.profile_readers import share_profiles
from kubetron.controller.kube.reflector import keep_trying
from kubetron.controller.kube.workqueue import WorkQueue
from kubetron.controller.launches import LaunchStore
from kubetron.controller.metrics import IS_LEADER, QUEUE_DEPTH, REGISTRY, serve_metrics
from kubetron.controller.observe.placement import SchedulerClient
from kubetron.controller.observe.reports import ReportClient
from kubetron.controller.queue.scheduler import GangScheduler
from kubetron.controller.queue.store import ReservationStore
from kubetron.controller.reconciler import Reconciler
from kubetron.controller.run_metrics import RunCollector
from kubetron.controller.settings import Settings
from kubetron.controller.webhook.certs import CertRotator
from kubetron.controller.webhook.validator import Validator

WORKERS = 16
THREADS = CONNECTIONS = 2 * WORKERS
URGENT_SECONDS = 5  # for the lease and the webhook, which have deadlines of their own
MAX_REVIEW_BYTES = 8 * 2**20  # an object before and after an edit, each as large as the API server takes

logger = logging.getLogger(__name__)


async def operate(settings: Settings) -> None:
    """Runs one replica."""
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(THREADS))
    async with AsyncExitStack() as clients:
        await Manager(settings, clients).run()


class Manager:
    """One replica. Each watches the cluster and answers the webhook; only the leader writes."""

    def __init__(self, settings: Settings, clients: AsyncExitStack) -> None:
        """`clients` closes the HTTP clients."""
        self._settings, self._clients, self._cache = settings, clients, Cache()
        self._election = None
        if settings.namespace:
            urgent = self._closed_at_exit(Api(connections=1, timeout_seconds=URGENT_SECONDS))
            self._election = LeaderElection(urgent, settings.namespace, settings.identity)
        api = self._closed_at_exit(Api(CONNECTIONS, may_write=self._may_write))
        reports = ReportClient(self._closed_at_exit(aiohttp.ClientSession()))
        self._share_profiles = partial(share_profiles, api, self._cache)
        self._queue = WorkQueue(self._cache.owner_of)
        self._cache.folders.on_vacated = self._queue.add
        self._scheduler = GangScheduler(
            self._cache, ReservationStore(api, settings.watch), notify=self._queue.add
        )
        self._launches = LaunchStore(api, self._cache, settings.polled_from)
        placement = SchedulerClient(api, self._cache, self._scheduler)
        self._reconciler = Reconciler(
            api, self._cache, self._launches, reports, placement, settings.progress_seconds
        )
        self._empty_claims = EmptyClaimCollector(api, self._cache, settings.watch or [None])
        watching = self._closed_at_exit(Api(connections=0))
        self._informers = Informers(watching, self._cache, self._queue, reports, self._scheduler, settings)

    async def run(self) -> None:
        """Runs until a signal. A replica that loses the lease raises, so that it restarts with no memory."""
        is_signalled = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, is_signalled.set)
        async with asyncio.TaskGroup() as tasks:
            running = [tasks.create_task(coroutine) for coroutine in self._coroutines()]
            await is_signalled.wait()
            for task in running:
                task.cancel()
        if self._election:
            with suppress(Exception):  # the lease then runs out
                await self._election.resign()

    def _coroutines(self) -> Iterator[Coroutine[None, None, None]]:
        settings, ready_after = self._settings, [self._informers.listed]
        yield self._informers.run()
        yield self._lead()
        if settings.namespace and settings.webhook_port:
            api = self._closed_at_exit(Api(connections=4, timeout_seconds=URGENT_SECONDS))
            certs = CertRotator(api, settings.namespace)
            ready_after.append(certs.established)
            yield certs.run()
            yield _serve_webhook(Validator(api, self._cache, settings), settings.webhook_port, certs.context)
        if settings.health:
            yield _serve_probes(URL(settings.health), ready_after)

    async def _lead(self) -> None:
        # First, or a run whose pods and nodes are not yet known would look as if it had lost them.
        await self._informers.listed.wait()
        async with asyncio.TaskGroup() as tasks:
            if self._election:
                tasks.create_task(self._election.run())
                await self._election.won.wait()
            logger.info("This replica leads")
            await keep_trying("read the runs' assignments", self._scheduler.restore)
            IS_LEADER.set_function(self._may_write)
            QUEUE_DEPTH.set_function(partial(len, self._queue))
            REGISTRY.register(RunCollector(self._cache, self._launches.frozen))
            self._queue.open(self._cache.recipes)
            tasks.create_task(self._scheduler.serve())
            if self._settings.namespace:
                tasks.create_task(keep_trying("let tenants read the profiles", self._share_profiles))
            tasks.create_task(keep_trying("collect empty claims", self._empty_claims.serve))
            for _ in range(WORKERS):
                tasks.create_task(self._queue.serve(self._reconcile))

    async def _reconcile(self, uid: str) -> float | None:
        await self._cache.current.wait()
        return await self._reconciler(uid)

    def _may_write(self) -> bool:
        return self._cache.current.is_set() and (self._election is None or self._election.may_write())

    def _closed_at_exit[T: AbstractAsyncContextManager[object]](self, client: T) -> T:
        self._clients.push_async_exit(client)
        return client


async def _serve_probes(address: URL, ready_after: Sequence[asyncio.Event]) -> None:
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
    # The kubelet probes the pod's first address, which may be of either IP family.
    await _listen(routes, None if address.host in ("0.0.0.0", "::") else address.host, address.port)


async def _serve_webhook(validator: Validator, port: int, context: ssl.SSLContext) -> None:
    await _listen([web.post("/validate", validator.serve)], None, port, context)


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
