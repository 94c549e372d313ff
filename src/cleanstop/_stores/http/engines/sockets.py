"""asyncio's own transports beneath httpcore.

httpcore's default goes through anyio's streams, which yield to the loop for each 16 KiB TLS record and register
the socket anew for each read. That costs more than all the rest of a download.
"""

from __future__ import annotations

import asyncio
import ipaddress
import socket
import ssl
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import anyio
import httpcore

from ...._core.cancel import stop_if_cancelled
from ...._core.tasks import TaskGroup, reraise
from .addresses import permitted_addresses

_HEAD_START = 0.25
_TURN = 3.0  # seconds for an address, where they are tried one after another
_BUFFER = 512 << 10


class Sockets(httpcore.AsyncNetworkBackend):
    """Has no time-outs of its own: ``min_rate`` watches over it. ``permits`` is as a ``Request`` has it."""

    def __init__(self, permits: Callable[[str], bool] | None = None) -> None:
        self._permits = permits

    async def connect_tcp(self, host: str, port: int, *unused: Any, **also_unused: Any) -> httpcore.AsyncNetworkStream:
        stream = _Stream()
        sockets: list[socket.socket] = []
        try:
            winner = await _first_to_connect(await _addresses(host, port, self._permits), sockets)
            await asyncio.get_running_loop().create_connection(lambda: stream, sock=winner)
            sockets.remove(winner)
        except BaseException as error:
            await stream.aclose()
            if isinstance(error, OSError):
                raise httpcore.ConnectError(str(error)) from error
            raise
        finally:
            if sockets:
                with anyio.CancelScope(shield=True):
                    await asyncio.sleep(0)  # in which the loop stops watching them
                for each in sockets:
                    each.close()
        return stream


class GuardedTrioSockets(httpcore.AsyncNetworkBackend):
    """httpcore's own sockets for trio, which are given addresses in place of a name."""

    def __init__(self, permits: Callable[[str], bool]) -> None:
        self._permits = permits

    async def connect_tcp(self, host: str, port: int, *unused: Any, **also_unused: Any) -> httpcore.AsyncNetworkStream:
        backend: Any = httpcore.TrioBackend()
        *others, last = [each[4][0] for each in await permitted_addresses(host, port, self._permits)]
        for address in others:
            with suppress(httpcore.ConnectError, httpcore.ConnectTimeout):
                return await backend.connect_tcp(address, port, _TURN)  # type: ignore[no-any-return]
        return await backend.connect_tcp(last, port)  # type: ignore[no-any-return]


async def _first_to_connect(found: list[Any], sockets: list[socket.socket]) -> socket.socket:
    """Race a host's addresses, adding each socket to ``sockets``. asyncio's own race loses them when cancelled."""
    loop = asyncio.get_running_loop()
    connected: list[socket.socket] = []
    errors: list[OSError] = []

    async def connect(family: int, address: Any, failed: anyio.Event) -> None:
        try:
            candidate = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
            sockets.append(candidate)
            candidate.setblocking(False)
            await loop.sock_connect(candidate, address)
        except OSError as error:
            errors.append(error)
            failed.set()
        else:
            connected.append(candidate)
            group.cancel()

    found[1:] = sorted(found[1:], key=lambda each: each[0] == found[0][0])  # the other IP version comes second
    async with TaskGroup() as group:
        for family, *_, address in found:
            failed = anyio.Event()
            group.start_soon(connect, family, address, failed)
            with anyio.move_on_after(_HEAD_START):
                await failed.wait()
    await stop_if_cancelled()
    if not connected:
        reraise(errors.pop())
    return connected[0]


async def _addresses(host: str, port: int, permits: Callable[[str], bool] | None) -> list[Any]:
    if permits is not None:
        return await permitted_addresses(host, port, permits)
    try:
        return [(socket.AF_INET6 if ipaddress.ip_address(host).version == 6 else socket.AF_INET, (host, port))]
    except ValueError:  # a name. Its look-up holds nothing of ours, so a cancellation need not wait for it.
        return list(await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM))


class _Stream(asyncio.Protocol, httpcore.AsyncNetworkStream):
    def __init__(self) -> None:
        self._transports: list[Any] = []  # the socket's, then each layer of TLS
        self._chunks: deque[bytes] = deque()
        self._size = 0
        self._ended = self._reading_paused = self._writing_paused = False
        self._error: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transports.append(transport)

    def data_received(self, data: bytes) -> None:
        self._chunks.append(bytes(data))
        self._size += len(data)
        if self._size > _BUFFER and not self._reading_paused:
            self._reading_paused = True
            self._transports[-1].pause_reading()
        self._wake()

    def connection_lost(self, error: Exception | None) -> None:
        self._ended = True
        self._error = error
        self._wake()

    def pause_writing(self) -> None:
        self._writing_paused = True

    def resume_writing(self) -> None:
        self._writing_paused = False
        self._wake()

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def _change(self) -> asyncio.Future[None]:
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        """May give more than ``max_bytes``: every reader parses a stream."""
        while not self._chunks and not self._ended:
            if self._reading_paused:
                self._reading_paused = False
                self._transports[-1].resume_reading()
            else:
                # A cancel scope passes over a task that is about to wake, as this one always is on a fast link.
                await stop_if_cancelled()
                if not self._chunks and not self._ended:
                    await self._change()
        if self._chunks:
            self._size -= len(self._chunks[0])
            return self._chunks.popleft()
        if self._error is not None:
            raise httpcore.ReadError(str(self._error)) from self._error
        return b""

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        if buffer and not self._ended and not self._transports[0].is_closing():
            self._transports[-1].write(buffer)
            while self._writing_paused and not self._ended:
                await self._change()
        elif buffer:
            raise httpcore.WriteError("the connection is closed")

    async def start_tls(
        self, ssl_context: ssl.SSLContext, server_hostname: str | None = None, timeout: float | None = None
    ) -> httpcore.AsyncNetworkStream:
        try:
            if (
                self._ended or self._chunks or self._transports[0].is_closing()
            ):  # never take plain bytes for secure ones
                raise ConnectionResetError("the other side closed, or spoke before the TLS handshake")
            loop = asyncio.get_running_loop()
            secure = await loop.start_tls(self._transports[-1], self, ssl_context, server_hostname=server_hostname)
        except BaseException as error:
            await self.aclose()
            if isinstance(error, OSError):
                raise httpcore.ConnectError(str(error)) from error
            raise
        self._transports.append(secure)
        return self

    async def aclose(self) -> None:
        """The socket closes in the loop's next turn."""
        self._ended = True
        self._chunks.clear()
        while self._transports:
            transport = self._transports.pop(0)
            if transport is not None:
                transport.abort()
        self._wake()

    def get_extra_info(self, info: str) -> Any:
        if info == "is_readable":  # of an idle connection: it is of no more use
            return bool(self._chunks or self._ended)
        return self._transports[-1].get_extra_info(info) if self._transports else None
