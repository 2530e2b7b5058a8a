"""The operator as a process of the test's own, which reaches the API server through a recording proxy."""

import json
import os
import select
import socket
import socketserver
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from tempfile import NamedTemporaryFile

# A silent watch is given up after 70 s, which a test need not sit through.
IMPATIENT = """
from kubetron.controller import __main__
from kubetron.controller.kube import reflector
reflector.WATCH_SECONDS = reflector.GRACE_SECONDS = 3
__main__.main()
"""


class RecordingProxy(socketserver.ThreadingTCPServer):
    """Passes plain HTTP on, and notes the first line of each request."""

    daemon_threads = True

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream_port, self.requests, self.watches, self.swallowed = upstream_port, [], set(), set()

    def swallow_watches(self):
        """Those that are open stay so, and carry nothing more."""
        self.swallowed |= self.watches


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        proxy = self.server
        with socket.create_connection(("127.0.0.1", proxy.upstream_port)) as upstream, suppress(OSError):
            while True:
                source = select.select([self.request, upstream], [], [])[0][0]
                if not (data := source.recv(2**16)):
                    return
                if source is self.request:
                    self._note(data.partition(b"\r\n")[0].decode(errors="replace"))
                    upstream.sendall(data)
                elif self not in proxy.swallowed:
                    self.request.sendall(data)

    def _note(self, line):
        if line.endswith("HTTP/1.1"):
            self.server.requests.append(line)
            if "watch=true" in line:
                self.server.watches.add(self)


@contextmanager
def local_operator(*flags):
    """Gives its process and its proxy."""
    with plain_api_server() as port, RecordingProxy(port) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        server = f"http://127.0.0.1:{proxy.server_address[1]}"
        try:
            with python_against(server, "-c", IMPATIENT, "--health=", *flags) as process:
                yield process, proxy
        finally:
            proxy.shutdown()


@contextmanager
def plain_api_server():
    """Gives the port at which the API server answers in plain HTTP."""
    with _process("kubectl", "proxy", "--port=0", stdout=subprocess.PIPE) as proxy:
        yield int(proxy.stdout.readline().rpartition(b":")[2])


@contextmanager
def python_against(server, *words):
    """Gives a process of Python whose kubeconfig names that server."""
    with NamedTemporaryFile("w") as kubeconfig:
        json.dump(_kubeconfig(server), kubeconfig)
        kubeconfig.flush()
        with _process(sys.executable, *words, env=os.environ | {"KUBECONFIG": kubeconfig.name}) as process:
            yield process


@contextmanager
def _process(*words, **options):
    with subprocess.Popen(words, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def _kubeconfig(server):
    return {
        "current-context": "proxy",
        "contexts": [{"name": "proxy", "context": {"cluster": "proxy", "user": "proxy"}}],
        "clusters": [{"name": "proxy", "cluster": {"server": server}}],
        "users": [{"name": "proxy", "user": {"token": "unused"}}],
    }
