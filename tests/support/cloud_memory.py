"""A small store in memory, which takes uploads as S3, GCS and Azure do."""

import base64
import hashlib
import importlib
import re
import threading
from collections import defaultdict, deque
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote

LOSE, HANG = "the store acts, and its reply is lost", "no reply comes"
DAMAGE = "a byte of the request's body changes on its way"


class Store(ThreadingHTTPServer):
    """A fault is a status, a status and a body, or one of the constants above."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.objects, self.parts, self.begun = {}, {}, {}
        self.seen, self.faults = defaultdict(list), defaultdict(deque)
        self.over = threading.Event()
        self.heeds_conditions = True

    def options(self, scheme):
        endpoint = f"http://127.0.0.1:{self.server_port}"
        return {
            "s3": {"endpoint": endpoint, "region": "us-east-1", "access_key_id": "a", "secret_access_key": "b"},
            "gs": {"endpoint": endpoint, "skip_signature": True},
            "az": {"endpoint": endpoint, "account_name": "a", "account_key": "Yg=="},
        }[scheme]

    def act(self, kind, key, query, headers, body):
        metadata = {name: text for name, text in headers.items() if "-meta-" in name}
        upload_id = query.get("uploadId")
        if upload_id and upload_id not in self.begun:
            return 404, {}, "<Error><Code>NoSuchUpload</Code></Error>"
        if not matches(headers, body):
            return 400, {}, f"<Code>{'Md5Mismatch' if 'x-ms-version' in headers else 'BadDigest'}</Code>"
        if kind == "delete":
            self.objects.pop(key, None)
            return 204, {}, ""
        if kind == "head" and key in self.objects:
            return 200, self.objects[key][1] | {"content-length": len(self.objects[key][0])}, ""
        if kind == "head":
            return 404, {}, ""
        if kind == "create":
            self.begun[upload_id := f"id/{len(self.seen[kind])}+"] = metadata
            return 200, {}, f"<R><UploadId>{upload_id}</UploadId></R>"
        if kind == "part":
            self.parts[name := query.get("blockid") or upload_id + query["partNumber"]] = body
            return 200, {"etag": f'"{name}"'}, ""
        if kind == "abort":
            del self.begun[upload_id]
            return 204, {}, ""
        is_conditional = "if-none-match" in headers or "x-goog-if-generation-match" in headers
        if key in self.objects and is_conditional and self.heeds_conditions:
            return (409, {}, "<Code>BlobAlreadyExists</Code>") if "x-ms-version" in headers else (412, {}, "")
        if kind == "complete":
            body = b"".join(self.parts[name] for name in re.findall('<(?:Latest>|ETag>")([^<"]+)', body.decode()))
        self.objects[key] = body, self.begun.pop(upload_id, metadata)
        return 200, {}, "<CompleteMultipartUploadResult></CompleteMultipartUploadResult>"


def matches(headers, body):
    """Is the body as any checksum in the headers says?"""
    hashes = {
        "content-md5": lambda: hashlib.md5(body).digest(),
        "x-amz-checksum-sha256": lambda: hashlib.sha256(body).digest(),
        "x-goog-hash": lambda: importlib.import_module("anycrc").Model("CRC32C").calc(body).to_bytes(4),
    }
    stated = {name: headers[name].removeprefix("crc32c=") for name in hashes if name in headers}
    return all(base64.b64decode(text) == hashes[name]() for name, text in stated.items())


def kind_of(method, query):
    if "uploadId" in query:
        return {"PUT": "part", "POST": "complete", "DELETE": "abort"}[method]
    return {"block": "part", "blocklist": "complete"}.get(query.get("comp"), method.lower().replace("post", "create"))


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def answer(self):
        store, (path, _, query) = self.server, self.path.partition("?")
        headers = {name.lower(): text for name, text in self.headers.items()}
        body = self.rfile.read(int(headers.get("content-length", 0)))
        kind = kind_of(self.command, query := dict(parse_qsl(query, keep_blank_values=True)))
        seen_as = "probe" if ".cleanstop-probe-" in path else kind
        store.seen[seen_as].append(headers)
        fault = store.faults[seen_as].popleft() if store.faults[seen_as] else None
        if fault == DAMAGE:
            body, fault = bytes([body[0] ^ 1]) + body[1:], None
        if fault == HANG:
            store.over.wait()
            return
        if fault in (None, LOSE):
            status, fields, text = store.act(kind, unquote(path).split("/", 2)[2], query, headers, body)
        else:
            (status, text), fields = (fault, "") if isinstance(fault, int) else fault, {}
        if fault != LOSE:
            self.send_response(status)
            for name, value in ({"content-length": len(text)} | fields).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(text.encode())

    do_HEAD = do_PUT = do_POST = do_DELETE = answer


@contextmanager
def memory_store():
    with Store() as store:
        store.handle_error = lambda *_: None
        thread = threading.Thread(target=store.serve_forever, args=[0.005])
        thread.start()
        yield store
        store.over.set()
        store.shutdown()
        thread.join()
