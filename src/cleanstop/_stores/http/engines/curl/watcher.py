"""Wait for sockets in a thread, for loops that cannot watch them: Windows' Proactor has no ``add_reader``."""

from __future__ import annotations

import asyncio
import contextvars
import select
import selectors
import socket
from collections.abc import Callable
from contextlib import suppress

import anyio

from ....._core.threads import run_to_completion

_LONGEST_WAIT = 0.5  # so that a loop which cancels all its tasks can end


class ThreadWatcher:
    """Calls ``on_ready``, on the loop, whenever a socket in ``selector`` may be ready. The thread only waits."""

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
