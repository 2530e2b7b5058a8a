"""The port of a generation's store: a launcher finds a free one, and rank 0 binds it a moment later."""

import random
import socket
import time

# Below the range that the kernel gives to outgoing connections. One of those could take the port first,
# and a rank that dials it before rank 0 listens could connect to itself.
PORTS = range(20_000, 29_000)
POLLING_SECONDS = 10


def free_port() -> int:
    for port in random.SystemRandom().sample(PORTS, 100):
        try:
            socket.create_server(("", port)).close()
        except OSError:
            continue
        return port
    raise OSError(f"no port from {PORTS.start} to {PORTS.stop} is free")


def wait_for_listener(host: str, port: int) -> None:
    """Returns as soon as the port is open, or after a few seconds: it only saves the caller's own retries."""
    began = time.monotonic()
    while (waited := time.monotonic() - began) < POLLING_SECONDS:
        try:
            socket.create_connection((host, port), POLLING_SECONDS).close()
        except OSError:
            time.sleep(0.005 + waited / 10)
        else:
            return
