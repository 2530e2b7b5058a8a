"""How an agent and the leader prove the run's key to each other, before either heeds a message.

The leader sends a `Challenge`, the agent its `AgentProof`, and the leader its `LeaderProof`. A proof signs
its sender's role, so it cannot be sent back; a nonce of each side, so it cannot be replayed; and the
leader's address as that side sees it, so it cannot be relayed from another port or host.
"""

import hmac
import secrets
from collections.abc import Awaitable, Callable
from ipaddress import IPv6Address, ip_address
from typing import Annotated

from aiohttp import ClientWebSocketResponse, WSMsgType, web
from pydantic import Field, ValidationError

from kubetron.report import Record
from kubetron_trainer.launcher.run_key import RunKey
from kubetron_trainer.signing import sign

type Hex = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
type AnyWebSocket = ClientWebSocketResponse | web.WebSocketResponse


class Challenge(Record):
    """The leader's first message, which names the key to prove."""

    key_id: Hex
    nonce: Hex


class AgentProof(Record):
    """An agent's answer, and its own challenge."""

    nonce: Hex
    proof: Hex


class LeaderProof(Record):
    """The leader's answer, which only a proven agent gets."""

    proof: Hex


class HandshakeError(ConnectionError):
    """The peer has not proved the run's key."""

    def __init__(self) -> None:
        super().__init__("what answers at its address does not share this run's key, or is a proxy")


async def authenticate_agent(socket: web.WebSocketResponse, key: RunKey) -> None:
    """The leader's side. Raises ConnectionError unless the peer has the key."""
    address = _address(socket, "sockname")
    challenge = Challenge(key_id=key.id, nonce=secrets.token_hex(32))
    await socket.send_str(challenge.model_dump_json())
    answer = await _receive(socket, AgentProof)
    exchange = f"{challenge.nonce} {answer.nonce} {address}".encode()
    _verify(answer.proof, sign(key.secret, "agent", exchange))
    await socket.send_str(LeaderProof(proof=sign(key.secret, "leader", exchange).hex()).model_dump_json())


async def authenticate_leader(
    socket: ClientWebSocketResponse, find_key: Callable[[str], Awaitable[RunKey]]
) -> RunKey:
    """An agent's side. Returns the key that the peer has proved, or raises OSError."""
    address = _address(socket, "peername")
    challenge = await _receive(socket, Challenge)
    key, nonce = await find_key(challenge.key_id), secrets.token_hex(32)
    exchange = f"{challenge.nonce} {nonce} {address}".encode()
    answer = AgentProof(nonce=nonce, proof=sign(key.secret, "agent", exchange).hex())
    await socket.send_str(answer.model_dump_json())
    _verify((await _receive(socket, LeaderProof)).proof, sign(key.secret, "leader", exchange))
    return key


async def _receive[T: Record](socket: AnyWebSocket, kind: type[T]) -> T:
    frame = await socket.receive()
    if frame.type is not WSMsgType.TEXT:
        raise HandshakeError
    try:
        return kind.model_validate_json(frame.data)
    except ValidationError:
        raise HandshakeError from None


def _verify(proof: str, expected: bytes) -> None:
    if not hmac.compare_digest(proof, expected.hex()):
        raise HandshakeError


def _address(socket: AnyWebSocket, end: str) -> str:
    """One end of the connection, as both sides write it: a dual-stack listener sees IPv4 mapped to IPv6."""
    if not (found := socket.get_extra_info(end)):  # it has closed
        raise HandshakeError
    host = ip_address(found[0])
    if isinstance(host, IPv6Address):
        host = host.ipv4_mapped or host
    return f"{host.packed.hex()} {found[1]}"
