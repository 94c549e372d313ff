"""What the transfers of one call share: stores, limits and listeners."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, Self, TypeVar

import anyio

from .._core.errors import NotAllowed
from .._core.tasks import in_background, in_child, reraise
from .._core.threads import ThreadCall
from .._core.user_code import call_hook
from .._retry.settings import Settings
from .._stores.base import Body, Reader, Version, Wanted
from .._stores.hosts import Host
from .._stores.http.ahead import Ahead, AsksAhead
from .._stores.network import limiters_for
from .._stores.registry import Stores
from .._stores.stall import StallTimer
from .._stores.stream import StreamReader
from .._stores.trust import Trust, origins_of
from .bar import show
from .identity import Identity, identify
from .progress import Tally
from .report import Event, Result
from .settings import SessionSettings
from .source import Source, refusal_under_allow

T = TypeVar("T")

_LEAST_CONNECTIONS = 12  # that one large file may use


class Begun:
    """A file's first request, which was sent before it had a task. With ``host``, it holds a slot of that."""

    def __init__(self, reader: AsksAhead, ahead: Ahead, host: Host | None) -> None:
        reader.ahead = ahead
        self._reader: Reader | None = reader
        self._ahead = ahead
        self._host = host

    def take_reader(self) -> Reader | None:
        """Once. Its next ``open`` gives the reply."""
        reader = self._reader
        self._reader = None
        return reader

    def take_slot(self) -> bool:
        """True if the caller now holds it."""
        holds = self._host is not None
        self._host = None
        return holds

    async def aclose(self) -> None:
        """Give up whatever was not taken."""
        if self._host is not None:
            self._host.release(None)
            self._host = None
        await self._ahead.aclose()


class CallSession:
    """Make it in the caller's task, whose retry policy it may inherit, and enter it in a child task.

    Args:
        settings: The call's keywords.
        stop: Ends the call with an error that is no file's fault, such as that of ``on_event``.
        retry: In place of the policy in ``settings``.
    """

    def __init__(
        self, settings: SessionSettings, stop: Callable[[Exception], None] = reraise, retry: Settings | None = None
    ) -> None:
        self._calls = settings.calls
        if self._calls is not None:
            self._calls.check()
        self.stores = Stores(settings, retry)
        self.retrier = self.stores.retrier
        self.tally = Tally()
        self.stop = stop
        self.unconfirmed = 0  # files that a store may have committed without saying so
        self.begun: dict[int, Begun] = {}  # by the id of its source
        self.concurrency = settings.concurrency
        self.segments = settings.segments
        self.allow_placeholders = settings.allow_placeholders
        self.listening = settings.on_event is not None
        # What the files under way leave, segments="auto" may take.
        self.spare_connections = max(_LEAST_CONNECTIONS, settings.concurrency)
        loop = asyncio._get_running_loop()
        self.now: Callable[[], float] = anyio.current_time if loop is None else loop.time
        self.disk_workers = self.stores.network.disk_workers
        self.limiters = limiters_for(int(settings.max_rate or 0)) + self.stores.network.limiters
        self._base_origins = origins_of(str(settings.base_url or ""))
        self._on_event = settings.on_event
        self._shows_progress = settings.progress
        self._to_close = AsyncExitStack()

    async def __aenter__(self) -> Self:
        if self._calls is not None:
            self._calls.add(self, self.stop)
            self._to_close.callback(self._calls.remove, self)
        if self._shows_progress:
            await self._to_close.enter_async_context(
                in_background(partial(show, self.tally, self.retrier.failing.values()))
            )
        return self

    async def __aexit__(self, *exc_info: Any) -> None:
        self.tally.ended = True
        try:
            await self.stores.aclose()
        finally:
            await self._to_close.__aexit__(*exc_info)

    def reader(self, source: Source, location: str, name: str = "") -> Reader:
        """For ``location``, which is the source's URL or a mirror. ``name`` is what the file is saved as."""
        if source._stream is not None:
            factory, resumable = source._stream
            return StreamReader(source.url, factory, resumable=resumable)
        headers = [*self.stores.headers, source.headers] if source.headers else self.stores.headers
        trust = self.trust(source)
        return self.stores.at(location, trust).reader(location, Wanted(name, trust, headers, source.size))

    def refusal(self, source: Source) -> NotAllowed | None:
        """If ``allow`` rules out a source of this form."""
        return refusal_under_allow(source) if self.stores.is_guarded else None

    def trust(self, source: Source) -> Trust:
        """Who may see this call's secrets while ``source`` is listed or fetched."""
        hosts = self.stores.http.trust.hosts
        if source._homes is None:
            return Trust(origins_of(source.url), hosts)
        return Trust(source._homes + self._base_origins, hosts, second_hand=True)

    async def stat(self, source: Source) -> Version:
        """Raises ``SourceError``."""
        return (await self.peek(source)).version

    async def peek(self, source: Source) -> Body:
        """The closed reply to a request for the file itself, since listing and HEAD may be forbidden."""
        reader = self.reader(source, source.url)

        async def ask(timer: StallTimer) -> Body:
            body = await reader.open(0, None, None)
            await body.aclose()
            return body

        return await self.retrier.request(self.retrier.host(reader.host), reader.label, ask)

    async def current(self, source: Source) -> tuple[Identity, Version]:
        """Who asks, and the version that they would get: by this run's listing, or else by ``stat``."""
        version = getattr(source, "_listed", None) or await self.stat(source)
        return await identify(self.reader(source, source.url), source.url), version

    async def short_io(self, fn: Callable[[], T]) -> T:
        """``run_io`` for a short call, which a disk worker takes along with others."""
        return await ThreadCall(fn, workers=self.disk_workers).result()

    async def emit(self, event: Event) -> None:
        if self._on_event is None:
            return
        try:
            await call_hook(self._on_event, event)
        except Exception as error:
            self.stop(error)
            await anyio.lowlevel.checkpoint()

    async def emit_result(self, result: Result) -> None:
        if self._on_event is not None:
            await self.emit(Event(result.status, result.source, result.size or 0, result.size, result))


async def with_session(settings: SessionSettings, work: Callable[[CallSession], Awaitable[T]]) -> T:
    """Await ``work`` in a child task, with a session that is closed afterwards."""
    scope = anyio.CancelScope()
    failures: list[Exception] = []

    def stop(error: Exception) -> None:
        failures.append(error)
        scope.cancel()

    session = CallSession(settings, stop)

    async def main() -> T:
        with scope:
            async with session:
                result = await work(session)
        if failures:
            reraise(failures.pop(0))
        return result

    return await in_child(main)
