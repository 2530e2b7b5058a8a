import socket
from contextlib import contextmanager


@contextmanager
def reserved_port():
    """A port that the kernel gives to no other test meanwhile, and on which a server can still listen.

    A socket that is bound but does not listen refuses connections, and shares its port with a listener.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]
