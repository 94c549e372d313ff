"""A store or a credential service on loopback, whose replies a test writes."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl, unquote

STORED = {"etag": '"1"', "last-modified": "Mon, 01 Jan 2024 00:00:00 GMT"}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError):
            super().handle()

    def log_message(self, *args):
        pass

    def do_GET(self):
        path, _, query = self.path.partition("?")
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        request = SimpleNamespace(
            method=self.command,
            path=unquote(path),
            query=dict(parse_qsl(query, keep_blank_values=True)),
            headers={name.lower(): value for name, value in self.headers.items()},
            form=dict(parse_qsl(body.decode("latin-1"))),
        )
        self.server.seen.append(request)
        reply = self.server.answer(request) or (200, "data", STORED)
        status, content, headers = (*reply, {})[:3]
        content = content.encode() if isinstance(content, str) else content
        self.send_response_only(status)
        for name, value in ({"content-length": len(content)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_HEAD = do_PUT = do_POST = do_GET


@contextmanager
def mock_store(tls=None):
    """Set ``answer`` to a function that gives (status, content[, headers]), or None for an object that holds "data"."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.seen, server.answer = [], lambda request: None
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        server.options = {
            "s3": {"endpoint": server.url, "access_key_id": "dummy", "secret_access_key": "dummy"},
            "gs": {"endpoint": server.url, "bearer_token": "dummy"},
            "az": {"endpoint": server.url, "account_name": "acct", "account_key": "ZHVtbXk="},
        }
        thread = threading.Thread(target=server.serve_forever, args=[0.005])
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


def error(status, code, headers=None):
    return status, f"<Error><Code>{code}</Code></Error>", headers or {}


def page(scheme, keys, following=None):
    """A page of a listing, of objects that hold "data". The keys are as they are written in XML."""
    if scheme == "az":
        facts = (
            f"<Last-Modified>{STORED['last-modified']}</Last-Modified><Etag>1</Etag><Content-Length>4</Content-Length>"
        )
        rows = "".join(f"<Blob><Name>{key}</Name><Properties>{facts}</Properties></Blob>" for key in keys)
        rest = f"<NextMarker>{following}</NextMarker>" if following else "<NextMarker/>"
        return 200, f"<EnumerationResults><Blobs>{rows}</Blobs>{rest}</EnumerationResults>"
    facts = "<LastModified>2024-01-01T00:00:00.123Z</LastModified><ETag>&quot;1&quot;</ETag><Size>4</Size>"
    rows = "".join(f"<Contents><Key>{key}</Key>{facts}</Contents>" for key in keys)
    rest = f"<NextContinuationToken>{following}</NextContinuationToken>" if following else ""
    return 200, f"<ListBucketResult>{rows}{rest}</ListBucketResult>"


def is_listing(request):
    return "list-type" in request.query or "comp" in request.query
