"""Show other processes that the downloads which they wait for are alive."""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

import anyio

from ..._core import sizes
from ..._core.contexts import asynccontextmanager
from ..._core.tasks import TaskGroup

if TYPE_CHECKING:
    from ..download.locking import DownloadLock


class Heartbeat:
    """Beats for the locks that one run holds. It needs the loop, so it stops when the downloads do."""

    def __init__(self) -> None:
        self.locks: set[DownloadLock] = set()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with TaskGroup() as group:
            group.start_soon(self._run)
            try:
                yield
            finally:
                group.cancel()

    async def _run(self) -> None:
        while True:
            await anyio.sleep(sizes.HOLDER_TIMEOUT / 10)
            for lock in list(self.locks):
                await lock.beat()
