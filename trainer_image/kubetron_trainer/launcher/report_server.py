"""Serves a launcher's report: over HTTP to the operator, and through a pipe to `kubetron run`."""

import asyncio
import logging
import os
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from aiohttp import web
from aiohttp.http import HttpProcessingError
from pydantic.main import IncEx

from kubetron.report import REPORT_PATH, Record, Report
from kubetron_trainer.launcher.config import LauncherConfig
from kubetron_trainer.launcher.unproven import UnprovenConnection, UnprovenPeers
from kubetron_trainer.open_files import allow_many_open_files

logger = logging.getLogger(__name__)
# Anyone can send a malformed request, and must not fill the run's log with them.
logger.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError)))
logging.getLogger("aiohttp.websocket").setLevel(logging.ERROR)

SHUTDOWN_SECONDS = 2  # for the agents to read the leader's last message
PIPE_SECONDS = 0.25
PIPED_FIELDS: dict[str, IncEx | bool] = {
    "identity": True,
    "recovering": True,
    "progress": {"step", "steps", "loss", "step_seconds"},
}


def listen(config: LauncherConfig, port: int) -> socket.socket:
    """Opens the port on every address, or on loopback only for a standalone launcher."""
    if config.is_standalone:
        return socket.create_server((config.leader_host, port))
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", port))


@asynccontextmanager
async def serve_report(
    config: LauncherConfig, listener: socket.socket, report: Callable[[], Record], *routes: web.RouteDef
) -> AsyncIterator[None]:
    """Serves the report, and any other routes, while the context lasts. Anyone may read the report."""

    async def get_report(_: web.Request) -> web.Response:
        response = web.json_response(report().to_json())
        response.force_close()  # or the connection could meet its time limit in the middle of a later request
        return response

    application = web.Application()
    application.add_routes([web.get(REPORT_PATH, get_report), *routes])
    runner = web.AppRunner(
        application, access_log=None, logger=logger, auto_decompress=False, shutdown_timeout=SHUTDOWN_SECONDS
    )
    await runner.setup()
    make_handler, peers = runner.server, UnprovenPeers(config.agent_count, config.keep_alive_timeout)
    assert make_handler is not None
    allow_many_open_files()
    server = await asyncio.get_running_loop().create_server(
        lambda: UnprovenConnection(peers, make_handler()), sock=listener, backlog=max(128, config.agent_count)
    )
    try:
        yield
    finally:
        server.close()
        await runner.cleanup()


@asynccontextmanager
async def serve_follower_report(config: LauncherConfig, report: Callable[[], Report]) -> AsyncIterator[None]:
    """Lets the operator learn that pod 0 is silent. If the port is taken, training goes on without it."""
    listener = None
    if config.report_port:
        with suppress(OSError):
            listener = listen(config, config.report_port)
    if listener is None:
        yield
        return
    with listener:
        async with serve_report(config, listener, report):
            yield


async def write_reports(pipe: int | None, report: Callable[[], Report]) -> None:
    """Writes the progress as JSON Lines. Each is short enough to be written whole or not at all."""
    if pipe is None:
        return
    os.set_blocking(pipe, False)  # a reader that is suspended must not hold up the keep-alives
    while True:
        line = report().model_dump_json(include=PIPED_FIELDS, exclude_none=True)
        with suppress(OSError):
            os.write(pipe, f"{line}\n".encode())
        await asyncio.sleep(PIPE_SECONDS)
