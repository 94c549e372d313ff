"""What the transfers of one run share."""

from __future__ import annotations

import math
from collections.abc import Callable

import anyio

from .._backends.base import Backend, TransientError
from .._backends.registry import BackendRegistry
from .._backends.stream import StreamBackend
from .._core.cancel import native_task, now
from .._core.skipped import skipped_waits
from .._core.tasks import call_hook
from .._disk.workers import DiskWorkers
from .._retry.backoff import RETRY_AFTER_LIMIT
from .._retry.settings import Settings
from .hook_errors import failing_on_stray_cancellation
from .options import Options
from .progress import ProgressTotals
from .report import Event
from .source import Source


class Context:
    """One run's connections, limits and listeners. ``abort`` ends the run with an error that is no file's fault."""

    def __init__(self, options: Options, abort: Callable[[Exception], None], settings: Settings | None = None) -> None:
        self.settings = settings or options.retry_settings()
        self.segments, self.min_rate = options.segments, int(options.min_rate or 0)
        self.transform, self.keep_partial = options.transform, options.keep_partial
        task = native_task()
        self.now: Callable[[], float] = anyio.current_time if task is None else task.get_loop().time
        self.disk_workers = None if task is None else DiskWorkers()
        self.backends = BackendRegistry(options.client, options.engine, options.store_options)
        self.spare_connections = max(12, options.concurrency)  # what files under way leave, segments="auto" may take
        rate = int(options.max_rate or 0)
        self.limiter = None
        if rate:
            from .._guards.limiter import RateLimiter

            self.limiter = RateLimiter(rate, burst=rate / 10)
        self.tally = ProgressTotals() if options.progress else None
        self.listening = options.progress or options.on_event is not None
        self.abort = abort
        self.busy_hosts: dict[str | None, float] = {}  # until when each has told us to wait
        self._headers, self._on_event = options.headers, options.on_event

    def backend(self, source: Source, location: str, name: str) -> Backend:
        if source._stream is not None:
            return StreamBackend(source.url, source._stream[0], resumable=source._stream[1])
        secrets = list(filter(None, (self._headers, source.headers)))
        return self.backends.store(location, name, source.url, secrets)

    async def wait_for_host(self, host: str | None) -> None:
        """Wait while ``host`` has told any of our transfers to."""
        waited_for = None
        while (until := self.busy_hosts.get(host)) != waited_for and until is not None and until > now():
            await anyio.sleep_until(waited_for := until)

    def record_retry_after(self, host: str | None, error: TransientError) -> None:
        """If ``error`` is a 429 that says when to come back, hold all of our transfers off ``host`` until then."""
        if host is None or skipped_waits() is not None:
            return
        if error.status == 429 and 0 < error.retry_after <= RETRY_AFTER_LIMIT:
            self.busy_hosts[host] = max(self.busy_hosts.get(host, -math.inf), now() + error.retry_after)

    def expect(self, files: int) -> None:
        if self.tally is not None:
            self.tally.expect(files)

    async def emit(self, event: Event) -> None:
        if self.tally is not None:
            self.tally.add(event)
        if self._on_event is not None:
            try:
                with failing_on_stray_cancellation(whole_task=False):
                    await call_hook(self._on_event, event)
            except Exception as error:
                self.abort(error)
                await anyio.lowlevel.checkpoint()
