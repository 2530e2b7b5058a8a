"""Bounds the time, bytes and open files that peers get of a launcher before they prove the run's key."""

import asyncio
from collections import defaultdict
from typing import cast

from aiohttp import web

MAX_BYTES = 2**13  # a request and a proof come to about 500
SPARE_CONNECTIONS = 256  # beyond one for each agent


class UnprovenPeers:
    """The connections to one port that have proved nothing, by the host that they come from."""

    def __init__(self, agent_count: int, seconds: float) -> None:
        self.seconds = seconds
        self._room = agent_count + SPARE_CONNECTIONS
        self._by_host: defaultdict[str, set[UnprovenConnection]] = defaultdict(set)

    def add(self, connection: "UnprovenConnection") -> None:
        """When full, drops the oldest of the host that has most, so that a flood keeps no agent out."""
        self._by_host[connection.host].add(connection)
        self._room -= 1
        if self._room < 0:
            most = max(self._by_host.values(), key=len)
            min(most, key=lambda each: each.deadline.when()).drop()

    def discard(self, connection: "UnprovenConnection") -> None:
        connection.deadline.cancel()
        if connection in self._by_host[connection.host]:
            self._by_host[connection.host].remove(connection)
            self._room += 1
        if not self._by_host[connection.host]:
            del self._by_host[connection.host]


class UnprovenConnection(asyncio.Protocol):
    """The protocol that stands before aiohttp's until `lift_limits`, and drops a peer that passes a limit."""

    def __init__(self, peers: UnprovenPeers, handler: asyncio.Protocol) -> None:
        self._peers, self._handler = peers, handler
        self._received = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.host: str = (transport.get_extra_info("peername") or [""])[0]
        self.deadline = asyncio.get_running_loop().call_later(self._peers.seconds, self.drop)
        self._handler.connection_made(transport)
        self._peers.add(self)

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        if self._received > MAX_BYTES:
            self.drop()
        else:
            self._handler.data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._peers.discard(self)
        self._handler.connection_lost(exc)

    def drop(self) -> None:
        self._peers.discard(self)
        self._transport.abort()

    def hand_over(self) -> None:
        self._peers.discard(self)
        self._transport.set_protocol(self._handler)


def lift_limits(request: web.Request) -> None:
    """Frees the connection of a peer that has proved the key."""
    if request.transport:
        cast(UnprovenConnection, request.transport.get_protocol()).hand_over()
