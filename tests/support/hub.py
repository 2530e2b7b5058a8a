"""As much of the Hugging Face hub as a download needs, on loopback."""

import json
import re
import time
from contextlib import contextmanager
from hashlib import sha1, sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread
from urllib.parse import unquote

NAME = "team/model"


class Hub(ThreadingHTTPServer):
    """It has one model, and one data set of the same name and files. With a `token`, they are gated."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.main, self.token, self.is_down = {}, None, None, False
        self.downloads, self.times = [], []
        self.busy, self.busy_for, self.busy_headers = 0, "", {}
        """So many more requests whose path holds `busy_for` are answered with 429, and those headers."""
        self.stalls, self.has_stalled, self.goes_on = False, Event(), Event()

    def push(self, folder):
        files = {
            str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()
        }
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
        hub.times.append(time.monotonic())
        if hub.is_down:  # and as careless with the token as a proxy might be
            return self.send_error(500, f"failed for {self.headers['Authorization']}")
        if hub.busy and hub.busy_for in path:
            hub.busy -= 1
            return self._send(429, b"", hub.busy_headers)
        is_listing, path = path.startswith("/api/"), re.sub(r"^(/api)?(/models|/datasets)?/", "", path)
        owner, model, action, revision, *file = [*map(unquote, path.split("/", 4)), "", "", ""]
        commit = hub.main if revision == "main" else revision
        if f"{owner}/{model}" != NAME:
            return self._refuse(401, "RepoNotFound")
        if commit not in hub.commits:
            return self._refuse(404, "RevisionNotFound")
        if action == "tree":
            return self._send_tree(hub.commits[commit])
        if is_listing:
            siblings = [{"rfilename": name} for name in hub.commits[commit]]
            return self._send(200, json.dumps({"id": NAME, "sha": commit, "siblings": siblings}).encode(), {})
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self._refuse(403 if self.headers["Authorization"] else 401, "GatedRepo")
        content = hub.commits[commit][file[0]]
        if self.command == "GET":
            hub.downloads.append(file[0])
        headers = {"X-Repo-Commit": commit, "ETag": f'"{sha256(content).hexdigest()}"'}
        if asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            return self._send(206, content[int(asked[1]) : int(asked[2]) + 1], headers)
        return self._send(200, content, headers, stalls=hub.stalls and file[0].endswith(".safetensors"))

    def do_HEAD(self):
        self.do_GET()

    def _send_tree(self, files):
        """In pages of two."""
        path, _, page = self.path.partition("?page=")
        start = int(page or 0)
        entries = [
            {"type": "file", "path": name, "size": len(content), "oid": sha1(content).hexdigest()}
            for name, content in list(files.items())[start : start + 2]
        ]
        following = f'<{self.server.url}{path.partition("?")[0]}?page={start + 2}>; rel="next"'
        self._send(200, json.dumps(entries).encode(), {"Link": following} if start + 2 < len(files) else {})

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
