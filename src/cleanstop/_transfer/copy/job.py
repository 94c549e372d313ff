"""Download one file into a sink, resuming with Range requests. The state decides each step; this carries it out."""

from __future__ import annotations

import math
from functools import partial

import anyio

from ..._core import sizes
from ..._core.cancel import stop_if_cancelled
from ..._core.tasks import reraise
from ..._retry import loop
from ..._stores.base import Backend, Body
from ..._stores.hosts import Host
from ..._stores.retries import TransferSchedule
from ..._stores.stall import StallTimer
from ..context import Context
from ..monitoring.meter import Meter
from ..report import Event
from ..sinks.base import Sink
from .segments import Segments
from .spans import Span
from .state import DownloadState, Step

_YIELD_EVERY = 0.002  # a source whose bytes are always ready would hold the loop


class Job:
    """``name`` is what the source calls itself, for the sake of its suffix. ``cached`` is read in its place."""

    _backend: Backend | None = None  # at the state's location
    _timer: StallTimer
    _host: Host
    _switched_at: str | None = None  # the last location that was asked for its other Content-Encoding

    def __init__(self, context: Context, state: DownloadState, name: str, cached: Backend | None = None) -> None:
        self.schedule = loop.begin(context.settings, state.source, TransferSchedule)
        self._context = context
        self._state = state
        self._name = name
        self._cached = cached
        state.allow_placeholders = context.allow_placeholders
        metered = (context.listening or context.limiter) and cached is None
        self._meter = Meter(context, state.source) if metered else None

    async def run(self, sink: Sink) -> None:
        """Return once ``sink`` has finished, or the state has found the file not to be needed."""
        state, step = self._state, Step.REQUEST
        while step is not Step.SKIP:
            if step is Step.FAIL:
                assert state.error is not None
                reraise(state.error)
            try:
                if step is Step.REQUEST:
                    step = await self._request(sink)
                elif step is Step.VERIFY:
                    return await sink.finish()
                else:
                    await self._prepare_next_attempt(step)
                    step = Step.REQUEST
            except Exception as error:
                step = self._after_failure(step, error)
                if step is Step.REQUEST:  # with no wait, in which a cancellation would be noticed
                    await stop_if_cancelled()

    def _after_failure(self, step: Step, error: Exception) -> Step:
        state = self._state
        if step is Step.RETRY and self.schedule.cut_short:
            state.postpone()
        # A published checksum or size may be that of the compressed form, or of the other, whatever the name says.
        encoding = getattr(self._backend, "encoding", None)
        if encoding and self._switched_at != state.location and state.is_mismatch(step, error) and encoding.switch():
            self._switched_at = state.location
            return state.start_over()
        return state.on_failure(step, error)

    async def _prepare_next_attempt(self, step: Step) -> None:
        state, schedule = self._state, self.schedule
        if step is Step.START_AFRESH:
            self._backend = None
            schedule.start_afresh()
            await stop_if_cancelled()
        else:
            assert state.error is not None
            dripping = self._backend is not None and self._timer.dripping
            if state.got_further(by=self._timer.min_rate * sizes.STALL_WINDOW if dripping else 1):
                schedule.spent = 0
            schedule.in_a_hurry = state.has_untried_mirror
            await schedule.wait_to_retry(state.error)
        await self._context.emit(Event("retry", state.source, state.received, state.size))

    async def _request(self, sink: Sink) -> Step:
        context, state, settings = self._context, self._state, self.schedule.settings
        if (backend := self._backend) is None:
            self._backend = backend = self._cached or context.backend(state.source, state.location, self._name)
            self._timer = StallTimer(backend.label, context.min_rate if backend.host else 0, context.now)
            self._host = self.schedule.host = context.host(backend.host)
        host = self._host
        if host.restricted:
            await self.schedule.wait_for_slot(host)
        else:
            host.start()
        context.spare_connections -= 1
        try:
            if settings.timeout == settings.attempt_timeout == math.inf:
                step = await self._fetch(backend, sink)
            else:
                step = await self.schedule.in_time(partial(self._fetch, backend, sink))
        except BaseException as error:
            host.release(error if backend.host else None)
            raise
        finally:
            context.spare_connections += 1
        host.release(None)
        return step

    async def _fetch(self, backend: Backend, sink: Sink) -> Step:
        """One request and its reply; for a large file, with the segments that join it."""
        state, timer, body = self._state, self._timer, None
        span, start, end = state.next_request(backend.label, backend.host is not None)
        try:
            with timer:
                body = await backend.open(start, end, state.held)
            self._host.record_reply()
            step = state.on_reply(span, body)
            if step is Step.SKIP:
                await body.dismiss()
                return step
            if step is Step.RESTART:
                await sink.restart(body.version)
                if body.content and len(body.content) == body.version.size and self._meter is None:
                    sink.add(0, state.on_chunk(span, body, body.content))
                    body = None  # it holds no connection
                    return Step.VERIFY
            if (body.version.size or 0) < 2 * sizes.LEAST_SEGMENT:
                await self._receive(sink, span, body, timer)
            else:
                segments = Segments(self._context, state, backend, sink, partial(self._receive, sink))
                await segments.run(span, body, timer)
        finally:
            state.spans.release(span)
            if body is not None:
                await body.aclose()
        if state.spans.gaps and timer.dripping:
            raise timer.error()
        return Step.REQUEST if state.spans.gaps else Step.VERIFY

    async def _receive(self, sink: Sink, span: Span, body: Body, timer: StallTimer) -> None:
        """Read a reply into the sink, until it ends or reaches the bytes of another."""
        state, now = self._state, self._context.now
        yielded = now()
        with timer:
            while chunk := await body.read():
                moment = now()
                timer.count(len(chunk), moment)
                new = state.on_chunk(span, body, chunk)
                if new and sink.add(span.start - len(new), new):
                    await timer.paused(sink.make_room())
                if self._meter is not None:
                    await self._meter.moved(len(new), state.received, state.size, timer)
                if span.start == span.end != body.end:
                    return
                if moment - yielded > _YIELD_EVERY:
                    await anyio.lowlevel.checkpoint()
                    yielded = now()
        state.on_end(span, body)
