"""A mock of the Hugging Face Hub on loopback, with a storage host at a second origin. huggingface_hub accepts it."""

import hashlib
import json
import os
import re
import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qs, quote, unquote, urlsplit

import pytest

_API = re.compile(r"/api/(\w+)s/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+)(?:/(.*))?)?")
_RESOLVE = re.compile(r"/(?:(dataset|space|kernel)s/)?([^/]+/[^/]+)/(resolve)/([^/]+)/(.*)")


class Seen(NamedTuple):
    kind: str  # "revision", "tree", "resolve", "storage" or "other"
    method: str
    target: str
    headers: dict  # with lower-case names


@dataclass
class Reply:
    status: int = 200
    headers: dict = field(default_factory=dict)
    body: bytes = b""


@dataclass
class _Fault:
    kind: str
    match: str
    skip: int
    times: float
    reply: Reply | None = None
    cut: int | None = None
    hold: threading.Event | None = None
    corrupt: bool = False
    reached: threading.Event = field(default_factory=threading.Event)


class Blob:
    def __init__(self, data, lfs):
        self.data, self.sha256 = data, hashlib.sha256(data).hexdigest() if lfs else None
        in_git = f"version https://git-lfs.github.com/spec/v1\noid sha256:{self.sha256}\n".encode() if lfs else data
        self.oid = hashlib.sha1(b"blob %d\0" % len(in_git) + in_git).hexdigest()

    def entry(self, path):
        entry = {"type": "file", "path": path, "size": len(self.data), "oid": self.oid}
        return entry | (
            {"lfs": {"oid": self.sha256, "size": len(self.data), "pointerSize": 130}} if self.sha256 else {}
        )


@dataclass
class Repo:
    private: bool = False
    gated: bool = False
    refs: dict = field(default_factory=dict)
    commits: dict = field(default_factory=dict)


