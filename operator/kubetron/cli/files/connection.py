"""Runs `transfer.py` in a pod, and talks to it as `kubectl exec` would."""

import io
import select
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from typing import Any

from websocket import ABNF, WebSocket, WebSocketException

from kubetron.cli.cluster.client import ClusterClient
from kubetron.cli.files.transfer import CHUNK_BYTES, SILENT_SECONDS, Peer, TransferError, describe
from kubetron.cli.options import UsageError
from kubetron.cli.views.status import printable
from kubetron.recipe.pod_contract import STORAGE_MOUNT

STDIN, STDOUT = 0, 1  # a frame's first byte. The others are standard error, and the exit's status


class ConnectionLostError(UsageError):
    """The pod, or the way to it, went in the middle of a request."""


def server_command(root: str) -> tuple[list[str], bytes]:
    """The command of the pod's end, and what it first reads. Proxies refuse a URL as long as that source."""
    source = files(__package__).joinpath("transfer.py").read_bytes()
    start = f"import sys; exec(sys.stdin.buffer.read({len(source)})); serve(sys.argv[1])"
    return ["python", "-I", "-S", "-X", "utf8", "-c", start, root], source


class ExecStream(io.RawIOBase):
    """The standard input and output of a command in a pod."""

    def __init__(self, socket: WebSocket) -> None:
        self._socket, self._unread = socket, bytearray()
        self.complaints = bytearray()

    def readable(self) -> bool:
        return True

    def writable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._unread:
            self._receive()
        size = min(len(buffer), len(self._unread))
        buffer[:size] = self._unread[:size]
        del self._unread[:size]
        return size

    def write(self, data: Any) -> int:
        while select.select([self._socket], [], [], 0)[0]:
            self._receive()
        if self._unread:  # the pod speaks out of turn only to refuse
            Peer(io.BufferedReader(self), io.BytesIO()).hear()
        with _as_connection_error():
            self._socket.send_binary(bytes([STDIN]) + data)
        return len(data)

    def _receive(self) -> None:
        with _as_connection_error():
            opcode, frame = self._socket.recv_data()
        if opcode == ABNF.OPCODE_CLOSE:
            raise ConnectionError("the pod has closed it")
        if frame[:1] == bytes([STDOUT]):
            self._unread += memoryview(frame)[1:]
        else:
            self.complaints += frame[1:].replace(b"\0", b"")


@contextmanager
def _as_connection_error() -> Iterator[None]:
    try:
        yield
    except (WebSocketException, OSError) as error:
        raise ConnectionError(describe(error)) from None


@contextmanager
def connect(client: ClusterClient, pod: str, container: str) -> Iterator[Peer]:
    """The pod's end, for the volume at /runs. What goes wrong on either end becomes a UsageError."""
    command, source = server_command(STORAGE_MOUNT)
    socket = client.execute(pod, container, command)
    socket.settimeout(SILENT_SECONDS)
    stream = ExecStream(socket)
    reader, writer = io.BufferedReader(stream, CHUNK_BYTES), io.BufferedWriter(stream, CHUNK_BYTES)
    try:
        writer.write(source)
        peer = Peer(reader, writer)
        peer.hear()
        yield peer
    except ConnectionError as error:
        said = " ".join(stream.complaints.decode(errors="replace").split())[-500:]
        raise ConnectionLostError(printable(f"lost the connection to pod {pod}: {said or error}")) from None
    except TransferError as error:
        raise UsageError(printable(str(error))) from None
    finally:
        stream.close()  # first, so that the writer does not try to send what it still has
        socket.shutdown()  # type: ignore[no-untyped-call]
