"""A real HTTP server on loopback that fails as a test tells it to."""

import hashlib
import math
import ssl
import threading
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from email.utils import formatdate
from types import EllipsisType, MappingProxyType
from typing import Self
from urllib.parse import quote

import h11

from .._core.threads import run_to_completion
from ._connection import BAD_REQUEST, ClientConnection, Gone, Listener, send_reply
from ._faults import Fault, Request, ServedFile, Step, plan_reply, stores_file

# Clients trust a Last-Modified only when it is well before the reply's Date.
_FIRST_MODIFIED = 1_577_836_800  # 2020-01-01


class FlakyServer:
    """An HTTP/1.1 server on 127.0.0.1 that serves files with scripted faults, for tests.

    It runs in threads, inside `with` or `async with`, so any event loop, plain code or a subprocess
    can be its client. Leaving the block, even by cancellation, closes every socket and joins every
    thread.

    GET and HEAD serve files, with one Range and If-Range. PUT stores a file once its whole body has
    arrived. Other methods get 200.

    Args:
        files: The files to serve: each name with its content.
        ssl_context: A server-side context, to speak HTTPS.

    Attributes:
        requests: Every request so far, in order of arrival.
        stalled: Set when a reply stalls, and cleared by `release()`.
        idle: Set while `connections` is 0. The server sees a close a moment after the client makes
            it, so wait on this to check that a client left nothing open.

    Examples:
        ```python
        with FlakyServer({"a.csv": b"id,label"}) as server:
            server.script("a.csv", Fault(status=503), Fault(cut_after=3))
            await download(server.url("a.csv"), "a.csv")
        ```
    """

    def __init__(self, files: Mapping[str, bytes] | None = None, *, ssl_context: ssl.SSLContext | None = None) -> None:
        self.requests: list[Request] = []
        self.stalled = threading.Event()
        self.idle = threading.Event()
        self.idle.set()
        self._ssl_context = ssl_context
        self._lock = threading.Lock()
        self._files: dict[str, ServedFile] = {}
        self._versions: dict[tuple[str, str], int] = {}
        self._scripts: dict[str, deque[Step]] = {}
        self._always: dict[str, Step] = {}
        self._released = threading.Event()
        self._connections = 0
        self._listener: Listener | None = None
        self._port: int | None = None
        self._error: BaseException | None = None
        for name, content in (files or {}).items():
            self.put(name, content)

    @property
    def files(self) -> Mapping[str, bytes]:
        """A read-only snapshot of the current contents. Change them with `put`."""
        with self._lock:
            return MappingProxyType({name: file.content for name, file in self._files.items()})

    @property
    def connections(self) -> int:
        """How many connections are open now."""
        return self._connections

    def url(self, name: str = "") -> str:
        """Return the URL of a file, percent-encoded.

        Args:
            name: The file's name. It need not exist. Without one, this is the server's base URL.

        Raises:
            RuntimeError: The server has not been started.
        """
        if self._port is None:
            raise RuntimeError("FlakyServer has no URL until it starts; enter it with `with` or `async with`")
        return f"{'https' if self._ssl_context else 'http'}://127.0.0.1:{self._port}/{quote(name)}"

    def put(
        self,
        name: str,
        content: bytes,
        *,
        etag: str | EllipsisType | None = ...,
        modified: str | EllipsisType | None = ...,
        ranges: bool = True,
        if_range: bool = True,
        headers: Mapping[str, str | None] | None = None,
    ) -> None:
        """Add or replace a file. Replies already under way finish with the old content.

        Args:
            name: The path to serve it at, without a leading slash.
            content: Its bytes.
            etag: The ETag header as sent, or None for none. By default it is strong, and changes with the content.
            modified: The Last-Modified header as sent, or None for none. By default it is years ago, and changes with
                the content.
            ranges: If false, Range headers are ignored.
            if_range: If false, If-Range headers are ignored.
            headers: Sent with every reply that serves the file.
        """
        digest = hashlib.sha256(content).hexdigest()[:32]
        if etag is ...:
            etag = f'"{digest}"'
        with self._lock:
            if modified is ...:
                version = self._versions.setdefault((name, digest), len(self._versions))
                modified = formatdate(_FIRST_MODIFIED + version, usegmt=True)
            self._files[name] = ServedFile(bytes(content), etag, modified, ranges, if_range, dict(headers or {}))

    def script(self, name: str, *faults: Step) -> None:
        """Set the faults for the next requests for a file, one for each request. This replaces any earlier script.

        Args:
            name: The file's name.
            *faults: Each is a `Fault`, None for a normal reply, or a function from the `Request` to either. A function
                runs in a server thread before the file is looked up, so it may call `put`. If it raises, the
                connection closes and the error is raised again when the server's block ends.
        """
        with self._lock:
            self._scripts[name] = deque(map(_checked, faults))

    def always(self, name: str, fault: Step) -> None:
        """Set the fault for every request for a file that no script covers.

        Args:
            name: The file's name.
            fault: A `Fault` or a function, as for `script`. None restores normal replies.
        """
        with self._lock:
            self._always[name] = _checked(fault)

    def release(self) -> None:
        """Let every reply now under way pass its stall or delay. Later requests stall again."""
        with self._lock:
            self._released.set()
            self._released = threading.Event()
            self.stalled.clear()

    def __enter__(self) -> Self:
        self._refuse_if_running()
        self._listener = Listener(self._serve)
        self._port = self._listener.port
        return self

    def __exit__(self, *exc_info: object) -> None:
        listener = self._listener
        self._listener = None
        if listener is not None:
            listener.close()
        error = self._error
        self._error = None
        if error is not None:
            raise error

    async def __aenter__(self) -> Self:
        self._refuse_if_running()
        try:
            await run_to_completion(self.__enter__)
        except BaseException:  # a cancellation can arrive with the server already listening
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await run_to_completion(self.__exit__)

    def _refuse_if_running(self) -> None:
        if self._listener is not None:
            raise RuntimeError("this FlakyServer is already running; make another for a second block")

    def _serve(self, connection: ClientConnection) -> None:
        self._count(+1)
        try:
            connection.start(self._ssl_context)
            while self._exchange(connection):
                pass
        except h11.RemoteProtocolError:
            with suppress(Gone):
                connection.send(BAD_REQUEST)
        except Gone:
            pass
        except BaseException as error:  # pytest.fail() in a fault function is not an Exception
            self._error = self._error or error
        finally:
            connection.close()
            self._count(-1)

    def _count(self, change: int) -> None:
        with self._lock:
            self._connections += change
            if self._connections:
                self.idle.clear()
            else:
                self.idle.set()

    def _exchange(self, connection: ClientConnection) -> bool:
        """Answer one request, and return whether the connection stays open."""
        request = connection.read_head()
        # Taken now, so that a release() made just before the stall begins is not lost.
        released = self._released
        self.requests.append(request)
        connection.read_body(request)
        fault = self._next_fault(request)

        def stall() -> None:
            with self._lock:
                if not released.is_set():
                    self.stalled.set()
            connection.pause(math.inf, released)

        if stores_file(request, fault):
            self.put(request.name, request.body)
        reply = plan_reply(request, self._files.get(request.name), fault)
        if fault.delay == math.inf:
            stall()
        else:
            connection.pause(fault.delay, released)
        return not fault.drop and send_reply(connection, request, reply, fault, stall)

    def _next_fault(self, request: Request) -> Fault:
        with self._lock:
            script = self._scripts.get(request.name)
            step = script.popleft() if script else self._always.get(request.name)
        fault = step(request) if callable(step) else step
        if not isinstance(fault, Fault | None):
            raise TypeError(f"a fault function must return a Fault or None, not {fault!r}")
        return fault or Fault()


def _checked(step: Step) -> Step:
    if not (step is None or isinstance(step, Fault) or callable(step)):
        raise TypeError(f"a fault must be a Fault, None or a function of the request, not {step!r}")
    return step
