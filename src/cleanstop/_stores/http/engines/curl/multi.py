"""libcurl's multi interface: the transfers of one engine, over shared connections. Only its thread comes here."""

from __future__ import annotations

import select
import socket
import sys
import time
from contextlib import suppress

import pycurl

from ....._core.tasks import Changes
from .queue import CurlQueue
from .transfer import DONE, Handle, Transfer

_MAX_IDLE = 256  # handles, which hold buffers but no connection
_ROUNDS = 8  # over the ready sockets, before the loop hears of them
_TURN_SECONDS = 0.005
_SPARE_CONNECTIONS = 64
if sys.platform != "win32":
    _POLL_EVENTS = {
        pycurl.POLL_IN: select.POLLIN,
        pycurl.POLL_OUT: select.POLLOUT,
        pycurl.POLL_INOUT: select.POLLIN | select.POLLOUT,
    }


class _Sockets:
    """Those to wait for. libcurl changes them twice a request, which with ``selectors`` costs a system call each."""

    def __init__(self) -> None:
        self._wanted: dict[int, int] = {}

    def watch(self, what: int, fd: int, *unused: object) -> None:
        if what in (pycurl.POLL_IN, pycurl.POLL_OUT, pycurl.POLL_INOUT):
            self._wanted[fd] = what
        else:
            self._wanted.pop(fd, None)

    def ready(self, milliseconds: int) -> list[int]:
        """With a negative time, wait without end."""
        if sys.platform == "win32":
            readers = [fd for fd, what in self._wanted.items() if what & pycurl.POLL_IN]
            writers = [fd for fd, what in self._wanted.items() if what & pycurl.POLL_OUT]
            found = select.select(readers, writers, writers, None if milliseconds < 0 else milliseconds / 1000)
            return list(set().union(*found))
        else:
            poll = select.poll()
            for fd, what in self._wanted.items():
                poll.register(fd, _POLL_EVENTS[what])
            return [fd for fd, _ in poll.poll(milliseconds)]


class Multi:
    """A byte on ``bell`` ends a ``wait``."""

    def __init__(self, bell: socket.socket) -> None:
        self._bell = bell
        self._running: dict[pycurl.Curl, Transfer] = {}
        self._ended: list[Transfer] = []
        self._queues: set[CurlQueue] = set()
        self._idle: list[Handle] = []
        self._peak = 0
        self._sockets = _Sockets()
        self._sockets.watch(pycurl.POLL_IN, bell.fileno())
        self._multi = pycurl.CurlMulti()
        self._multi.setopt(pycurl.M_SOCKETFUNCTION, self._sockets.watch)
        if sys.platform == "win32":  # select() takes 512 sockets, and a new connection may try two at once
            self._multi.setopt(pycurl.M_MAX_TOTAL_CONNECTIONS, 250)

    def start(self, transfer: Transfer) -> None:
        try:
            # Only a GET leaves a handle fit for the next request.
            handle = self._idle.pop() if self._idle and transfer.request.method == "GET" else Handle()
            handle.set_up(transfer)
            self._multi.add_handle(handle.easy)
        except Exception as error:
            transfer.error = error
            return self._end(transfer, (pycurl.E_FAILED_INIT, ""))
        transfer.handle = handle
        self._running[handle.easy] = transfer
        if len(self._running) > self._peak:
            self._peak = len(self._running)
            self._multi.setopt(pycurl.M_MAXCONNECTS, self._peak + _SPARE_CONNECTIONS)

    def serve(self, queue: CurlQueue) -> None:
        """Start its transfers from now on, until it stops."""
        self._queues.add(queue)

    def resume(self, transfer: Transfer) -> None:
        if transfer.handle is not None:
            transfer.paused = False
            try:
                transfer.handle.easy.pause(pycurl.PAUSE_CONT)
            except pycurl.error:
                self.discard(transfer, "it could not be resumed")

    def discard(self, transfer: Transfer, reason: str = "it was closed") -> None:
        """End a transfer, and close its connection, unless it has ended."""
        if transfer.outcome is None:
            self._end(transfer, (pycurl.E_RECV_ERROR, reason))
            transfer.chunks.clear()

    def discard_all(self, reason: str) -> None:
        for queue in self._queues:
            queue.is_stopped = True
        for transfer in list(self._running.values()):
            self.discard(transfer, reason)

    def wait(self) -> list[int]:
        """Until libcurl has something to do, or the bell rings. Returns the sockets that are ready."""
        ready = self._sockets.ready(self._multi.timeout())
        if self._bell.fileno() in ready:
            ready.remove(self._bell.fileno())
            with suppress(BlockingIOError):
                self._bell.recv(4096)
        return ready

    def drive(self, ready: list[int]) -> None:
        """Serve the sockets for a few milliseconds, or until none is ready."""
        multi = self._multi
        bell = self._bell.fileno()
        end = time.perf_counter() + _TURN_SECONDS
        for _ in range(_ROUNDS):
            for fd in ready:
                if fd != bell:
                    multi.socket_action(fd, 0)
            if multi.timeout() == 0:
                multi.socket_action(pycurl.SOCKET_TIMEOUT, 0)
            self._collect()
            for queue in self._queues:
                while transfer := queue.next_to_send():
                    self.start(transfer)
            if self._ended or bell in ready or time.perf_counter() > end:
                break
            ready = self._sockets.ready(0)
            if not ready:
                break

    def news(self) -> list[Changes]:
        """What to notify, for the transfers and queues that have something that a task waits for."""
        sources: list[Transfer | CurlQueue] = [*self._ended, *self._running.values(), *self._queues]
        self._ended.clear()
        self._queues = {queue for queue in self._queues if not queue.is_stopped}
        return [each.news for each in sources if each.waiters and each.has_news()]

    def close(self) -> None:
        """Close every connection."""
        self.discard_all("the run has ended")
        while self._idle:
            self._idle.pop().easy.close()
        self._multi.close()

    def _collect(self) -> None:
        """End the transfers that libcurl has done with, and pause those that are ahead of their readers."""
        running = self._running
        _, succeeded, failed = self._multi.info_read(len(running) + 1)
        for easy in succeeded:
            self._end(running[easy], DONE)
        for easy, code, message in failed:
            self._end(running[easy], (code, message))
        for easy, transfer in running.items():
            if transfer.lines:
                transfer.on_progress()
            if transfer.is_ahead() and not transfer.paused:
                transfer.paused = True
                if transfer.is_ahead():  # else the reader has just been, and saw no pause to end
                    with suppress(pycurl.error):  # it has just ended
                        easy.pause(pycurl.PAUSE_RECV)
                else:
                    transfer.paused = False

    def _end(self, transfer: Transfer, outcome: tuple[int, str]) -> None:
        handle = transfer.handle
        transfer.handle = None
        status = 0
        try:
            if handle is None:  # it was interrupted before it could start
                return
            del self._running[handle.easy]
            if outcome == DONE:
                status = handle.easy.getinfo(pycurl.RESPONSE_CODE)
            if not transfer.sent:
                transfer.proxy_status = handle.easy.getinfo(pycurl.HTTP_CONNECTCODE)
            self._multi.remove_handle(handle.easy)
            if outcome == DONE and transfer.request.method == "GET" and len(self._idle) < _MAX_IDLE:
                self._idle.append(handle)
            else:
                handle.easy.close()
        finally:
            transfer.outcome = outcome
            transfer.on_end(status)
            self._ended.append(transfer)
