"""A proxy in front of an S3 server on loopback, which fails the requests that a test picks."""

import threading
from collections import defaultdict, deque
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote

from .cloud_servers import request

DROP = "the request never arrives"
LOSE = "the store acts, and its reply is lost"
CUT = "half of the reply's body arrives"
GATEWAY = "the store acts, and the reply is a 504"
_CODES = {403: "AccessDenied", 404: "NoSuchKey", 429: "TooManyRequests", 503: "SlowDown", 504: "GatewayTimeout"}


@dataclass
class Seen:
    kind: str
    key: str
    headers: dict


def _kind(method, query):
    if "uploadId" in query:
        return {"PUT": "part", "POST": "complete", "DELETE": "abort", "GET": "parts"}[method]
    if "uploads" in query:
        return "create" if method == "POST" else "uploads"
    if "delete" in query:
        return "delete"
    return "list" if "list-type" in query else method.lower()


class Proxy(ThreadingHTTPServer):
    """A fault is one of the constants above, a status, None, or a function of the request that returns one.

    The kinds of request are get, head, put, delete, list, create, part, complete, abort, uploads and probe.
    """

    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.port = upstream, self.server_address[1]
        self.seen = []
        self.otherwise = None  # the fault for what no script covers
        self._scripts = defaultdict(deque)

    def script(self, kind, *faults):
        self._scripts[kind] = deque(faults)

    def of(self, *kinds):
        return [each for each in self.seen if each.kind in kinds]

    def fault_for(self, seen):
        self.seen.append(seen)
        try:
            fault = self._scripts[seen.kind].popleft()
        except IndexError:
            fault = self.otherwise
        return fault(seen) if callable(fault) else fault


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *args):
        pass

    def relay(self):
        self.close_connection = True
        size = int(self.headers.get("content-length", 0))
        if len(body := self.rfile.read(size)) < size:
            return
        path, _, query = self.path.partition("?")
        headers = {name.lower(): value for name, value in self.headers.items()}
        kind = "probe" if ".cleanstop-probe-" in path else _kind(self.command, parse_qs(query, keep_blank_values=True))
        fault = self.server.fault_for(Seen(kind, unquote(path[1:].partition("/")[2]), headers))
        if isinstance(fault, int):
            return self.refuse(fault)
        if fault == DROP:
            return
        status, fields, content = request(self.server.upstream, self.command, self.path, headers, body)
        if fault == GATEWAY:
            self.refuse(504)
        elif fault != LOSE:
            self.answer(status, fields, content, len(content) // 2 if fault == CUT else None)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def refuse(self, status):
        self.answer(status, [], f"<Error><Code>{_CODES[status]}</Code></Error>".encode())

    def answer(self, status, fields, content, end=None):
        self.send_response_only(status)
        fields = {"content-length": len(content)} | {name.lower(): value for name, value in fields}
        fields.pop("transfer-encoding", None)
        for name, value in (fields | {"connection": "close"}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content[:end])


@contextmanager
def proxying(upstream):
    with Proxy(upstream) as proxy:
        thread = threading.Thread(target=proxy.serve_forever, args=[0.01])
        thread.start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
            thread.join()
