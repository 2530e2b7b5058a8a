"""How long one real leader takes to form a generation of up to 2,048 simulated launchers, on loopback."""

import argparse
import asyncio
import logging
import multiprocessing
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import NamedTuple

import aiohttp
import psutil

from kubetron.planning.prepare import prepare_launch
from kubetron.recipe.launch import Owner
from kubetron.recipe.resolve import find_basis
from kubetron.report import REPORT_PATH, Cause, Fault, Report
from kubetron_trainer.launcher.config import LauncherConfig
from kubetron_trainer.launcher.connection import PeerConnection
from kubetron_trainer.launcher.handshake import authenticate_leader
from kubetron_trainer.launcher.leader.server import serve_leader
from kubetron_trainer.launcher.protocol import (
    JOIN_PATH,
    TO_AGENT,
    Abort,
    Done,
    Join,
    Rejoin,
    Start,
    ToAgent,
)
from kubetron_trainer.launcher.run_key import RunKey
from kubetron_trainer.open_files import allow_many_open_files

SPEC = {"preset": "llama3_8b", "recovery": {"maxRestarts": 1000}}


class Seconds(NamedTuple):
    first: float
    after_a_crash: float
    leaders_work: float
    """Its processor time in one restart, which other work on the machine changes least."""


class SimulatedAgents:
    """Agents with real connections, proofs and keep-alives, and no workers."""

    def __init__(self, config: LauncherConfig, key: RunKey, session: aiohttp.ClientSession) -> None:
        self._config, self._key, self._session = config, key, session
        self._connections: dict[int, PeerConnection[ToAgent]] = {}
        self._started: defaultdict[int, int] = defaultdict(int)
        self._formed: asyncio.Queue[int] = asyncio.Queue()

    async def next_generation(self) -> int:
        """Returns its number, once every agent has been told to start."""
        return await self._formed.get()

    def crash(self, index: int) -> None:
        self._connections[index].send(
            Done(fault=Fault(cause=Cause.WORKER_ERROR, message="simulated", rank=index))
        )

    async def report(self) -> Report:
        async with self._session.get(REPORT_PATH) as response:
            return Report.model_validate_json(await response.read())

    async def run_agent(self, index: int) -> None:
        config = self._config
        join = Join(
            identity=config.identity, index=index, node=f"node-{index}", pod_uid=f"pod-{index}", started=0
        )
        socket = await self._session.ws_connect(JOIN_PATH)
        await authenticate_leader(socket, self._find_key)
        with PeerConnection(socket, TO_AGENT, config.keep_alive_timeout) as connection:
            self._connections[index] = connection
            connection.send(join)
            async for message in connection:
                match message:
                    case Start(generation=number):
                        self._started[number] += 1
                        if self._started[number] == config.agent_count:
                            self._formed.put_nowait(number)
                    case Abort():
                        connection.send(Done())
                    case Rejoin():
                        connection.send(join)
        raise ConnectionError(f"agent {index} has lost the leader")

    async def _find_key(self, _: str) -> RunKey:
        return self._key


@asynccontextmanager
async def simulate_agents(config: LauncherConfig, key: RunKey, port: int) -> AsyncIterator[SimulatedAgents]:
    allow_many_open_files()
    async with (
        aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=aiohttp.TCPConnector(limit=0)) as session,
        asyncio.TaskGroup() as group,
    ):
        agents = SimulatedAgents(config, key, session)
        tasks = [group.create_task(agents.run_agent(index)) for index in range(config.agent_count)]
        yield agents
        for task in tasks:
            task.cancel()


def leader_config(folder: Path, agent_count: int) -> LauncherConfig:
    launch = prepare_launch(
        Owner(name="crowd", namespace="benchmark", uid="crowd"), SPEC, find_basis(SPEC, {})
    )
    return replace(
        LauncherConfig.standalone(launch, folder), agent_count=agent_count, is_pod=True, pod_uid="pod-0"
    )


def _lead(config: LauncherConfig, key: RunKey, pipe: Connection) -> None:
    async def serve() -> None:
        async with serve_leader(config, key) as (_, port):
            pipe.send(port)
            await asyncio.Event().wait()

    logging.disable()
    asyncio.run(serve())


async def _time(
    config: LauncherConfig, key: RunKey, port: int, leader: psutil.Process, restarts: int, idle_seconds: float
) -> Seconds:
    began = time.perf_counter()
    async with simulate_agents(config, key, port) as agents:
        await agents.next_generation()
        first, later = time.perf_counter() - began, []
        work = -sum(leader.cpu_times()[:2])
        for _ in range(restarts):
            began = time.perf_counter()
            agents.crash(config.agent_count - 1)
            await agents.next_generation()
            later.append(time.perf_counter() - began)
        work += sum(leader.cpu_times()[:2])
        await asyncio.sleep(idle_seconds)
        report = await agents.report()
    if (report.joined, report.restarts.count, report.absent) != (config.agent_count, restarts, []):
        raise SystemExit(f"the leader did not hold all {config.agent_count}: {report}")
    return Seconds(first, median(later), work / restarts)


def measure(agent_count: int, restarts: int, idle_seconds: float) -> Seconds:
    with tempfile.TemporaryDirectory() as folder:
        config, (ours, theirs) = leader_config(Path(folder), agent_count), multiprocessing.Pipe()
        key = RunKey.generate(config)
        leader = multiprocessing.get_context("fork").Process(target=_lead, args=(config, key, theirs))
        leader.start()
        try:
            port, process = ours.recv(), psutil.Process(leader.pid)
            return asyncio.run(_time(config, key, port, process, restarts, idle_seconds))
        finally:
            leader.kill()
            leader.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[128, 256, 512, 1024, 2048])
    parser.add_argument("--restarts", type=int, default=5)
    parser.add_argument("--hold", type=float, default=25, help="seconds that the largest gang must then idle")
    arguments = parser.parse_args()
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    print("launchers  first generation  after a crash  leader's CPU  for each launcher")
    for size in arguments.sizes:
        first, later, work = measure(
            size, arguments.restarts, arguments.hold * (size == max(arguments.sizes))
        )
        print(f"{size:9}  {first:14.2f} s  {later:11.2f} s  {work:10.2f} s  {work / size * 1e3:14.2f} ms")


if __name__ == "__main__":
    main()
