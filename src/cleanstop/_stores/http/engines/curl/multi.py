"""libcurl's multi interface on an asyncio loop.

Headers and bodies go straight into lists, so no Python runs for each piece. The loop watches one selector that holds
all of libcurl's sockets, and each of its turns serves those that are ready, in rotation, for a few milliseconds.
"""

from __future__ import annotations

import asyncio
import contextvars
import select
import selectors
import socket
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import anyio
import pycurl

from ....._core.threads import run_to_completion

DONE = (pycurl.E_OK, "")

_END_OF_HEAD = (b"\r\n", b"\n")
_MAX_CHUNKS = 32  # of at most 16 KiB. With more than these unread, a transfer is paused.
_ROUNDS = 8  # over the ready sockets, before the loop gets its turn
_TURN_SECONDS = 0.005
_SPARE_CONNECTIONS = 64
_EVENTS = {
    pycurl.POLL_IN: selectors.EVENT_READ,
    pycurl.POLL_OUT: selectors.EVENT_WRITE,
    pycurl.POLL_INOUT: selectors.EVENT_READ | selectors.EVENT_WRITE,
}


class _SocketToCopy(socket.socket):
    """pycurl takes a duplicate, and drops this one without closing it."""

    def __del__(self) -> None:
        self.close()


class Transfer:
    """An easy handle, and what has come of its current request."""

    def __init__(self) -> None:
        self.lines: list[bytes] = []  # of the head
        self.chunks: list[bytes] = []
        self.outcome: tuple[int, str] | None = None  # libcurl's code and message, once it has ended
        self.waiter: asyncio.Future[None] | None = None
        self.paused = False
        self.sent = False
        self.refused = False  # libcurl chose an address that is not permitted
        self._permits: Callable[[str], bool] | None = None
        self.route: object = None  # what the handle is set up for
        self.headers: dict[str, str] | None = None
        self.easy = pycurl.Curl()
        self.easy.setopt(pycurl.HEADERFUNCTION, self.lines.append)
        self.easy.setopt(pycurl.WRITEFUNCTION, self.chunks.append)
        self.easy.setopt(pycurl.PREREQFUNCTION, self._before_request)

    def restrict(self, permits: Callable[[str], bool] | None) -> None:
        """Have the last word on each address, since libcurl reads a host by rules of its own."""
        self.refused = False
        if permits is not None and self._permits is None:
            self.easy.setopt(pycurl.OPENSOCKETFUNCTION, self._open_socket)
        self._permits = permits

    def _open_socket(self, purpose: int, address: Any) -> Any:
        if self._permits is not None and not self._permits(address.addr[0]):
            self.refused = True
            return pycurl.SOCKET_BAD
        try:
            return _SocketToCopy(address.family, address.socktype, address.protocol)
        except OSError:
            return pycurl.SOCKET_BAD

    def _before_request(self, *addresses: object) -> Any:
        self.lines.clear()  # a proxy's answer to CONNECT
        # When a reused connection closes with no reply, libcurl would repeat the request behind the policy's back.
        repeated = self.sent
        self.sent = True
        return pycurl.PREREQFUNC_ABORT if repeated else pycurl.PREREQFUNC_OK


