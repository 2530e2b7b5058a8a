"""How an agent finds its leader and makes sure of it, or learns from the volume that it need not."""

import asyncio
import random
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count

import aiohttp
from yarl import URL

from kubetron_trainer.launcher.config import LauncherConfig
from kubetron_trainer.launcher.connection import PeerConnection
from kubetron_trainer.launcher.handshake import authenticate_leader
from kubetron_trainer.launcher.protocol import JOIN_PATH, TO_AGENT, Dismiss, End, ToAgent
from kubetron_trainer.launcher.run_key import RunKey
from kubetron_trainer.launcher.stale_pods import Roster, check_ended_or_replaced
from kubetron_trainer.launcher.tasks import in_thread

RETRY_SECONDS = 0.1
ATTEMPTS_PER_SECOND = 1000  # that a whole gang makes, to spare its resolver and its leader
CONNECT_SECONDS = (1, 1, 1, 5)  # mostly short, since the address of a dead pod does not even refuse
HANDSHAKE_SECONDS = 30
VOLUME_SECONDS = 2
CLOSE_SECONDS = 0.1  # the leader may be dead


@dataclass(frozen=True)
class ProvenLeader:
    """A leader that has proved the run's key: the connection to it, its address and that key."""

    connection: PeerConnection[ToAgent]
    address: str
    key: RunKey


class LeaderDiscovery:
    """An agent's attempts to connect, by the leader's name and by its address in the roster in turn."""

    def __init__(self, config: LauncherConfig, key: RunKey | None) -> None:
        self._config, self._key = config, key
        self._attempts = count()
        self._roster_address: str | None = None
        self._volume_read = in_thread(self._read_volume)

    async def reason_to_exit(self, leaderless_since: float | None) -> End | Dismiss | None:
        """Why not to connect again: the run has ended, the pod is replaced, or no leader has come.

        A pod that is cut off from the volume too gives up once the operator would have.
        """
        timeout = max(self._config.recovery.gang_seconds, self._config.recovery.node_loss_seconds)
        if leaderless_since is not None and time.monotonic() - leaderless_since > timeout:
            return Dismiss(reason=f"pod 0 has not answered for {timeout} s", is_final=True)
        if self._volume_read.done():
            self._volume_read = in_thread(self._read_volume)
        done, _ = await asyncio.wait([asyncio.wrap_future(self._volume_read)], timeout=VOLUME_SECONDS)
        return self._volume_read.result() if done else None

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[ProvenLeader]:
        """Connects, and has the peer prove the key. A new session each time resolves the name again."""
        config, (turn, is_by_address) = self._config, divmod(next(self._attempts), 2)
        host = self._roster_address if is_by_address and self._roster_address else config.leader_host
        url = URL.build(scheme="http", host=host, port=config.leader_port, path=JOIN_PATH)
        connect_seconds = CONNECT_SECONDS[0 if is_by_address else turn % len(CONNECT_SECONDS)]
        timeout = aiohttp.ClientTimeout(total=HANDSHAKE_SECONDS, connect=connect_seconds)
        async with aiohttp.ClientSession(timeout=timeout) as session:
            socket = await session.ws_connect(url)
            try:
                address = socket.get_extra_info("peername", [host])[0]
                async with asyncio.timeout(config.keep_alive_timeout):
                    key = await authenticate_leader(socket, self._find_key)
                with PeerConnection(socket, TO_AGENT, config.keep_alive_timeout) as connection:
                    yield ProvenLeader(connection, address, key)
            finally:
                with suppress(TimeoutError):
                    await asyncio.wait_for(socket.close(), CLOSE_SECONDS)

    async def back_off(self) -> None:
        mean = RETRY_SECONDS + self._config.agent_count / ATTEMPTS_PER_SECOND
        await asyncio.sleep(mean * random.uniform(0.5, 1.5))

    async def _find_key(self, key_id: str) -> RunKey:
        if self._key is None or self._key.id != key_id:
            self._key = await asyncio.wrap_future(in_thread(partial(RunKey.read, self._config, key_id)))
        return self._key

    def _read_volume(self) -> End | Dismiss | None:
        config = self._config
        roster = Roster.load(config.run_dir)
        if roster.identity == config.identity and config.index != 0:
            self._roster_address = roster.leader_address
        return check_ended_or_replaced(config, roster)
