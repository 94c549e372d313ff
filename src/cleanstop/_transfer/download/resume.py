"""Bring every byte of one version of a file from one store, across broken connections.

Invariant: bytes from two replies are joined only if a validator shows them to be of one version, or a checksum
will. Otherwise the sink starts again.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Literal, Protocol

import anyio

from ..._backends.base import Backend, Body, RestartDownload, TransientError, Version
from ..._core import sizes
from ..._core.cancel import now
from ..._core.errors import SourceError
from ..._core.tasks import reraise, task_group
from ..context import Context
from ..hook_errors import failing_on_stray_cancellation
from ..report import PROGRESS_EVERY, Event
from ..source import Source
from ..stall import StallTimer
from .gaps import OPEN_END, Gaps, Span, piece_size
from .range_checks import ServerCapabilities, can_prove, check_first, check_next, ignores_range, size_error

_YIELD_EVERY = 0.002  # a source whose bytes are always ready would hold the loop
_AUTO_CONNECTIONS = 12


class Sink(Protocol):
    in_order: bool

    async def restart(self, version: Version) -> None:
        """Drop all that was added; ``version`` follows."""

    def add(self, offset: int, chunk: bytes) -> bool:
        """Take a chunk. True asks for ``make_room`` before the next."""

    def make_room(self) -> Awaitable[None]: ...


class Resumer:
    """``wanted`` may say of the first reply that the file is not needed after all."""

    def __init__(
        self,
        context: Context,
        source: Source,
        sink: Sink,
        wanted: Callable[[Version], bool],
        habits: ServerCapabilities,
    ) -> None:
        self.context = context
        self.source = source
        self.sink = sink
        self.wanted = wanted
        self.version: Version | None = None  # of the bytes that the sink holds
        self.received = 0
        self.unwanted = False
        self.web_page = False
        self.habits = habits
        self._gaps = Gaps()
        self._piece = OPEN_END
        self._at_edge = False  # the last reply stopped where our bytes do, and named no size
        self._failure: list[TransientError] = []
        self._reported = now()

    def adopt(self, version: Version, held: list[tuple[int, int]]) -> None:
        """Go on from bytes that the sink already holds."""
        self.version, self._gaps = version, Gaps(version.size, held)
        self.received = sum(end - start for start, end in held)

    def forget(self) -> None:
        if self.version is not None:
            self.habits.saw(self.version, self.received)
        self.version, self._gaps, self.received = None, Gaps(), 0

    def distrust(self) -> None:
        """The next store's validators say nothing about this one's."""
        if self.version is not None:
            self.version = Version(self.version.size, resumable=self.version.resumable)

    async def attempt(self, store: Backend) -> None:
        """Bring all that is missing, or raise."""
        self.context.spare_connections -= 1
        try:
            await self._bring_missing(store)
        finally:
            self.context.spare_connections += 1

    async def _bring_missing(self, store: Backend) -> None:
        self._at_edge = False
        while True:
            held = self.version
            if held is not None and not (self.received and can_prove(held, self.source)):
                self.forget()
            self._piece = OPEN_END
            # With nothing missing, the last byte is asked for again, to see that the source is still the same.
            span = self._gaps.claim() or Span(self.received, self.received)
            try:
                body = await self._open(store, span, first=True)
                try:
                    if self.unwanted:
                        return await body.dismiss()
                    await self._spread(store, span, body)
                finally:
                    await body.aclose()
            finally:
                self._gaps.give_back(span)
            if not self._gaps:
                return None

    async def _open(self, store: Backend, span: Span, *, first: bool) -> Body:
        """A body that holds ``span.start``. Only the ``first`` request of an attempt may start the file again."""
        held = self.version
        start, end = span.start, None
        if held is not None:
            # A reply with bytes in it shows the version and the size; a 416 might not.
            start -= span.start == held.size or bool(held.size is None and store.host and not self._at_edge)
            end = None if span.end in (OPEN_END, held.size) else span.end
        await self.context.wait_for_host(store.host)
        try:
            with self._pace(store):
                body = await store.open(start, end, held)
        except TransientError as error:
            self.context.record_retry_after(store.host, error)
            raise
        try:
            if held is None:
                await self._begin(store, body, span)
            elif first and ignores_range(body, held):
                self.habits.distrust_ranges()
                await self._begin(store, body, span)
            else:
                check_next(store.label, body, held, span.start, self.source)
                if held.size is None and (size := body.version.size) is not None:
                    self.version, span.end = replace(held, size=size), size
        except BaseException:
            await body.aclose()
            raise
        return body

    async def _begin(self, store: Backend, body: Body, span: Span) -> None:
        self.forget()
        self._gaps.claim()
        version, self.web_page = body.version, body.web_page
        span.start, span.end = 0, OPEN_END
        check_first(store.label, body, self.source)
        self.unwanted = not self.wanted(version)
        if not self.unwanted:
            await self.sink.restart(version)
        self.version = version
        span.end = OPEN_END if version.size is None else version.size

    async def _spread(self, store: Backend, span: Span, body: Body) -> None:
        """Read ``body``, and the rest of a large file over more connections."""
        assert self.version is not None
        context, size, segments = self.context, self.version.size, self.context.options.segments
        auto, helpers = segments == "auto", 0
        allowed = self.habits.may_split and body.divisible and not self.sink.in_order
        if size and allowed and can_prove(self.version, self.source):
            most = _AUTO_CONNECTIONS if segments == "auto" else segments
            least = sizes.LEAST_SEGMENT * (8 if auto else 1)
            helpers = min(most - 1, (size - self.received) // least - 1, context.spare_connections if auto else most)
        if not size or helpers < 1:
            return await self._receive(store, span, body)
        self._piece = piece_size(size, helpers + 1, least)
        self._gaps.shorten(span, self._piece)
        context.spare_connections -= helpers * auto
        try:
            async with task_group() as group:
                for _ in range(helpers):
                    group.start_soon(self._extra_connection, store)
                await self._connection(store, span, body)
        finally:
            context.spare_connections += helpers * auto
            failure, self._failure = self._failure, []
        if failure:
            reraise(failure.pop())

    async def _extra_connection(self, store: Backend) -> None:
        with failing_on_stray_cancellation():
            await self._connection(store, None, None)

    async def _connection(self, store: Backend, span: Span | None, body: Body | None) -> None:
        """Fetch piece after piece. When one breaks off, the others finish theirs and the attempt fails."""
        while span := span or (None if self._failure else self._gaps.claim(self._piece)):
            try:
                if body is None:
                    try:
                        body = await self._open(store, span, first=False)
                    except (TransientError, SourceError, RestartDownload) as error:
                        # Many servers allow one connection, and those behind one name may each have their own tags.
                        self.habits.may_split = False
                        if isinstance(error, RestartDownload) and error.changed:
                            raise
                        return
                await self._receive(store, span, body)
            except TransientError as error:
                self._failure.append(error)
            finally:
                self._gaps.give_back(span)
                if body is not None:
                    await body.aclose()
            span = body = None

    async def _receive(self, store: Backend, span: Span, body: Body) -> None:
        position, began, yielded = body.start, span.start, now()
        with self._pace(store, body.arrived) as pace:
            while chunk := await body.read():
                offset, position, moment = position, position + len(chunk), now()
                pace.count(len(chunk), moment)
                if body.end is not None and position > body.end:
                    raise RestartDownload(f"{store.label}: the server sent more bytes than it announced")
                while position > span.end and (more := self._gaps.claim(self._piece, at=span.end)):
                    span.end = more.end
                if offset < span.start or position > span.end:
                    chunk = chunk[span.start - offset : span.end - offset]
                full = bool(chunk) and self.sink.add(span.start, chunk)
                span.start += len(chunk)
                self.received += len(chunk)
                if self.source.size is not None and self.received > self.source.size:
                    raise size_error(store.label, self.source.size, f"more than {self.source.size}")
                if full:
                    await pace.paused(self.sink.make_room())
                if moment - self._reported >= PROGRESS_EVERY or self.received == len(chunk):
                    self._reported = moment
                    if self.context.listening:
                        await pace.paused(self.context.emit(self.event("progress")))
                if self.context.limiter is not None:
                    await pace.paused(self.context.limiter.acquire(len(chunk)))
                if position > span.end:
                    return  # another connection has what follows
                if moment - yielded > _YIELD_EVERY:
                    await anyio.lowlevel.checkpoint()
                    yielded = now()
        self._at_end(store, span, body, position, progressed=span.start > began)

    def _at_end(self, store: Backend, span: Span, body: Body, position: int, *, progressed: bool) -> None:
        assert self.version is not None
        if body.end is not None and position < body.end:
            raise TransientError(f"{store.label}: the connection closed after {position:,} of {body.end:,} bytes")
        if self.version.size is None and position >= span.start:
            if not body.partial:
                ended = self.habits.is_the_end(store.label, body, position)
            else:
                ended = body.final or (self._at_edge and body.start == position == span.start)
            if ended:
                self.version, span.end = replace(self.version, size=span.start), span.start
            elif body.partial and self._at_edge and not progressed:
                raise RestartDownload(f"{store.label}: the server keeps sending bytes that we have")
            self._at_edge = body.partial and not progressed
        elif span.start < span.end and not progressed:
            raise RestartDownload(f"{store.label}: the server keeps sending bytes that we have")

    def _pace(self, store: Backend, arrived: bool = False) -> StallTimer:
        return StallTimer(store.label, int(self.context.options.min_rate or 0) if store.host and not arrived else 0)

    def event(self, kind: Literal["progress", "retry"]) -> Event:
        size = self.version.size if self.version is not None else None
        return Event(kind, self.source, self.received, self.source.size if size is None else size)
