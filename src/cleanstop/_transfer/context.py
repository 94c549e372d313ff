"""What the transfers of one run share."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio

from .._core.cancel import native_task
from .._core.user_code import call_hook
from .._disk.workers import DiskWorkers
from .._retry.settings import Settings
from .._stores.base import Backend
from .._stores.hosts import Host
from .._stores.registry import BackendRegistry
from .._stores.retries import begin, retried
from .._stores.stream import StreamBackend
from .monitoring.heartbeat import Heartbeat
from .monitoring.progress import ProgressTotals
from .options import Options
from .report import Event
from .source import Source

T = TypeVar("T")


class Context:
    """One run's connections, limits and listeners. ``abort`` ends the run with an error that is no file's fault."""

    def __init__(self, options: Options, abort: Callable[[Exception], None], settings: Settings | None = None) -> None:
        self.settings = settings or options.retry_settings()
        self.segments, self.min_rate = options.segments, int(options.min_rate or 0)
        self.transform, self.keep_partial = options.transform, options.keep_partial
        self.allow_placeholders = options.allow_placeholders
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
        self.expected = 0  # the files that planning has announced
        self.tally = ProgressTotals() if options.progress else None
        self.listening = options.progress or options.on_event is not None
        self.abort = abort
        self.heartbeat = Heartbeat()
        self._hosts: dict[str | None, Host] = {}
        self.backends.http.on_quota_spent(lambda host, seconds: self.host(host).hold_off(seconds))
        self._headers, self._on_event = options.headers, options.on_event

    def backend(self, source: Source, location: str, name: str) -> Backend:
        if source._stream is not None:
            return StreamBackend(source.url, source._stream[0], resumable=source._stream[1])
        secrets = list(filter(None, (self._headers, source.headers)))
        return self.backends.store(location, name, source.url, secrets, source.size)

    def host(self, name: str | None) -> Host:
        """What the run knows of a backend's ``host``. Sources that are not on the network share one, named ""."""
        host = self._hosts.get(name)
        if host is None:
            host = self._hosts[name] = Host(name or "", self.settings.max_retry_after)
        return host

    async def request(self, host: str | None, label: str, send: Callable[[], Awaitable[T]]) -> T:
        """Retry one request, such as a page of a listing, within the host's limit and the waits that it announces.

        Raises ``SourceError`` if the policy gives up. ``send`` must not call this, since it holds one of the slots.
        """
        known = self.host(host)
        return await retried(begin(self.settings, label, known), lambda: known.call(send))

    def expect(self, files: int) -> None:
        self.expected += files
        if self.tally is not None:
            self.tally.expect(files)

    async def emit(self, event: Event) -> None:
        if self.tally is not None:
            self.tally.add(event)
        if self._on_event is not None:
            try:
                await call_hook(self._on_event, event)
            except Exception as error:
                self.abort(error)
                await anyio.lowlevel.checkpoint()
