"""A real S3 server on loopback, SeaweedFS, and a proxy before it that misbehaves on request."""

import json
import os
import re
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Lock, Thread
from urllib.parse import unquote
from uuid import uuid4

import pytest
from obstore.exceptions import BaseError
from obstore.store import S3Store

from tests.support.cluster import kubectl
from tests.support.ports import reserved_port
from tests.support.recipes import ROOT
from tests.support.waiting import wait_for

BUCKET = "tests"
KEYS = {"AWS_ACCESS_KEY_ID": "made-up-key-id", "AWS_SECRET_ACCESS_KEY": "made-up-secret-key"}
# Kubetron heeds the first for every cloud. The others would keep obstore on loopback even if it did not.
NO_METADATA_SERVER = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_METADATA_ENDPOINT": "http://127.0.0.1:1",
    "AZURE_MSI_ENDPOINT": "http://127.0.0.1:1",
    "GCE_METADATA_HOST": "127.0.0.1:1",
    "GCE_METADATA_IP": "127.0.0.1:1",
}


@contextmanager
def seaweedfs(folder):
    """Runs the server, with one bucket and one user, and gives its port."""
    weed = ROOT / ".tools" / "bin" / "weed"
    assert weed.exists(), "the S3 server is not installed; run hack/setup.sh store"
    key, secret = KEYS.values()
    user = {"name": "tests", "credentials": [{"accessKey": key, "secretKey": secret}], "actions": ["Admin"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    with ExitStack() as stack:
        ports = {
            f"{part}.port{kind}": stack.enter_context(reserved_port())
            for part in ("master", "volume", "filer", "s3")
            for kind in ("", ".grpc")
        }
        flags = [
            *("-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
            *("-master.raftHashicorp", "-master.electionTimeout=200ms", "-master.heartbeatInterval=100ms"),
            *("-master.volumeSizeLimitMB=1024", "-volume.max=40", "-volume.minFreeSpace=0"),
            *("-filer", "-s3", "-s3.port.iceberg=0", "-s3.config=users.json"),
            *(f"-{name}={port}" for name, port in ports.items()),
        ]
        log = stack.enter_context((folder / "log").open("w"))
        command = ["setpriv", "--pdeathsig=KILL", weed, "server", *flags]
        variables = os.environ | {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}  # a second volume waits for 15 s
        server = stack.enter_context(
            subprocess.Popen(command, cwd=folder, env=variables, stdout=log, stderr=log)
        )
        stack.callback(server.kill)

        def takes_an_object():
            with suppress(BaseError, FileNotFoundError):  # an administrator's first object makes its bucket
                return _bucket(ports["s3.port"], BUCKET).put("ready", b"yes")

        wait_for(takes_an_object, interval=0.1, describe=(folder / "log").read_text)
        wait_for(takes_an_object)  # the second waits until the master has been up for 15 s
        yield ports["s3.port"]


def _bucket(port, name, prefix=None):
    key, secret = KEYS.values()
    return S3Store(
        name,
        prefix=prefix,
        endpoint=f"http://127.0.0.1:{port}",
        access_key_id=key,
        secret_access_key=secret,
        client_options={"allow_http": True},
        retry_config={"max_retries": 0},
    )


class Proxy(ThreadingHTTPServer):
    """Passes requests on to the server. Its faults touch those whose `METHOD path` matches `only`."""

    request_queue_size = 128

    def __init__(self, port, address="127.0.0.1"):
        super().__init__((address, 0), _Relay)
        self.upstream, self.url, self.lock = port, f"http://{address}:{self.server_port}", Lock()
        self.requests = []
        """Each as `METHOD path`, and its range if it has one."""
        self.only = ""
        self.throttles = 0
        """So many more requests are answered with 503 SlowDown. `math.inf` is a store that is down."""
        self.cuts = 0
        """So many more lose their connection, half way through the answer."""
        self.delay = 0
        """The seconds that each waits first."""
        self.bytes_per_second = None
        """Of each connection, either way."""
        self.stalls, self.has_stalled, self.goes_on = False, Event(), Event()
        """With `stalls`, a request waits for `goes_on`, so that its sender can be killed in mid-copy."""

    def server_bind(self):
        """Without the reverse lookup of its own address."""
        self.socket.bind(self.server_address)
        self.server_port = self.socket.getsockname()[1]

    def handle_error(self, *_):
        """A client that was killed."""

    def takes(self, fault):
        with self.lock:
            left = getattr(self, fault)
            setattr(self, fault, max(0, left - 1))
        return left > 0


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        proxy, request = (
            self.server,
            f"{self.command} {unquote(self.path)} {self.headers['Range'] or ''}".strip(),
        )
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        proxy.requests.append(request)
        is_hit = re.search(proxy.only, request)
        if is_hit and proxy.stalls:
            proxy.has_stalled.set()
            proxy.goes_on.wait()
        if is_hit and proxy.takes("throttles"):
            refusal = b"<Error><Code>SlowDown</Code></Error>"
            return self._answer(503, [("Content-Length", len(refusal))], refusal)
        upstream = HTTPConnection("127.0.0.1", proxy.upstream)
        upstream.request(self.command, self.path, body, self.headers)  # with the Host that was signed
        answer = upstream.getresponse()
        content = answer.read()
        upstream.close()
        headers = [each for each in answer.getheaders() if each[0] != "Transfer-Encoding"]
        if answer.getheader("Content-Length") is None:
            headers.append(("Content-Length", len(content)))
        if is_hit:
            time.sleep(proxy.delay + (len(body) + len(content)) / (proxy.bytes_per_second or float("inf")))
        if is_hit and proxy.takes("cuts"):
            self.close_connection = True
            return self._answer(answer.status, headers, content[: len(content) // 2]) if content else None
        return self._answer(answer.status, headers, content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay  # noqa: N815

    def _answer(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


class StoreFolder:
    """A test's own folder of the bucket. The code under test goes through `proxy`; these methods do not."""

    def __init__(self, proxy, bucket=BUCKET):
        prefix = uuid4().hex[:12]
        self.url, self.proxy = f"s3://{bucket}/{prefix}", proxy
        self.variables = KEYS | NO_METADATA_SERVER | {"AWS_ENDPOINT_URL": proxy.url}
        self._objects = _bucket(proxy.upstream, bucket, prefix)

    def put(self, name, content):
        self._objects.put(name, content.encode() if isinstance(content, str) else content)
        return f"{self.url}/{name}"

    def put_folder(self, name, folder):
        for file in filter(lambda path: path.is_file(), folder.rglob("*")):
            self.put(f"{name}/{file.relative_to(folder)}", file)
        return f"{self.url}/{name}"

    def get(self, name):
        return bytes(self._objects.get(name).bytes())

    def delete(self, name):
        self._objects.delete(name)

    def names(self):
        return sorted(each["path"] for each in self._objects.list().collect())


@contextmanager
def store_folder(port, address="127.0.0.1", bucket=BUCKET):
    with Proxy(port, address) as proxy:
        Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield StoreFolder(proxy, bucket)
        finally:
            proxy.goes_on.set()
            proxy.shutdown()


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    with seaweedfs(tmp_path_factory.mktemp("s3")) as port:
        yield port


@pytest.fixture
def s3(s3_port, monkeypatch):
    """A `StoreFolder`, whose keys and address are in the environment."""
    with store_folder(s3_port) as folder:
        for name, value in folder.variables.items():
            monkeypatch.setenv(name, value)
        yield folder


@pytest.fixture
def cluster_s3(s3_port, namespace):
    """A `StoreFolder` that pods reach, with `settings` for a recipe's objectStore.

    The tests run in the network of the control plane's node, so the proxy listens on that node's address.
    """
    path = "jsonpath={.endpoints[0].addresses[0]}"
    address = kubectl("get", "endpointslice", "kubernetes", "--namespace", "default", "--output", path)
    keys = (f"--from-literal={name}={value}" for name, value in (KEYS | NO_METADATA_SERVER).items())
    namespace.kubectl("create", "secret", "generic", "s3", *keys)
    with store_folder(s3_port, address.stdout) as folder:
        folder.settings = {"secretName": "s3", "endpoint": folder.proxy.url}
        yield folder
