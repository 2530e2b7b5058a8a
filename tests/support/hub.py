"""As much of the Hugging Face hub as a download needs, on loopback."""

import json
from contextlib import contextmanager
from hashlib import sha1, sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread

NAME = "team/model"


class Hub(ThreadingHTTPServer):
    """It has one model. With a `token`, that model is gated."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.main, self.token, self.is_down = {}, None, None, False
        self.downloads = []
        self.stalls, self.has_stalled, self.goes_on = False, Event(), Event()

    def push(self, folder):
        files = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.main = sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.commits[self.main] = files
        return self.main


@contextmanager
def serving():
    with Hub() as hub:
        Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.goes_on.set()
            hub.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        if hub.is_down:  # and as careless with the token as a proxy might be
            return self.send_error(500, f"failed for {self.headers['Authorization']}")
        is_listing = path.startswith("/api/models/")
        owner, model, _, revision, *file = [*path.removeprefix("/api/models").split("/")[1:], "", "", ""]
        commit = hub.main if revision == "main" else revision
        if f"{owner}/{model}" != NAME:
            return self._refuse(401, "RepoNotFound")
        if commit not in hub.commits:
            return self._refuse(404, "RevisionNotFound")
        if is_listing:
            siblings = [{"rfilename": name} for name in hub.commits[commit]]
            return self._send(200, json.dumps({"id": NAME, "sha": commit, "siblings": siblings}).encode(), {})
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self._refuse(403 if self.headers["Authorization"] else 401, "GatedRepo")
        content = hub.commits[commit][file[0]]
        if self.command == "GET":
            hub.downloads.append(file[0])
        headers = {"X-Repo-Commit": commit, "ETag": f'"{sha256(content).hexdigest()}"'}
        return self._send(200, content, headers, stalls=hub.stalls and file[0].endswith(".safetensors"))

    def do_HEAD(self):
        self.do_GET()

    def _refuse(self, status, code):
        self._send(status, b"", {"X-Error-Code": code})

    def _send(self, status, body, headers, stalls=False):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if stalls else body)
            if stalls:
                self.server.has_stalled.set()
                self.server.goes_on.wait()

    def log_message(self, *_):
        pass
