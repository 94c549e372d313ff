"""Copy one source into one sink, resuming with Range requests. The state decides each step; this carries it out."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import anyio

from ..._core import sizes
from ..._core.cancel import stop_if_cancelled
from ..._core.signals import logger
from ..._core.tasks import reraise
from ..._disk.quota import MaxBytes
from ..._retry import loop
from ..._stores.base import Body, Delivery, Reader, Sink
from ..._stores.hosts import Host
from ..._stores.retries import TransferSchedule
from ..._stores.stall import StallTimer
from ..identity import identify
from ..progress import FileProgress, Reported, current_file
from ..report import PROGRESS_EVERY, Event, Result
from ..session import Begun, CallSession
from ..source import Source
from .segments import Segmenter
from .spans import Span
from .state import CopyState, Held, Step

_YIELD_EVERY = 0.002  # seconds; a source whose bytes are always ready would hold the loop


async def copy(
    session: CallSession,
    source: Source,
    sink: Sink,
    *,
    path: Path | None = None,
    name: str = "",
    held: Held | None = None,
    reader: Reader | None = None,
    quiet: bool = False,
    keeps_slot: bool = True,
    max_bytes: MaxBytes | None = None,
) -> Result:
    """Copy ``source`` into ``sink``, which is committed or aborted. A failure is returned, not raised.

    So is the result of a commit that a cancellation follows at once. The task's next ``await`` raises that.

    Args:
        session: Its stores, limits and listeners.
        source: What to read, and what is known of it.
        sink: Where the bytes go.
        path: For the result.
        name: What the source calls itself, for the sake of its suffix.
        held: What the destination has already. If the source shows it to be current, nothing is copied.
        reader: Read in place of the source's locations.
        quiet: The bytes are no news to the user: send no events, count no progress, and keep to no rate.
        keeps_slot: False if the user sets the pace. A reply then holds no slot of its host, for which the same user's
            next call on the session might wait for ever.
        max_bytes: The limit on the source's own bytes.
    """
    # Wrong bytes get a second try, if both ends can start again.
    is_repeatable = reader is None and not (source._stream is not None and session.retrier.settings.attempts == 1)
    state = CopyState(source, held, refetch=is_repeatable and sink.can_restart, max_bytes=max_bytes)
    job = _Job(session, state, sink, name, reader, quiet)
    job.keeps_slot = keeps_slot
    try:
        try:
            await job.run()
        except BaseException as error:
            await sink.abort(error)
            raise
        await sink.abort(None)
    except Exception as error:
        return Result(source, path, "failed", attempts=job.attempts, error=error)
    except anyio.get_cancelled_exc_class():
        if sink.delivery.status is None:
            raise
    finally:
        sink.delivery.listener = None  # or job and sink keep each other, and the bytes, until a garbage collection
        job.stop_failing()
        if sink.delivery.in_doubt and sink.delivery.status is None:
            session.unconfirmed += 1
    if held is not None and state.skipped:
        return held.result(source, path, state.size)
    return result_of(state, sink.delivery, path, job.attempts)


def result_of(state: CopyState, delivery: Delivery, path: Path | None, attempts: int) -> Result:
    """For a copy whose commit has ended well."""
    source = state.source
    if delivery.status == "skipped":
        return Result(source, path, "skipped")
    for note in delivery.notes:
        logger.warning("%s: %s", path, note)
    size = state.received if state.checksum else state.size
    return Result(
        source, path, "done", size, state.checksum, attempts, notes=delivery.notes, content_type=state.content_type
    )


class _Job:
    keeps_slot = True
    _has_slot = False
    _reader: Reader | None = None  # at the state's location
    _timer: StallTimer
    _host: Host
    _switched_at: str | None = None  # the last location that was asked for its other Content-Encoding
    _reported_at = -math.inf

    def __init__(
        self, session: CallSession, state: CopyState, sink: Sink, name: str, reader: Reader | None, quiet: bool
    ) -> None:
        self._schedule = loop.begin(session.retrier.settings, state.source, TransferSchedule)
        self._session = session
        self._state = state
        self._sink = sink
        self._name = name
        self._given_reader = reader
        self._progress = FileProgress() if quiet else current_file()
        self._listening = session.listening and not quiet
        self._limiters = [] if quiet else session.limiters
        self._metered = self._listening or bool(self._limiters)
        state.allow_placeholders = session.allow_placeholders or reader is not None  # local bytes are the user's own

    @property
    def attempts(self) -> int:
        return self._schedule.attempt + self._sink.delivery.repeats

    async def run(self) -> None:
        """Return once the sink has committed, or the state has found the file not to be needed."""
        state = self._state
        sink = self._sink
        self._progress.counts = state
        if self._listening:
            await self._session.emit(Event("started", state.source, 0, state.source.size))
        if sink.may_end_early:
            sink.delivery.listener = self
        if kept := await sink.open(state):
            state.adopt(kept)
            self._progress.resumed = state.received
        step = Step.REQUEST
        while step is not Step.SKIP:
            if step is Step.FAIL:
                assert state.error is not None
                reraise(state.error)
            try:
                if step is Step.VERIFY:
                    return await sink.commit()
                step = await (self._unless_sink_ends(step) if sink.may_end_early else self._take(step))
            except Exception as error:
                step = self._after_failure(step, error)
                if step is Step.REQUEST:  # with no wait, in which a cancellation would be noticed
                    await stop_if_cancelled()

    def stop_failing(self) -> None:
        self._session.retrier.failing.pop(self._schedule, None)

    def _take(self, step: Step) -> Awaitable[Step]:
        return self._request() if step is Step.REQUEST else self._prepare_next_attempt(step)

    async def _unless_sink_ends(self, step: Step) -> Step:
        """A sink that has failed, or needs no more, is no reason to retry the source. Its commit tells which."""
        try:
            with self._sink.feeding():
                step = await self._take(step)
        except Exception:
            if not self._sink.ended_early:
                raise
        return Step.VERIFY if self._sink.ended_early else step

    def _after_failure(self, step: Step, error: Exception) -> Step:
        state = self._state
        if step is Step.RETRY and self._schedule.cut_short:
            state.postpone()
        # A published checksum or size may be that of the compressed form, or of the other, whatever the name says.
        encoding = getattr(self._reader, "encoding", None)
        if encoding and self._switched_at != state.location and state.is_mismatch(step, error) and encoding.switch():
            self._switched_at = state.location
            return state.start_over()
        return state.on_failure(step, error)

    async def _prepare_next_attempt(self, step: Step) -> Step:
        state = self._state
        schedule = self._schedule
        if step is Step.START_AFRESH:
            self._reader = None
            schedule.start_afresh()
            await stop_if_cancelled()
        else:
            assert state.error is not None
            dripping = self._reader is not None and self._timer.dripping
            if state.got_further(by=self._timer.min_rate * sizes.STALL_WINDOW if dripping else 1):
                schedule.spent = 0
            schedule.has_mirror = state.has_untried_mirror
            self._session.retrier.failing[schedule] = state.error
            await schedule.wait_to_retry(state.error)
        await self.retrying()
        return Step.REQUEST

    async def _request(self) -> Step:
        """One attempt, in a slot of its host and within the policy's time-outs."""
        session = self._session
        settings = self._schedule.settings
        begun = session.begun.get(id(self._state.source)) if session.begun else None
        reader = self._reader or self._connect(begun)
        host = self._host
        if begun is not None and begun.take_slot():
            pass  # its request is out, whatever the host has said since
        elif host.restricted:
            await self._schedule.wait_for_slot(host)
        else:
            host.start()
        self._has_slot = True
        session.spare_connections -= 1
        try:
            if settings.timeout == settings.attempt_timeout == math.inf:
                step = await self._fetch(reader)
            else:
                step = await self._schedule.in_time(partial(self._fetch, reader))
        except BaseException as error:
            self._release_slot(error if reader.host else None)
            raise
        finally:
            session.spare_connections += 1
        self._release_slot(None)
        return step

    def _release_slot(self, error: BaseException | None) -> None:
        if self._has_slot:
            self._has_slot = False
            self._host.release(error)

    def _connect(self, begun: Begun | None) -> Reader:
        session = self._session
        state = self._state
        given = self._given_reader or (None if begun is None else begun.take_reader())
        self._reader = reader = given or session.reader(state.source, state.location, self._name)
        self._timer = StallTimer(reader.label, session.retrier.min_rate if reader.host else 0, session.now)
        self._host = self._schedule.host = session.retrier.host(reader.host)
        return reader

    async def _fetch(self, reader: Reader) -> Step:
        """One request and its reply; for a large file, with the segments that join it."""
        state = self._state
        timer = self._timer
        span = body = None
        try:
            with timer:
                if state.login is None:
                    state.log_in(await identify(reader, state.location))
                span, start, end = state.next_request(reader.label, reader.host is not None)
                body = await reader.open(start, end, state.held)
            self._host.record_reply()
            self.stop_failing()
            if not self.keeps_slot:
                self._release_slot(None)
            step = state.on_reply(span, body)
            if step is Step.SKIP:
                await body.dismiss()
                return step
            if step is Step.RESTART:
                await self._sink.restart(body.version)
                if self._sink.ended_early:
                    return Step.VERIFY
                if not self._metered and (content := body.whole_file):
                    self._sink.write(0, state.on_chunk(span, body, content))
                    body = None  # it holds no connection
                    return Step.VERIFY
            if (body.version.size or 0) < 2 * sizes.LEAST_SEGMENT:
                await self._receive(span, body, timer)
            else:
                await Segmenter(self._session, state, reader, self._sink, self._receive).run(span, body, timer)
        finally:
            if span is not None:
                state.spans.release(span)
            if body is not None:
                await body.aclose()
        if state.spans.gaps and timer.dripping:
            raise timer.error()
        return Step.REQUEST if state.spans.gaps else Step.VERIFY

    async def _receive(self, span: Span, body: Body, timer: StallTimer) -> None:
        """Read a reply into the sink, until it ends or reaches the bytes of another."""
        state = self._state
        sink = self._sink
        now = self._session.now
        yielded_at = now()
        with timer:
            while chunk := await body.read():
                moment = now()
                timer.count(len(chunk), moment)
                new = state.on_chunk(span, body, chunk)
                if new and sink.write(span.start - len(new), new):
                    await timer.paused(sink.drain())
                if self._metered:
                    await self._meter(len(new), state.received, timer.paused)
                if span.start == span.end != body.end:
                    return
                if moment - yielded_at > _YIELD_EVERY:
                    await anyio.lowlevel.checkpoint()
                    yielded_at = now()
        state.on_end(span, body)

    async def _meter(self, size: int, done: int, pause: Callable[[Awaitable[object]], Awaitable[None]]) -> None:
        """Report progress, and keep to ``max_rate``. Neither wait may count against ``min_rate``."""
        session = self._session
        if self._listening and session.now() - self._reported_at >= PROGRESS_EVERY:
            self._reported_at = session.now()
            await pause(session.emit(Event("progress", self._state.source, done, self._state.size)))
        for limiter in self._limiters:
            await pause(limiter.acquire(size))

    # As the sink's listener.

    async def sent(self, size: int, done: int, pause: Callable[[Awaitable[object]], Awaitable[None]]) -> None:
        self._progress.counts = Reported(done, self._state.size)
        await self._meter(size, done, pause)

    async def retrying(self) -> None:
        self._session.tally.retries += 1
        if self._listening:
            await self._session.emit(Event("retry", self._state.source, self._state.received, self._state.size))
