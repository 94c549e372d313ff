"""One large file over several connections.

Every request asks for the rest of the file, and a connection that reaches bytes which no other reply is bringing
simply reads on. So a healthy download never depends on a new request, which a signed URL may be too old for.
"""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from typing import TypeAlias

import anyio

from ..._core import sizes
from ..._core.errors import SourceError
from ..._core.tasks import TaskGroup, reraise
from ..._stores.base import Body, Reader, RestartDownload, Sink, TransientError
from ..._stores.stall import StallTimer
from ..session import CallSession
from .spans import Span
from .state import CopyState, can_prove

Receive: TypeAlias = Callable[[Span, Body, StallTimer], Awaitable[None]]

_AUTO_CONNECTIONS = 12
_LAST_WAIT = 0.5
_AUTO_FROM = 16  # times the least segment


class Segmenter:
    def __init__(self, session: CallSession, state: CopyState, reader: Reader, sink: Sink, receive: Receive) -> None:
        self._session = session
        self._state = state
        self._reader = reader
        self._host = session.retrier.host(reader.host)
        self._sink = sink
        self._receive = receive
        self._auto = session.segments == "auto"
        most = _AUTO_CONNECTIONS if session.segments == "auto" else session.segments
        self._ramp = Ramp(most, start=1 if self._auto else most)
        self._timers: dict[Span, StallTimer] = {}  # one for each connection
        self._opening: dict[Span, anyio.CancelScope] = {}
        self._changed = anyio.Event()
        self._failure: list[TransientError] = []

    async def run(self, span: Span, body: Body, timer: StallTimer) -> None:
        """Read the first reply, and others beside it. A connection that breaks is an error if bytes are missing."""
        if not self._may_divide(body):
            return await self._receive(span, body, timer)
        self._timers[span] = timer
        async with TaskGroup() as group:
            await self._add_connections(group)
            group.start_soon(self._supervise, group)
            await self._read(span, body)
        if self._failure and self._state.spans.gaps:
            reraise(self._failure.pop())

    def _may_divide(self, body: Body) -> bool:
        state, version = self._state, self._state.version
        if version is None or version.size is None or not can_prove(version, state.source):
            return False
        enough = version.size - state.received >= sizes.LEAST_SEGMENT * (_AUTO_FROM if self._auto else 2)
        return enough and self._ramp.most > 1 and body.divisible and state.server.may_split

    async def _supervise(self, group: TaskGroup) -> None:
        now = self._session.now
        self._ramp.measure_from(now(), self._state.received, self._busy_seconds())
        while self._timers:
            with anyio.move_on_after(self._ramp.interval):
                await self._changed.wait()
            self._changed = anyio.Event()
            for span, scope in self._opening.items():
                if span.start == span.end:  # the connection before it got there first; its reply may yet show a change
                    scope.deadline = min(scope.deadline, now() + _LAST_WAIT)
            if self._opening or len(self._timers) < self._ramp.connections:
                self._ramp.measure_from(now(), self._state.received, self._busy_seconds())
            else:
                self._ramp.review(now(), self._state.received, self._busy_seconds())
            await self._add_connections(group)

    def _busy_seconds(self) -> float:
        """A clock for what more connections would not speed up: the loop, the disk, hooks and ``max_rate``."""
        paused = max((timer.paused_seconds for timer in self._timers.values()), default=0)
        return time.thread_time() + self._sink.busy_seconds + paused

    async def _add_connections(self, group: TaskGroup) -> None:
        session, state = self._session, self._state
        if len(self._timers) >= self._ramp.connections or not state.server.may_split:
            return
        state.server.may_split = await self._sink.takes_segments() and state.server.may_split
        while 0 < len(self._timers) < self._ramp.connections and state.server.may_split:
            if (self._auto and session.spare_connections < 1) or not self._host.has_room:
                return
            if (span := state.spans.split(max(sizes.LEAST_SEGMENT, self._ramp.worth_a_request))) is None:
                return
            self._timers[span] = StallTimer(self._reader.label, session.retrier.min_rate if self._reader.host else 0)
            self._opening[span] = anyio.CancelScope()
            session.spare_connections -= 1
            group.start_soon(self._extra_connection, span)

    async def _extra_connection(self, span: Span) -> None:
        try:
            if (body := await self._open(span)) is not None:
                await self._read(span, body)
        finally:
            self._session.spare_connections += 1
            self._ended(span)

    async def _open(self, span: Span) -> Body | None:
        """None if the server refuses: many allow one connection, and those behind one name may each have own tags."""
        session, state, body = self._session, self._state, None
        try:
            with self._opening[span]:
                await self._host.wait()
                began = session.now()
                with self._timers[span]:
                    body = await self._reader.open(span.start, None, state.held)
                self._ramp.saw_latency(session.now() - began)
            if body is not None:
                state.on_segment_reply(span, body)
            if span.start < span.end:
                usable, body = body, None
                return usable
        except (SourceError, RestartDownload) as error:
            state.server.may_split = False
            self._host.record_failure(error)
            if isinstance(error, RestartDownload) and error.changed:
                raise
        finally:
            del self._opening[span]
            self._changed.set()
            if body is not None:
                await body.aclose()
        return None

    async def _read(self, span: Span, body: Body) -> None:
        try:
            await self._receive(span, body, self._timers[span])
        except TransientError as error:
            self._failure = [error]
            if span.received < sizes.LEAST_SEGMENT:  # or a server that cuts every reply would be asked without a pause
                self._ramp.lose_one()
        finally:
            self._ended(span)
            await body.aclose()

    def _ended(self, span: Span) -> None:
        self._state.spans.release(span)
        self._timers.pop(span, None)
        self._changed.set()


_RISE = 1.25  # of the 2 that doubling can give at best
_BUSY = 0.75  # above this share of the time, the limit is on our side
_LEAST_INTERVAL = 0.1


class Ramp:
    def __init__(self, most: int, *, start: int) -> None:
        self.most = most
        self.connections = start
        self.interval = _LEAST_INTERVAL  # the shortest measurement, in seconds
        self._rate = 0.0  # bytes a second, as last measured
        self._rate_before = 0.0  # with fewer connections
        self._from = (0.0, 0, 0.0)

    @property
    def worth_a_request(self) -> int:
        """Fewer bytes than this would be in before a new connection got going."""
        return int(self._rate / max(1, self.connections) * self.interval)

    def saw_latency(self, seconds: float) -> None:
        self.interval = max(self.interval, min(5.0, 2 * seconds))

    def measure_from(self, moment: float, received: int, busy_seconds: float) -> None:
        self._from = moment, received, busy_seconds

    def review(self, moment: float, received: int, busy_seconds: float) -> None:
        """All the connections have been at work since ``measure_from``."""
        since, received_before, busy_before = self._from
        if (seconds := moment - since) < 0.9 * self.interval:
            return
        self._rate = (received - received_before) / seconds
        rose = self.connections == 1 or self._rate > _RISE * self._rate_before
        if rose and busy_seconds - busy_before < _BUSY * seconds and self.connections < self.most:
            self.connections, self._rate_before = min(self.most, 2 * self.connections), self._rate
            self.measure_from(moment, received, busy_seconds)

    def lose_one(self) -> None:
        self.most = self.connections = self.connections - 1
