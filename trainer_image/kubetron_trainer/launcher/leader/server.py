"""Runs the leader: accepts the agents' WebSockets, takes the run's folder, and ticks.

The event loop only moves messages. Every call to the `Leader` goes through one `SerialExecutor`.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial

from aiohttp import web

from kubetron.report import Cause, Fault
from kubetron_trainer.copies.restore import open_copy
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.launcher.config import LauncherConfig
from kubetron_trainer.launcher.connection import PeerConnection
from kubetron_trainer.launcher.handshake import authenticate_agent
from kubetron_trainer.launcher.leader.fenced_writer import storage_fault
from kubetron_trainer.launcher.leader.leader import Leader
from kubetron_trainer.launcher.leader.rendezvous import JoinedAgent
from kubetron_trainer.launcher.leader.timeouts import RunTimeouts
from kubetron_trainer.launcher.protocol import JOIN_PATH, TO_LEADER, Join
from kubetron_trainer.launcher.report_server import listen, serve_report, write_reports
from kubetron_trainer.launcher.run_key import RunKey
from kubetron_trainer.launcher.tasks import SerialExecutor, from_any_thread, in_background, in_thread
from kubetron_trainer.launcher.unproven import lift_limits
from kubetron_trainer.storage import ownership
from kubetron_trainer.storage.atomic import retry_transient

FOLDER_TIMEOUT_SECONDS = 600  # a deleted recipe's pods may still be saving
MIN_VOLUME_TIMEOUT_SECONDS = 60
TICK_SECONDS = 0.5
LINGER_SECONDS = 5  # for followers to come and hear an outcome that is not in the folder


@asynccontextmanager
async def serve_leader(config: LauncherConfig, key: RunKey) -> AsyncIterator[tuple[Leader, int]]:
    """Leads the run while the context lasts. Gives the leader and its port."""
    leader, executor = Leader(config), SerialExecutor()
    absent = set(range(1, config.agent_count))  # the followers that have never joined
    join = web.get(JOIN_PATH, partial(_serve_agent, config, key, leader, executor, absent))
    with ExitStack() as locks, listen(config, config.leader_port) as listener:
        async with serve_report(config, listener, lambda: leader.report, join):
            ticking = in_background(_start_and_tick(config, key, leader, executor, locks))
            guarding = in_background(_exit_if_the_volume_hangs(config, executor))
            reporting = in_background(write_reports(config.report_fd, lambda: leader.report))
            try:
                yield leader, listener.getsockname()[1]
            finally:
                reporting.cancel()
                ticking.cancel()
                await executor.run(leader.shut_down)
                await _let_the_copy_finish(leader)
                await _withdraw_key(config, key, leader, executor, absent)
                guarding.cancel()


async def _serve_agent(
    config: LauncherConfig,
    key: RunKey,
    leader: Leader,
    executor: SerialExecutor,
    absent: set[int],
    request: web.Request,
) -> web.StreamResponse:
    socket = web.WebSocketResponse(compress=False)
    try:
        await socket.prepare(request)
        await authenticate_agent(socket, key)
    except ConnectionError:
        if request.transport:
            request.transport.abort()
        return web.Response()
    lift_limits(request)
    agent = None
    with PeerConnection(socket, TO_LEADER, config.keep_alive_timeout) as connection:
        try:
            async for message in connection:
                if agent is None and isinstance(message, Join):
                    agent = JoinedAgent(from_any_thread(connection.send), message)
                    absent.discard(message.index)
                if agent:
                    executor.post(leader.on_message, agent, message)
        finally:
            if agent:
                executor.post(
                    leader.on_disconnect, agent, connection.last_heard, fell_silent=connection.fell_silent
                )
    if connection.fell_silent and request.transport:
        request.transport.abort()  # a clean close would wait for an answer
    return socket


async def _start_and_tick(
    config: LauncherConfig, key: RunKey, leader: Leader, executor: SerialExecutor, locks: ExitStack
) -> None:
    timeouts = RunTimeouts(config, time.monotonic())
    try:
        await executor.run(partial(retry_transient, key.post, config))  # first: followers must hear a refusal
        await _take_folder(config, leader, executor, locks)
        await executor.run(leader.start)
    except TrainingError as error:
        executor.post(leader.end_run, Fault(cause=error.cause, message=str(error)))
    except OSError as error:
        executor.post(leader.end_run, storage_fault(config, error))
    while True:
        await asyncio.sleep(TICK_SECONDS)
        await executor.run(leader.tick)
        with suppress(OSError, TrainingError):
            await executor.run(key.post, config)  # again, if it has been deleted or opened to others
        if fault := timeouts.check(leader.report.joined, time.monotonic()):
            executor.post(leader.on_timeout, fault)


async def _take_folder(
    config: LauncherConfig, leader: Leader, executor: SerialExecutor, locks: ExitStack
) -> None:
    deadline = time.monotonic() + (FOLDER_TIMEOUT_SECONDS if config.is_pod else 0)
    try_lock = partial(retry_transient, ownership.try_lock, config.run_dir, config.identity.uid)
    while (lock := await executor.run(try_lock)) is None:
        busy = f"another run is using {config.run_dir}"
        if time.monotonic() >= deadline:
            fix = f"stop it, or {ownership.start_elsewhere(config.run_dir)}"
            raise TrainingError(Cause.FOLDER_MISMATCH, f"{busy}; {fix}")
        executor.post(leader.tracker.warn, f"{busy}; this one waits for it to end")
        await asyncio.sleep(1)
    locks.enter_context(lock)
    if config.launch.recipe.checkpoint.copy_to:  # not on the executor, since a fetch may take hours

        def warn(message: str) -> None:
            executor.post(leader.tracker.warn, message)

        await asyncio.wrap_future(in_thread(partial(open_copy, config.run_dir, config.launch, warn)))
    await executor.run(partial(retry_transient, ownership.take_run_dir, config.run_dir, config.launch))


async def _let_the_copy_finish(leader: Leader) -> None:
    """Gives the checkpoint of a stop a moment to reach the store."""
    if not (leader.report.outcome or leader.is_superseded):
        leader.copy.finish()
        while leader.copy.is_busy:
            await asyncio.sleep(0.05)


async def _withdraw_key(
    config: LauncherConfig, key: RunKey, leader: Leader, executor: SerialExecutor, absent: set[int]
) -> None:
    """Takes the key from the folder, once followers have had time to hear an outcome that is not there."""
    is_stored = await executor.run(config.run_dir.read_result, config.identity) is not None
    if leader.report.outcome and not is_stored and await executor.run(key.is_posted, config):
        deadline = time.monotonic() + LINGER_SECONDS
        while absent and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
    await executor.run(key.remove, config, with_others=is_stored)  # a refused launch leaves all else alone


async def _exit_if_the_volume_hangs(config: LauncherConfig, executor: SerialExecutor) -> None:
    """Otherwise keep-alives would go on and no decision would be made, so the gang would idle for ever."""
    timeout = max(config.recovery.stall_seconds, MIN_VOLUME_TIMEOUT_SECONDS)
    await executor.wait_until_stuck(timeout)
    raise TimeoutError(f"{config.run_dir} has not answered in {timeout} s; check its mount on {config.node}")
