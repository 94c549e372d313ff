"""One server that is both a web server and an S3 bucket, and tells a scene of each request."""

import base64
import hashlib
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote

MODIFIED = "Mon, 01 Jan 2024 00:00:00 GMT"
DAMAGE = b"~"  # in place of a file's third byte


def checksum(content):
    return base64.b64encode(hashlib.sha256(content).digest()).decode()


class Store(ThreadingHTTPServer):
    """`objects` holds the content under each key. `pause()` is called before the last byte of each reply."""

    request_queue_size = 128

    def __init__(self, pause):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.objects = {}
        self.pause = pause
        self.heard = []  # each request's target and headers
        self.moved_to = None  # the server to which it redirects all requests but a bucket's
        self.etag = '"1"'
        self.refusal = None  # 403 for every request, or 503 for each that moves a file's content
        self.damage = 0  # how many times each file is damaged on its way, down or up
        self.transfers = Counter()  # by method and key
        self.damaged = set()

    def carry(self, method, key, content):
        """A file's content as it arrives at the other end."""
        if not (self.damage and content):
            return content
        self.transfers[method, key] += 1
        if self.transfers[method, key] > self.damage:
            return content
        content = content[:2] + DAMAGE + content[3:]
        self.damaged.add(content)
        return content

    def server_bind(self):
        self.socket.bind(self.server_address)  # the base class also looks the host's name up
        self.server_port = self.socket.getsockname()[1]

    def answer(self, method, key, query, body):
        moves_content = method in ("GET", "PUT") and "list-type" not in query
        if self.refusal == 403 or (self.refusal and moves_content):
            return self.refusal, b"<Error><Code>Refused</Code></Error>"
        if method == "PUT":
            self.objects[key] = body
            return 200, b""
        if method == "DELETE":
            self.objects.pop(key, None)
            return 204, b""
        if "list-type" in query:
            return 200, self._listing(query.get("prefix", ""), query.get("delimiter"))
        if key in self.objects:
            return 200, self.objects[key]
        return 404, b"<Error><Code>NoSuchKey</Code></Error>"

    def _listing(self, prefix, delimiter):
        rows = {}
        for key, content in sorted(self.objects.copy().items()):
            if not key.startswith(prefix):
                continue
            folder, found, _ = key.removeprefix(prefix).partition("/")
            if delimiter and found:
                rows[folder] = f"<CommonPrefixes><Prefix>{prefix}{folder}/</Prefix></CommonPrefixes>"
            else:
                facts = f'<LastModified>2024-01-01T00:00:00Z</LastModified><ETag>"1"</ETag><Size>{len(content)}</Size>'
                rows[key] = f"<Contents><Key>{key}</Key>{facts}</Contents>"
        return f"<ListBucketResult>{''.join(rows.values())}</ListBucketResult>".encode()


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
        key = unquote(path).removeprefix("/bucket").removeprefix("/")
        size = int(self.headers.get("content-length", 0))
        body = self.rfile.read(size)
        if len(body) < size:
            raise ConnectionResetError
        self.server.heard.append(f"{self.path}\n{self.headers}")
        if self.server.moved_to and not path.startswith("/bucket"):
            self.send_response(307)
            self.send_header("Location", self.server.moved_to + path)
            self.send_header("Content-Length", "0")
            self.end_headers()
            return
        body = self.server.carry(self.command, key, body)
        stated = self.headers.get("x-amz-checksum-sha256") or self.headers.get("content-digest")
        if stated and checksum(body) not in stated:
            status, content = 400, b"<Error><Code>BadDigest</Code></Error>"
        elif self.command == "PUT" and "if-none-match" in self.headers and key in self.server.objects:
            status, content = 412, b"<Error><Code>PreconditionFailed</Code></Error>"
        else:
            fields = dict(parse_qsl(query, keep_blank_values=True))
            status, content = self.server.answer(self.command, key, fields, body)
        head = f"HTTP/1.1 {status} -\r\nContent-Length: {len(content)}\r\n"
        head += f"ETag: {self.server.etag}\r\nLast-Modified: {MODIFIED}\r\n"
        if self.command == "GET" and key in self.server.objects and status == 200:
            if not path.startswith("/bucket"):
                head += f"Repr-Digest: sha-256=:{checksum(content)}:\r\n"
            elif self.headers.get("x-amz-checksum-mode") == "ENABLED":
                head += f"x-amz-checksum-sha256: {checksum(content)}\r\n"
            content = self.server.carry(self.command, key, content)
        head += "\r\n"
        reply = head.encode() + (b"" if self.command == "HEAD" else content)
        self.wfile.write(reply[:-1])
        self.server.pause()
        self.wfile.write(reply[-1:])

    do_HEAD = do_PUT = do_DELETE = do_GET


@contextmanager
def serving(pause):
    with Store(pause) as store:
        thread = threading.Thread(target=store.serve_forever, args=[0.002])
        thread.start()
        try:
            yield store
        finally:
            store.shutdown()
            thread.join()