class MockHub:
    """`with MockHub() as hub`. `token` may read everything; `other_token` is valid, but has been granted nothing."""

    token, other_token = "hf_reader", "hf_stranger"

    def __init__(self, *, page_size=1000, lfs_from=1000, latency=0.0):
        self.page_size, self.lfs_from, self.latency = page_size, lfs_from, latency
        self.repos, self.renamed, self.requests = {}, {}, []
        self.pages_at = None  # the origin that Link headers name, if not the Hub's
        self._stored, self._faults, self._lock = {}, [], threading.Lock()
        self._limit = self._window = None
        self._servers = [_Server(self), _Server(self)]
        self.url, self.storage_url = (f"http://127.0.0.1:{server.server_port}" for server in self._servers)

    def __enter__(self):
        for server in self._servers:
            server.thread.start()
        return self

    def __exit__(self, *_):
        for fault in self._faults:
            if fault.hold:
                fault.hold.set()
        for server in self._servers:
            server.stop()

    def commit(self, repo_id, files, *, repo_type="model", revision="main", private=False, gated=False):
        """Point `revision` at a new commit with just these files, and return its hash. Large files go to LFS."""
        repo = self.repos.setdefault((repo_type, repo_id), Repo(private, gated))
        blobs = {path: Blob(data, len(data) >= self.lfs_from) for path, data in sorted(files.items())}
        self._stored |= {blob.sha256: blob for blob in blobs.values() if blob.sha256}
        commit = hashlib.sha1(repr((repo_id, len(repo.commits), [b.oid for b in blobs.values()])).encode()).hexdigest()
        repo.commits[commit], repo.refs[revision] = blobs, commit
        return commit

    def fail(self, kind, *, match="", skip=0, times=1, **how):
        """Spoil `times` requests of this `kind` whose target holds `match`, after `skip` good ones.

        `reply=Reply(...)` replaces the answer, and `corrupt=True` changes its last byte. `cut=N` closes the connection
        after N bytes of the body; with `hold=Event()`, it waits there and then goes on. Returns an event that is set
        once a request has got that far.
        """
        self._faults.append(fault := _Fault(kind, match, skip, times, **how))
        return fault.reached

    def limit(self, requests, seconds):
        """Allow so many requests to the Hub in each window, and answer 429 to the rest."""
        self._limit, self._window, self.refused = (requests, seconds), (0.0, 0), 0

    def seen(self, *kinds):
        return [request for request in self.requests if request.kind in kinds]

    def environment(self, home):
        """All the environment of a process that uses this Hub, and `home` as its HF_HOME."""
        kept = {name: value for name, value in os.environ.items() if not _is_setting(name)}
        ours = {"HF_HOME": str(home), "HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        return kept | ours | {"HF_ENDPOINT": self.url}

    def _answer(self, method, target, headers, at_storage):
        path, query = urlsplit(target)[2:4]
        route = _API.fullmatch(path) or _RESOLVE.fullmatch(path)
        kind = (route[3] or "revision") if route else "storage" if at_storage else "other"
        with self._lock:
            self.requests.append(Seen(kind, method, target, headers))
            fault = self._fault_for(kind, target)
            allowed, quota = (True, {}) if at_storage else self._spend()
        if fault and fault.reply:
            return fault.reply, fault
        if not allowed:
            reply = Reply(429)
        elif route:
            reply = self._repository(kind, route, parse_qs(query), target, headers)
        elif at_storage and (blob := self._stored.get(path[1:])):
            reply = _ranged(blob.data, f'"stored-{blob.oid}"', headers)
        else:
            reply = Reply(404)
        reply.headers |= quota
        return reply, fault

    def _fault_for(self, kind, target):
        for fault in self._faults:
            if fault.kind == kind and fault.match in target and fault.times:
                if not fault.skip:
                    fault.times -= 1
                    return fault
                fault.skip -= 1
        return None

    def _spend(self):
        if self._limit is None:
            return True, {}
        (most, seconds), now = self._limit, time.monotonic()
        ends, used = self._window if now < self._window[0] else (now + seconds, 0)
        self._window = ends, used + 1
        self.refused += used >= most
        state = f'"resolvers";r={max(most - used - 1, 0)};t={-int((now - ends) // 1)}'
        return used < most, {"RateLimit": state, "RateLimit-Policy": f'"fixed window";"resolvers";q={most};w={seconds}'}

    def _repository(self, kind, route, query, target, headers):
        repo_id, revision, path = route[2], unquote(route[4] or "main"), unquote(route[5] or "")
        if repo_id in self.renamed:
            return Reply(307, {"Location": target.replace(repo_id, self.renamed[repo_id], 1)})
        repo = self.repos.get((route[1] or "model", repo_id))
        token = headers.get("authorization", "").removeprefix("Bearer ")
        if token not in ("", self.token, self.other_token):
            return Reply(401, {"X-Error-Message": "Invalid credentials in Authorization header"})
        if repo is None or (repo.private and token != self.token):
            return _error(404, "RepoNotFound") if token else Reply(401, {"X-Error-Message": "Invalid username."})
        if repo.gated and token != self.token and kind == "resolve":
            return _error(403 if token else 401, "GatedRepo")
        if (commit := repo.refs.get(revision, revision)) not in repo.commits:
            return _error(404, "RevisionNotFound")
        blobs = repo.commits[commit]
        if kind == "revision":
            siblings = {} if "expand" in query else {"siblings": [{"rfilename": name} for name in blobs]}
            return _json({"id": repo_id, "sha": commit, "private": repo.private, **siblings})
        if kind == "tree":
            return self._tree(blobs, path, query, route[0])
        if (blob := blobs.get(path)) is None:
            reply = _error(404, "EntryNotFound")
        elif blob.sha256:
            location = f"{self.storage_url}/{blob.sha256}?signature=secret"
            linked = {"X-Linked-Etag": f'"{blob.sha256}"', "X-Linked-Size": len(blob.data)}
            reply = Reply(302, {"Location": location, **linked})
        else:
            reply = _ranged(blob.data, f'"{blob.oid}"', headers)
        reply.headers["X-Repo-Commit"] = commit
        return reply

    def _tree(self, blobs, folder, query, own_path):
        recursive = query.get("recursive", [""])[0].lower() in ("true", "1")
        prefix, entries = f"{folder}/" if folder else "", {}
        for path, blob in blobs.items():
            if path.startswith(prefix):
                parts = path[len(prefix) :].split("/")
                for depth in range(1, len(parts) if recursive else min(2, len(parts))):
                    entries[prefix + "/".join(parts[:depth])] = None
                if recursive or len(parts) == 1:
                    entries[path] = blob
        if folder and not entries:
            return _error(404, "EntryNotFound")
        start = int(query.get("cursor", [0])[0])
        page = list(entries.items())[start : (end := start + self.page_size)]
        directory = {"type": "directory", "size": 0, "oid": "0" * 40}
        reply = _json([blob.entry(path) if blob else {**directory, "path": path} for path, blob in page])
        if end < len(entries):
            link = f"{self.pages_at or self.url}{quote(own_path, '/%')}?recursive={recursive}&cursor={end}"
            reply.headers["Link"] = f'<{link}>; rel="next"'
        return reply


def _is_setting(name):
    return name.startswith(("HF_", "HUGGINGFACE_", "HUGGING_FACE_", "TRANSFORMERS_"))


def _json(document):
    return Reply(200, {"Content-Type": "application/json"}, json.dumps(document).encode())


def _error(status, code):
    return Reply(status, {"X-Error-Code": code, "X-Error-Message": code})


def _ranged(data, tag, headers):
    fields = {"ETag": tag, "Accept-Ranges": "bytes"}
    asked = re.fullmatch(r"bytes=(\d+)-(\d*)", headers.get("range", ""))
    if not asked or headers.get("if-range", tag) != tag:
        return Reply(200, fields, data)
    start, end = int(asked[1]), min(int(asked[2] or len(data)) + 1, len(data))
    if start >= len(data):
        return Reply(416, {"Content-Range": f"bytes */{len(data)}"})
    return Reply(206, fields | {"Content-Range": f"bytes {start}-{end - 1}/{len(data)}"}, memoryview(data)[start:end])


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError):
            super().handle()

    def do_GET(self):
        hub, headers = self.server.hub, {name.lower(): value for name, value in self.headers.items()}
        reply, fault = hub._answer(self.command, self.path, headers, self.server is hub._servers[1])
        if hub.latency:
            time.sleep(hub.latency)
        self.send_response_only(reply.status)
        for name, value in {"Content-Length": len(reply.body), **reply.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        body = memoryview(b"" if self.command == "HEAD" else reply.body)
        if fault:
            if fault.corrupt and body:
                body = bytes(body[:-1]) + bytes([body[-1] ^ 1])
            self.wfile.write(body[: fault.cut or 0])
            body = body[fault.cut or 0 :]
            fault.reached.set()
            if fault.hold:
                fault.hold.wait()
            elif fault.cut is not None:
                self.close_connection = True
                return
        if body:
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    daemon_threads = False
    request_queue_size = 256

    def __init__(self, hub):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.hub, self._open = hub, set()
        self.thread = threading.Thread(target=self.serve_forever, args=(0.005,))

    def server_bind(self):
        self.socket.bind(self.server_address)  # the base class also looks the host's name up
        self.server_port = self.socket.getsockname()[1]

    def process_request(self, request, address):
        self._open.add(request)
        super().process_request(request, address)

    def close_request(self, request):
        self._open.discard(request)
        super().close_request(request)

    def stop(self):
        self.shutdown()
        self.thread.join()
        for connection in list(self._open):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self.server_close()


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    """A running mock. This process's HF_* variables name it and an empty HF_HOME, and hold no token."""
    with MockHub() as mock:
        wanted = mock.environment(tmp_path_factory.mktemp("hf-home"))
        for name in filter(_is_setting, list(os.environ)):
            monkeypatch.delenv(name)
        for name in filter(_is_setting, wanted):
            monkeypatch.setenv(name, wanted[name])
        yield mock
