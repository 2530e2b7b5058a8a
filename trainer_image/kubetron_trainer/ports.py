"""A port for a generation's store, which rank 0 binds a moment later."""

import random
import socket

# Below the range that the kernel gives to outgoing connections. One of those could take the port first,
# and a rank that dials it before rank 0 listens could connect to itself.
PORTS = range(20_000, 29_000)


def free_port() -> int:
    for port in random.SystemRandom().sample(PORTS, 100):
        try:
            socket.create_server(("", port)).close()
        except OSError:
            continue
        return port
    raise OSError(f"no port from {PORTS.start} to {PORTS.stop} is free")
