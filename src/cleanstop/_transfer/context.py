"""What the transfers of one run share."""

from __future__ import annotations

import math
from collections.abc import Callable

import anyio

from .._backends.base import Backend, TransientError
from .._backends.registry import BackendRegistry
from .._backends.stream import StreamBackend
from .._core.cancel import now
from .._core.tasks import call_hook
from .._guards.limiter import RateLimiter
from .._retry.backoff import RETRY_AFTER_LIMIT
from .._retry.schedule import skipped_waits
from .hook_errors import failing_on_stray_cancellation
from .options import Options
from .progress import ProgressTotals
from .report import Event
from .source import Source


class Context:
    """``abort`` ends the run with an error that is no file's fault."""

    def __init__(self, options: Options, abort: Callable[[Exception], None]) -> None:
        self.options = options
        self.settings = options.retry_settings()
        self.backends = BackendRegistry(options.client, options.engine, options.store_options)
        self.spare_connections = max(12, options.concurrency)  # what files under way leave, segments="auto" may take
        rate = int(options.max_rate or 0)
        self.limiter = RateLimiter(rate, burst=rate / 10) if rate else None
        self.tally = ProgressTotals() if options.progress else None
        self.listening = options.progress or options.on_event is not None
        self.abort = abort
        self._not_before: dict[str | None, float] = {}  # by host

    def store(self, source: Source, location: str, name: str) -> Backend:
        if source._stream is not None:
            return StreamBackend(source.url, source._stream[0], resumable=source._stream[1])
        secrets = [headers for headers in (self.options.headers, source.headers) if headers]
        return self.backends.store(location, name, source.url, secrets)

    async def wait_for_host(self, host: str | None) -> None:
        """Wait while ``host`` has told any of our transfers to."""
        waited_for = None
        while (until := self._not_before.get(host)) != waited_for and until is not None and until > now():
            await anyio.sleep_until(waited_for := until)

    def record_retry_after(self, host: str | None, error: TransientError) -> None:
        """If ``error`` is a 429 that says when to come back, hold all of our transfers off ``host`` until then."""
        if host is None or skipped_waits.get() is not None:
            return
        if error.status == 429 and 0 < error.retry_after <= RETRY_AFTER_LIMIT:
            self._not_before[host] = max(self._not_before.get(host, -math.inf), now() + error.retry_after)

    def expect(self, files: int) -> None:
        if self.tally is not None:
            self.tally.expect(files)

    async def emit(self, event: Event) -> None:
        if self.tally is not None:
            self.tally.add(event)
        if self.options.on_event is not None:
            try:
                with failing_on_stray_cancellation(whole_task=False):
                    await call_hook(self.options.on_event, event)
            except Exception as error:
                self.abort(error)
                await anyio.lowlevel.checkpoint()
