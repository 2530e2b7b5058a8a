"""One replica of the operator. Each watches the cluster and answers the webhook; only the leader writes."""

import asyncio
import logging
from collections.abc import Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import aiohttp
from yarl import URL

from kubetron.controller.api import Api
from kubetron.controller.cache import Cache
from kubetron.controller.election import Election
from kubetron.controller.gangs.dispatcher import Dispatcher
from kubetron.controller.gangs.register import Register
from kubetron.controller.launches import Launches
from kubetron.controller.leaders import Leaders
from kubetron.controller.monitoring.instruments import IS_LEADER, QUEUE_DEPTH, REGISTRY
from kubetron.controller.monitoring.runs import RunCollector
from kubetron.controller.placing import Placing
from kubetron.controller.reconciler import Reconciler
from kubetron.controller.servers import serve_probes, serve_webhook
from kubetron.controller.settings import Settings
from kubetron.controller.watches import Watches
from kubetron.controller.webhook.reviews import Reviews
from kubetron.controller.webhook.trust import Trust
from kubetron.controller.work_queue import WorkQueue

WORKERS = 16
THREADS = 2 * WORKERS
URGENT_SECONDS = 5  # for the lease and the webhook, which have deadlines of their own

logger = logging.getLogger(__name__)


class Replica:
    def __init__(self, settings: Settings, session: aiohttp.ClientSession) -> None:
        self._settings, self._cache = settings, Cache()
        self._election = None
        if settings.namespace:
            urgent = Api(connections=1, timeout_seconds=URGENT_SECONDS)
            self._election = Election(urgent, settings.namespace, settings.identity)
        api, leaders = Api(THREADS, may_write=self._may_write), Leaders(session)
        self._queue = WorkQueue(self._cache.owner_of)
        self._dispatcher = Dispatcher(self._cache, Register(api, settings.watch), notify=self._queue.add)
        self._launches = Launches(api, self._cache, settings.polled_from)
        placing = Placing(api, self._cache, self._dispatcher)
        self._reconciler = Reconciler(api, self._cache, self._launches, leaders, placing)
        self._watches = Watches(api, self._cache, self._queue, leaders, self._dispatcher, settings.watches)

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
            trust = Trust(api, settings.namespace)
            ready_after.append(trust.established)
            yield trust.keep()
            yield serve_webhook(Reviews(api, self._cache, settings), settings.webhook_port, trust.context)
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
        await Replica(settings, session).run()
