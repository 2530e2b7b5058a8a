"""Launchers on the network: members join the leader over WebSockets, and the operator asks for reports."""

import asyncio
import os
import resource
import socket
import time
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial

from aiohttp import web
from pydantic.main import IncEx

from kubetron.report import REPORT_PATH, Cause, Fault, Report
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.launcher.config import LauncherConfig
from kubetron_trainer.launcher.connection import PeerConnection
from kubetron_trainer.launcher.leader.failure_policy import RunTimeouts
from kubetron_trainer.launcher.leader.leader import Leader
from kubetron_trainer.launcher.leader.rendezvous import Participant
from kubetron_trainer.launcher.leader.state import storage_fault
from kubetron_trainer.launcher.protocol import JOIN_PATH, TO_LEADER, Join
from kubetron_trainer.launcher.tasks import SerialExecutor, from_any_thread, in_background
from kubetron_trainer.storage import ownership
from kubetron_trainer.storage.atomic import retry_transient

FOLDER_PATIENCE_SECONDS = 600  # a deleted recipe's pods may still be saving
TICK_SECONDS = 0.5
SHUTDOWN_SECONDS = 2  # for the members to read the last message
PIPE_SECONDS = 0.25
PIPED_FIELDS: dict[str, IncEx | bool] = {
    "identity": True,
    "recovering": True,
    "progress": {"step", "steps", "loss", "step_seconds"},
}
LEAST_VOLUME_PATIENCE_SECONDS = 60


@asynccontextmanager
async def lead(seat: LauncherConfig) -> AsyncIterator[tuple[Leader, int]]:
    """Serves while the context lasts. Gives the leader and its port."""
    leader, desk = Leader(seat), SerialExecutor()
    allow_many_connections()
    join = web.get(JOIN_PATH, partial(_converse, seat, leader, desk))
    with ExitStack() as held, _listen(seat, seat.leader_port) as listener:
        async with _serve(listener, lambda: leader.report, join, backlog=max(128, seat.members)):
            governing = in_background(_govern(seat, leader, desk, held))
            guarding = in_background(_exit_if_the_volume_hangs(seat, desk))
            reporting = in_background(_write_reports(seat.report_fd, leader))
            try:
                yield leader, listener.getsockname()[1]
            finally:
                reporting.cancel()
                governing.cancel()
                await desk.ask(leader.retire)
                guarding.cancel()


@asynccontextmanager
async def answer_for_follower(seat: LauncherConfig, report: Callable[[], Report]) -> AsyncIterator[None]:
    """Only followers can tell the operator that pod 0 is silent. Training does without it."""
    listener = None
    if seat.report_port:
        with suppress(OSError):
            listener = _listen(seat, seat.report_port)
    if listener is None:
        yield
        return
    with listener:
        async with _serve(listener, report):
            yield


def allow_many_connections() -> None:
    """The usual soft limit is 1,024 open files."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


@asynccontextmanager
async def _serve(
    listener: socket.socket, report: Callable[[], Report], *routes: web.RouteDef, backlog: int = 128
) -> AsyncIterator[None]:
    async def answer(_: web.Request) -> web.Response:
        return web.json_response(report().to_json())

    application = web.Application()
    application.add_routes([web.get(REPORT_PATH, answer), *routes])
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=SHUTDOWN_SECONDS)
    await runner.setup()
    await web.SockSite(runner, listener, backlog=backlog).start()
    try:
        yield
    finally:
        await runner.cleanup()


def _listen(seat: LauncherConfig, port: int) -> socket.socket:
    if seat.is_alone:
        return socket.create_server((seat.leader_host, port))
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", port))


async def _govern(seat: LauncherConfig, leader: Leader, desk: SerialExecutor, held: ExitStack) -> None:
    deadlines = RunTimeouts(seat, time.monotonic())
    try:
        await _take_folder(seat, leader, desk, held)
        await desk.ask(leader.begin)
    except TrainingError as error:
        desk.post(leader.end, Fault(cause=error.cause, message=str(error)))
    except OSError as error:
        desk.post(leader.end, storage_fault(seat, error))
    while True:
        await asyncio.sleep(TICK_SECONDS)
        await desk.ask(leader.tick)
        if fault := deadlines.newly_missed(leader.report.joined, time.monotonic()):
            desk.post(leader.expire, fault)


async def _write_reports(pipe: int | None, leader: Leader) -> None:
    """Writes the progress as JSON Lines. Each is short enough to be written whole or not at all."""
    if pipe is None:
        return
    os.set_blocking(pipe, False)  # a reader that is suspended must not hold up the heartbeats
    while True:
        line = leader.report.model_dump_json(include=PIPED_FIELDS, exclude_none=True)
        with suppress(OSError):
            os.write(pipe, f"{line}\n".encode())
        await asyncio.sleep(PIPE_SECONDS)


async def _exit_if_the_volume_hangs(seat: LauncherConfig, desk: SerialExecutor) -> None:
    """Heartbeats would go on and no decision would be made, so the gang would idle for ever."""
    patience = max(seat.recovery.stall_seconds, LEAST_VOLUME_PATIENCE_SECONDS)
    await desk.wait_until_stuck(patience)
    raise TimeoutError(f"{seat.run_dir} has not answered in {patience} s; check its mount on {seat.node}")


async def _take_folder(seat: LauncherConfig, leader: Leader, desk: SerialExecutor, held: ExitStack) -> None:
    deadline = time.monotonic() + (FOLDER_PATIENCE_SECONDS if seat.is_pod else 0)
    try_lock = partial(retry_transient, ownership.try_lock, seat.run_dir, seat.identity.uid)
    while (lock := await desk.ask(try_lock)) is None:
        busy = f"another run is using {seat.run_dir}"
        if time.monotonic() >= deadline:
            raise TrainingError(Cause.FOLDER_MISMATCH, f"{busy}; stop it, or {ownership.OTHER_FOLDER}")
        desk.post(leader.chronicle.warn, f"{busy}; this one waits for it to end")
        await asyncio.sleep(1)
    held.enter_context(lock)
    await desk.ask(partial(retry_transient, ownership.take, seat.run_dir, seat.launch))


async def _converse(
    seat: LauncherConfig, leader: Leader, desk: SerialExecutor, request: web.Request
) -> web.WebSocketResponse:
    connection = web.WebSocketResponse(compress=False)
    await connection.prepare(request)
    peer = None
    with PeerConnection(connection, TO_LEADER, seat.silence_seconds) as line:
        try:
            async for message in line:
                if peer is None and isinstance(message, Join):
                    peer = Participant(from_any_thread(line.send), message)
                if peer:
                    desk.post(leader.hear, peer, message)
        finally:
            if peer:
                desk.post(leader.lose, peer, line.last_heard, fell_silent=line.fell_silent)
    if line.fell_silent and request.transport:
        request.transport.abort()  # a polite close would wait for an answer
    return connection
