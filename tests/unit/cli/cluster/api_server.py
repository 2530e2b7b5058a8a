"""A stand-in for the API server, for the faults that a real one does not make on order."""

import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from tests.support.recipes import OWNER, resource

RECIPES = "/apis/kubetron.dev/v1alpha1/namespaces/team/trainingrecipes"
CORE = "/api/v1/namespaces/team"


@dataclass
class Answer:
    body: bytes = b""
    code: int = 200
    then: str = "end"
    """Or `cut`, or `hang`."""


def refusal(code, message="", **fields):
    return Answer(json.dumps({"kind": "Status", "message": message, **fields}).encode(), code)


GONE = refusal(404, "not found", details={"name": OWNER.name})


def body_of(run, uid=OWNER.uid):
    """Of a run in tests/unit/controller/runs.py."""
    known = run.resource
    metadata = {"name": OWNER.name, "namespace": OWNER.namespace, "uid": uid, "resourceVersion": "1"}
    metadata |= {"generation": known.generation, "creationTimestamp": known.created.isoformat()}
    return resource(known.spec) | {"metadata": metadata, "status": known.status.to_json()}


def kubeconfig(path, server, current="here", **namespaces):
    contexts = [
        {"name": name, "context": {"cluster": path.name, "namespace": namespace}}
        for name, namespace in namespaces.items()
    ]
    clusters = [{"name": path.name, "cluster": {"server": server}}]
    path.write_text(json.dumps({"current-context": current, "contexts": contexts, "clusters": clusters}))
    return path


@dataclass
class ApiServer:
    url: str = ""
    answers: dict = field(default_factory=dict)
    """By path, and `watch`. Each is given once and the last for ever. One may be a function of the query."""
    requests: list = field(default_factory=list)

    def answer(self, path, query):
        self.requests.append((path, query))
        waiting = self.answers.get(
            "watch" if "watch" in query else path, [Answer(b"404 page not found", 404)]
        )
        answer = waiting.pop(0) if len(waiting) > 1 else waiting[0]
        answer = answer(query) if callable(answer) else answer
        return answer if isinstance(answer, Answer) else Answer(json.dumps(answer).encode())


@contextmanager
def api_server():
    api, is_closing = ApiServer(), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            url = urlsplit(self.path)
            answer = api.answer(url.path, dict(parse_qsl(url.query)))
            self.send_response(answer.code)
            self.send_header("Transfer-Encoding", "chunked")
            self.send_header("Connection", "close")
            with suppress(OSError):
                self.end_headers()
                if answer.body:
                    self.wfile.write(b"%x\r\n%s\r\n" % (len(answer.body), answer.body))
                if answer.then == "end":
                    self.wfile.write(b"0\r\n\r\n")
            if answer.then == "hang":
                is_closing.wait()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        api.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield api
        finally:
            is_closing.set()
            server.shutdown()
