"""The leader on the network: members join over WebSockets, and the operator asks for the report."""

import asyncio
import socket
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress

from aiohttp import WSMsgType, web
from pydantic import ValidationError

from kubetron.report import REPORT_PATH, Cause, Fault
from kubetron_trainer.assignment import TrainingError
from kubetron_trainer.launcher import folder
from kubetron_trainer.launcher.chronicle import storage_fault
from kubetron_trainer.launcher.hiccups import despite_hiccups
from kubetron_trainer.launcher.leader import Leader, Peer
from kubetron_trainer.launcher.protocol import JOIN_PATH, TO_LEADER, ToMember
from kubetron_trainer.launcher.seat import Seat
from kubetron_trainer.launcher.tasks import in_background

SILENCE_SECONDS = 60  # members ping far more often
FOLDER_PATIENCE_SECONDS = 600  # a deleted recipe's pods may still be saving


@asynccontextmanager
async def lead(seat: Seat) -> AsyncIterator[tuple[Leader, int]]:
    """Serves while the context lasts. Gives the leader and its port."""
    leader = Leader(seat)

    async def report(_: web.Request) -> web.Response:
        return web.json_response(leader.report.to_json())

    async def join(request: web.Request) -> web.WebSocketResponse:
        return await _converse(leader, request)

    application = web.Application()
    application.add_routes([web.get(REPORT_PATH, report), web.get(JOIN_PATH, join)])
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=2)
    await runner.setup()
    with ExitStack() as held, _listen(seat) as listener:
        await web.SockSite(runner, listener, backlog=max(128, seat.members)).start()
        opening = in_background(_take_folder(seat, leader, held))
        try:
            yield leader, listener.getsockname()[1]
        finally:
            opening.cancel()
            await runner.cleanup()


def _listen(seat: Seat) -> socket.socket:
    if not seat.is_pod:
        return socket.create_server((seat.leader_host, seat.leader_port))
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", seat.leader_port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", seat.leader_port))


async def _take_folder(seat: Seat, leader: Leader, held: ExitStack) -> None:
    deadline = time.monotonic() + (FOLDER_PATIENCE_SECONDS if seat.is_pod else 0)
    try:
        while (lock := despite_hiccups(folder.try_lock, seat.folder, seat.identity.uid)) is None:
            busy = f"another run is using {seat.folder}"
            if time.monotonic() >= deadline:
                raise TrainingError(Cause.FOLDER_MISMATCH, f"{busy}; stop it, or {folder.OTHER_FOLDER}")
            leader.chronicle.warn(f"{busy}; this one waits for it to end")
            await asyncio.sleep(1)
        held.enter_context(lock)
        despite_hiccups(folder.take, seat.folder, seat.launch)
        leader.begin()
    except TrainingError as error:
        leader.end(Fault(cause=error.cause, message=str(error)), may_write=False)
    except OSError as error:
        leader.end(storage_fault(seat, error), may_write=False)


async def _converse(leader: Leader, request: web.Request) -> web.WebSocketResponse:
    connection = web.WebSocketResponse(receive_timeout=SILENCE_SECONDS, compress=False)
    await connection.prepare(request)
    outbox: asyncio.Queue[ToMember] = asyncio.Queue()
    peer = Peer(outbox.put_nowait)

    async def deliver() -> None:
        with suppress(ConnectionError):
            while True:
                await connection.send_str((await outbox.get()).model_dump_json())

    delivery = in_background(deliver())
    try:
        with suppress(TimeoutError, ConnectionError, ValidationError):
            async for frame in connection:
                if frame.type is WSMsgType.TEXT:
                    leader.hear(peer, TO_LEADER.validate_json(frame.data))
    finally:
        delivery.cancel()
        leader.lose(peer)
    return connection
