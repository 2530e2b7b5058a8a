"""Runs the operator, in a pod or against the current kubeconfig."""

import argparse
import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import kopf

from kubetron.controller.api import Api
from kubetron.controller.cache import Cache
from kubetron.controller.gangs.dispatcher import Dispatcher
from kubetron.controller.gangs.register import Register
from kubetron.controller.launches import Launches
from kubetron.controller.leaders import Leaders
from kubetron.controller.placing import Placing
from kubetron.controller.reconciler import Reconciler
from kubetron.controller.watches import Watches
from kubetron.controller.work_queue import WorkQueue

WORKERS = 16
THREADS = 2 * WORKERS


async def operate(health_endpoint: str | None) -> None:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(THREADS))
    async with aiohttp.ClientSession() as session, asyncio.TaskGroup() as tasks:
        api, cache, leaders, queue = Api(connections=THREADS), Cache(), Leaders(session), WorkQueue()
        dispatcher = Dispatcher(cache, Register(api), notify=queue.add)
        reconciler = Reconciler(api, cache, Launches(api, cache), leaders, Placing(api, cache, dispatcher))
        watches = Watches(api, cache, queue, leaders, dispatcher)
        registry, settings = kopf.OperatorRegistry(), _kopf_settings()
        watches.register(registry, settings)
        kopf.on.login(registry=registry)(kopf.login_via_client)
        # First, or a run whose pods and nodes are not yet known would look as if it had lost them.
        await watches.relist()
        await dispatcher.restore()
        loops = [
            dispatcher.serve(),
            watches.relist_forever(),
            *(queue.serve(reconciler) for _ in range(WORKERS)),
        ]
        background = [tasks.create_task(loop) for loop in loops]
        await kopf.operator(
            registry=registry,
            settings=settings,
            clusterwide=True,
            standalone=True,
            liveness_endpoint=health_endpoint,
        )
        for task in background:
            task.cancel()


def _kopf_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False  # its log lines are not events worth keeping
    settings.scanning.disabled = True  # it would need to list every CRD and namespace
    settings.watching.server_timeout = 300
    settings.watching.connect_timeout = 30
    return settings


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m kubetron.controller", description=__doc__)
    parser.add_argument("--health", default="http://0.0.0.0:8080/healthz", help="where probes ask; '' is off")
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    for chatty in ("kopf.objects", "aiohttp.access"):  # a line for every watch event and every probe
        logging.getLogger(chatty).setLevel(logging.WARNING)
    asyncio.run(operate(arguments.health or None))


if __name__ == "__main__":
    main()
