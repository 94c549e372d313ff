"""A run's connections through fsspec: lent to one task at a time, called in threads, and their errors made ours."""

from __future__ import annotations

import errno
import ftplib
import re
import socket
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from ..._core.errors import SourceError
from ..._core.redact import redact
from ..._core.threads import ThreadCall, run_io, run_to_completion
from ..._retry.classify import transient
from ..base import RestartDownload, TransientError
from .clients import Client, Location, client_for, server_of
from .logins import way_out

T = TypeVar("T")

_INVALID_NAME = 123  # Windows says this, not "no such file", of a path with a wildcard
_NETWORK_DOWN = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH)
# paramiko has no classes for these, and says "Socket is closed" with a bare OSError.
_BROKEN = re.compile(
    "(socket is|channel) closed|connection dropped|protocol banner|no existing session|session not active"
    "|unable to connect|eof during|transport shut down|timeout",
    re.IGNORECASE,
)


class Filesystems:
    def __init__(self, store_options: Mapping[str, Any] | None) -> None:
        self.options = dict(store_options or {})
        self.idle: dict[str, list[Client]] = {}  # by server and login

    async def aclose(self) -> None:
        def close() -> None:
            while self.idle:
                for client in self.idle.popitem()[1]:
                    client.close()

        if self.idle:
            await run_to_completion(close)


class Connection:
    """For one URL. It connects at the first ``call``; its owner must ``release`` it or ``aclose`` it."""

    def __init__(self, filesystems: Filesystems, url: str) -> None:
        self._filesystems = filesystems
        self._url = url
        self._location: Location | None = None
        self._client: Client | None = None

    async def call(self, fn: Callable[[Client, str], T]) -> T:
        """``fn(client, path)`` in a thread. Raises ``TransientError`` or ``SourceError``, with no secret in it."""
        if self._location is None:
            self._location = await run_io(Location, self._url, self._filesystems.options)
        idle = self._filesystems.idle.get(server_of(self._url)) if self._client is None else None
        if idle:
            self._client = idle.pop()
            try:
                return await self._call(fn, self._client, self._location)
            except TransientError:  # servers close idle connections, and that should cost no attempt
                await self.aclose()
        self._client = self._client or client_for(self._location)
        return await self._call(fn, self._client, self._location)

    async def _call(self, fn: Callable[[Client, str], T], client: Client, location: Location) -> T:
        def work() -> T:
            try:
                if client.fs is None:
                    client.connect(location)
                return fn(client, location.path)
            except RestartDownload:
                raise
            except Exception as error:
                failure = _as_ours(error, redact(self._url), location)
            raise failure  # with no link to the client's error, which may hold a password

        return await _InterruptibleCall(work, client).result()

    def release(self) -> None:
        """Let another file use it."""
        client = self._client
        self._client = None
        if client is not None:
            self._filesystems.idle.setdefault(server_of(self._url), []).append(client)

    async def aclose(self) -> None:
        client = self._client
        self._client = None
        if client is not None:
            await run_to_completion(client.close)


class _InterruptibleCall(ThreadCall[T]):
    """When cancelled it breaks the client's sockets, again and again since the thread may yet open one."""

    __slots__ = ("_client",)

    def __init__(self, fn: Callable[[], T], client: Client) -> None:
        self._client = client
        super().__init__(fn)

    async def stop(self) -> None:
        def interrupt() -> None:
            while not self.done:
                self._client.interrupt()
                time.sleep(0.005)

        interrupting = ThreadCall(interrupt, urgent=True)
        try:
            await super().stop()
        finally:
            await interrupting.stop()


def _as_ours(error: Exception, label: str, location: Location) -> Exception:
    said = location.without_secrets(str(error))
    cause = f"{type(error).__name__}: {said}".rstrip(":. ") if said else type(error).__name__
    if isinstance(error, FileNotFoundError) or getattr(error, "winerror", None) == _INVALID_NAME:
        return SourceError(f"{label} is not there. Check the path.", 404)
    if isinstance(error, IsADirectoryError):
        return SourceError(f"{label} is a folder. To fetch its files, end it with a slash.")
    if advice := way_out(error):
        return SourceError(f"{label} is on a server that has not proved who it is: {cause}. {advice}")
    if _may_pass(error):
        return TransientError(f"{label}: {cause}")
    status = 401 if _is_refused_login(error) else None
    return SourceError(f"{label} cannot be read: {cause}. Check the URL, the login and store_options.", status)


def _is_refused_login(error: Exception) -> bool:
    if isinstance(error, ftplib.error_perm):
        return str(error).startswith("530")
    return type(error).__module__.startswith("paramiko") and "authentication" in str(error).lower()


def _may_pass(error: Exception) -> bool:
    if isinstance(error, ConnectionError | TimeoutError | EOFError | socket.gaierror | ftplib.error_temp):
        return True
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno in _NETWORK_DOWN
    may_be_ssh = isinstance(error, OSError) or type(error).__module__.startswith("paramiko")
    return bool(may_be_ssh and _BROKEN.search(str(error))) or transient(error)
