"""The thread that owns an engine's libcurl. The loop posts commands to it, and is woken once for many transfers.

It is no job of the pool, whose exit hook stops every job: the clean-up of those may still need the network.
"""

from __future__ import annotations

import atexit
import os
import socket
import threading
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

import anyio
import pycurl

from ....._core.cancel import in_loop, native_task
from ....._core.errors import describe
from ....._core.tasks import Changes, wait_out
from ....._core.threads import run_to_completion
from ....._core.turns import turns
from .multi import Multi
from .queue import CurlQueue
from .transfer import Transfer

T = TypeVar("T")

_LONGEST_CALL = 2.0


class CurlThread:
    """Making one blocks, and raises ``RuntimeError`` if no thread can start. The rest is for one event loop."""

    def __init__(self) -> None:
        self.in_libcurl = threading.Lock()
        self.is_gone = False  # it is closed, or this is a forked child, where the connections are the parent's
        self._commands: deque[tuple[Callable[[Multi, Any], None], object]] = deque()
        self._soon: Callable[..., object] | None = None  # from any thread
        self._later: Callable[..., object]  # from the loop's
        with ExitStack() as undo:
            self._button, self._bell = map(undo.enter_context, socket.socketpair())
            self._button.setblocking(False)
            self._bell.setblocking(False)
            multi = Multi(self._bell)
            undo.callback(multi.close)
            self._thread = threading.Thread(target=self._work, args=[multi], name="cleanstop-curl", daemon=True)
            self._thread.start()
            undo.pop_all()
        _open.add(self)

    def start(self, transfer: Transfer) -> None:
        if self._soon is None:
            task = native_task()
            if task is None:
                self._soon = self._later = anyio.lowlevel.current_token().native_token.run_sync_soon  # type: ignore[attr-defined]
            else:
                self._later = task.get_loop().call_soon
                self._soon = task.get_loop().call_soon_threadsafe
        self._post(Multi.start, transfer)

    def serve(self, queue: CurlQueue) -> None:
        """Only after some ``start``."""
        if self.is_gone:
            queue.is_stopped = True
        self._post(Multi.serve, queue)

    def resume(self, transfer: Transfer) -> None:
        self._post(Multi.resume, transfer)

    async def wait(self, transfer: Transfer, ready: Callable[[], object]) -> None:
        """Return soon if ``ready()``, or else when the thread may have news of ``transfer``."""
        if self.is_gone:
            transfer.outcome = transfer.outcome or (pycurl.E_RECV_ERROR, "the run has ended")
            return
        transfer.waiters += 1
        try:
            if ready():  # the thread may always be ahead, and other tasks must have their turn
                await anyio.lowlevel.checkpoint()
            else:
                await transfer.news.wait()
        finally:
            transfer.waiters -= 1

    def abandon(self, transfer: Transfer) -> None:
        """Have the thread end a transfer, and close its connection."""
        if transfer.outcome is None and not self.is_gone:
            self._commands.append((Multi.discard, transfer))
            self._ring()

    async def discard(self, transfer: Transfer) -> None:
        """``abandon``, and wait until that is done, through any cancellation."""
        self.abandon(transfer)
        if transfer.outcome is not None or not in_loop():  # a task that repeated Ctrl-C left behind is being collected
            return

        def has_ended() -> bool:
            return transfer.outcome is not None

        await wait_out(lambda: self.wait(transfer, has_ended), has_ended)

    async def aclose(self) -> None:
        """Close every connection, and end the thread."""
        if self.is_gone:
            return
        self.is_gone = True
        self._ring()
        try:
            if in_loop():
                await run_to_completion(self._thread.join)
        finally:
            if not self._thread.is_alive():
                self._button.close()
                self._bell.close()

    def _post(self, command: Callable[[Multi, T], None], subject: T) -> None:
        if not self.is_gone:
            self._commands.append((command, subject))
            if len(self._commands) == 1:  # one ring for all that this turn of the loop posts
                self._later(self._ring)

    def _ring(self) -> None:
        with suppress(OSError):  # it is full of rings, or closed
            self._button.send(b"\0")

    def _work(self, multi: Multi) -> None:
        # A forked child never frees this frame, so it cannot take leave of the parent's servers either.
        ready: list[int] = []
        while not self.is_gone:
            try:
                self._take_turn(multi, ready)
                ready = multi.wait()
            except Exception as error:  # nobody may be left waiting
                ready = []
                with self.in_libcurl:
                    multi.discard_all(describe(error))
        with self.in_libcurl:
            self._obey(multi)
            multi.close()
        self._announce(multi.news())
        _open.discard(self)

    def _take_turn(self, multi: Multi, ready: list[int]) -> None:
        turns.take()
        try:
            with self.in_libcurl:
                self._obey(multi)
                multi.drive(ready)
        finally:
            self._announce(multi.news())
            turns.end()

    def _obey(self, multi: Multi) -> None:
        while self._commands:
            command, subject = self._commands.popleft()
            command(multi, subject)

    def _announce(self, news: list[Changes]) -> None:
        if news and self._soon is not None:
            with suppress(RuntimeError):  # the loop has closed
                self._soon(_notify_all, news)


def _notify_all(news: list[Changes]) -> None:
    for each in news:
        each.notify()


_open: set[CurlThread] = set()
_halted: dict[int, list[CurlThread]] = {}  # by the thread that did it


def _halt() -> None:
    """Keep every thread out of libcurl. A fork would copy the locks of its TLS, and an exit frees that under it."""
    halted = _halted[threading.get_ident()] = []
    for each in list(_open):
        if each.in_libcurl.acquire(timeout=_LONGEST_CALL):
            halted.append(each)


def _go_on() -> None:
    for each in _halted.pop(threading.get_ident(), ()):
        each.in_libcurl.release()


def _forget() -> None:
    while _open:
        _open.pop().is_gone = True
    _halted.clear()


class _HaltWhenDropped:
    """Any exit hook may still transfer. ``atexit`` drops its arguments only when all of them have run."""

    def __del__(self) -> None:
        _halt()


atexit.register(id, _HaltWhenDropped())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_halt, after_in_parent=_go_on, after_in_child=_forget)
