"""What the transfers of one run share."""

from __future__ import annotations

from collections.abc import Callable

import anyio

from .._core.tasks import call_hook
from .._policies.limiter import RateLimiter
from .._stores.base import Store
from .._stores.places import Places
from .._stores.streams import StreamStore
from .options import Options
from .report import Event
from .source import Source


class Context:
    """``abort`` ends the run with an error that is no file's fault."""

    def __init__(self, options: Options, abort: Callable[[Exception], None]) -> None:
        self.options = options
        self.settings = options.retry_settings()
        self.places = Places(options.client, options.engine)
        self.spare_connections = max(7, options.concurrency)  # for segments="auto"
        rate = int(options.max_rate or 0)
        self.limiter = RateLimiter(rate, burst=rate / 10) if rate else None
        self._abort = abort

    def store(self, source: Source, location: str, name: str) -> Store:
        if source._stream is not None:
            return StreamStore(source.url, source._stream[0], resumable=source._stream[1])
        secrets = [headers for headers in (self.options.headers, source.headers) if headers]
        return self.places.store(location, name, source.url, secrets)

    async def emit(self, event: Event) -> None:
        if self.options.on_event is not None:
            try:
                await call_hook(self.options.on_event, event)
            except Exception as error:
                self._abort(error)
                await anyio.lowlevel.checkpoint()