class Multi:
    """Runs transfers over shared connections, and wakes each one's ``waiter`` when it has news."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._running: dict[pycurl.Curl, Transfer] = {}
        self._peak = 0
        self._soon: asyncio.Handle | None = None
        self._timer: asyncio.Handle | None = None
        self._due = 0.0
        self._watched: set[int] = set()
        self._ready: deque[int] = deque()  # sockets that the last turn had no time for
        self._selector = selectors.DefaultSelector()
        self._multi = pycurl.CurlMulti()
        self._multi.setopt(pycurl.M_SOCKETFUNCTION, self._watch)
        if sys.platform == "win32":  # select() takes 512 sockets, and a new connection may try two at once
            self._multi.setopt(pycurl.M_MAX_TOTAL_CONNECTIONS, 250)
        self._thread: ThreadWatcher | None = None
        try:
            self.loop.add_reader(self._selector, self._drive)  # type: ignore[arg-type, unused-ignore]
        except (NotImplementedError, ValueError, OSError):  # on Windows, neither the loop nor the selector can
            self._thread = ThreadWatcher(self._selector, self._drive)

    def run(self, transfer: Transfer) -> None:
        """Start a transfer, or resume a paused one."""
        if transfer.easy in self._running:
            transfer.paused = False
            transfer.easy.pause(pycurl.PAUSE_CONT)
        else:
            self._running[transfer.easy] = transfer
            self._multi.add_handle(transfer.easy)
            if len(self._running) > self._peak:
                self._peak = len(self._running)
                self._multi.setopt(pycurl.M_MAXCONNECTS, self._peak + _SPARE_CONNECTIONS)
        if self._soon is None:
            self._soon = self.loop.call_soon(self._drive)

    def discard(self, transfer: Transfer, reason: str = "it was closed") -> None:
        """Close a transfer's handle, and its connection if it has not ended."""
        if self._running.pop(transfer.easy, None) is not None:
            transfer.outcome = (pycurl.E_RECV_ERROR, reason)
            self._multi.remove_handle(transfer.easy)
            if transfer.waiter is not None and not transfer.waiter.done():
                transfer.waiter.set_result(None)
            if self._soon is None:  # another may have been waiting for a connection
                self._soon = self.loop.call_soon(self._drive)
        transfer.chunks.clear()
        transfer.easy.close()

    def _watch(self, what: int, socket: int, *unused: object) -> None:
        if socket in self._watched:
            self._watched.remove(socket)
            self._selector.unregister(socket)
        if what in _EVENTS:
            try:
                self._selector.register(socket, _EVENTS[what])
                self._watched.add(socket)
            except OSError as error:  # raised here, it would disable libcurl and leave every transfer waiting
                self.loop.call_soon(self._fail_all, str(error))
        if self._thread is not None:
            self._thread.refresh()

    def _drive(self) -> None:
        multi = self._multi
        running = self._running
        if self._soon is not None:
            self._soon.cancel()
            self._soon = None
        ready = self._ready
        end = time.perf_counter() + _TURN_SECONDS
        for _ in range(_ROUNDS):
            is_due = multi.timeout() == 0
            if is_due:
                multi.socket_action(pycurl.SOCKET_TIMEOUT, 0)
            try:
                if self._watched and not ready:
                    ready.extend([key.fd for key, _ in self._selector.select(0)])
            except OSError as error:  # on Windows, if Ctrl-C kept libcurl from telling us that it closed a socket
                self._fail_all(str(error))
                while self._watched:
                    self._selector.unregister(self._watched.pop())
                return
            if not ready and not is_due:
                break
            while ready:
                multi.socket_action(ready.popleft(), 0)
                if time.perf_counter() > end:
                    break
            for transfer in running.values():
                if len(transfer.chunks) >= _MAX_CHUNKS and not transfer.paused:
                    self._pause(transfer)
            if time.perf_counter() > end:
                break
        self._wake_waiters()
        self._set_timer()

    def _wake_waiters(self) -> None:
        """Those of the transfers that have ended, or have headers or bytes to read."""
        multi = self._multi
        running = self._running
        _, succeeded, failed = multi.info_read(len(running) + 1)
        for easy in succeeded:
            running[easy].outcome = DONE
        for easy, code, message in failed:
            running[easy].outcome = (code, message)
        for transfer in list(running.values()):
            if transfer.outcome is not None:
                del running[transfer.easy]
                multi.remove_handle(transfer.easy)
            elif not (transfer.chunks or (transfer.lines and transfer.lines[-1] in _END_OF_HEAD)):
                continue
            if transfer.waiter is not None and not transfer.waiter.done():
                transfer.waiter.set_result(None)

    def _set_timer(self) -> None:
        milliseconds = self._multi.timeout()  # negative if libcurl waits only for sockets
        if milliseconds >= 0:
            due = self.loop.time() + milliseconds / 1000
            if self._timer is None or due < self._due:
                if self._timer is not None:
                    self._timer.cancel()
                self._timer = self.loop.call_at(due, self._on_timer)
                self._due = due

    def _fail_all(self, reason: str) -> None:
        for transfer in list(self._running.values()):
            self.discard(transfer, reason)

    def _pause(self, transfer: Transfer) -> None:
        try:
            transfer.easy.pause(pycurl.PAUSE_RECV)
        except pycurl.error:  # it has just ended
            return
        transfer.paused = True

    def _on_timer(self) -> None:
        self._timer = None
        self._drive()

    async def aclose(self) -> None:
        """Close every connection."""
        try:
            self._fail_all("the run has ended")
        finally:
            for handle in (self._soon, self._timer):
                if handle is not None:
                    handle.cancel()
            self._multi.close()
            if self._thread is None:
                self.loop.remove_reader(self._selector)  # type: ignore[arg-type, unused-ignore]
            self._selector.close()
            if self._thread is not None:
                await self._thread.aclose()


_LONGEST_WAIT = 0.5  # so that a loop which cancels all its tasks can end


class ThreadWatcher:
    """Calls ``on_ready``, on the loop, whenever a socket in ``selector`` may be ready. The thread only waits.

    It is for loops that cannot watch sockets: Windows' Proactor has no ``add_reader``.
    """

    def __init__(self, selector: selectors.BaseSelector, on_ready: Callable[[], None]) -> None:
        self._selector = selector
        self._on_ready = on_ready
        self._waiting = self._closed = False
        self._bell = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)  # it talks to itself; a socketpair would block
        self._bell.setblocking(False)
        self._bell.bind(("127.0.0.1", 0))
        self._bell.connect(self._bell.getsockname())
        self._task = asyncio.get_running_loop().create_task(self._run(), context=contextvars.Context())

    def refresh(self) -> None:
        """End the current wait, since the selector has changed."""
        if self._waiting:
            self._waiting = False
            with suppress(OSError):  # then the wait runs out
                self._bell.send(b"\0")

    async def _run(self) -> None:
        while not self._closed:
            keys = self._selector.get_map().values()
            readers = [key.fd for key in keys if key.events & selectors.EVENT_READ]
            writers = [key.fd for key in keys if key.events & selectors.EVENT_WRITE]
            self._waiting = True
            await run_to_completion(self._wait, readers, writers)
            self._waiting = False
            asyncio.get_running_loop().call_soon(self._report)  # where the loop sees its errors
            await asyncio.sleep(0)

    def _report(self) -> None:
        if not self._closed:
            self._on_ready()

    def _wait(self, readers: list[int], writers: list[int]) -> None:
        with suppress(OSError):  # libcurl has closed one of them meanwhile, or the bell has not rung
            # Windows reports a failure to connect in the third list.
            select.select([self._bell.fileno(), *readers], writers, writers, _LONGEST_WAIT)
            self._bell.recv(64)

    async def aclose(self) -> None:
        self._closed = True
        self.refresh()
        with self._bell, anyio.CancelScope(shield=True):
            await asyncio.wait([self._task])
