"""One file of an upload: hash it, see whether it is there, and send it."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Literal

from ..._backends.base import AlreadyExists, Body, RestartDownload, TransientError, UploadBackend, Version
from ..._backends.local import LocalBackend, version_of
from ..._core.cancel import now
from ..._core.errors import SourceError, add_note
from ..._core.threads.calls import run_in_thread
from ..._core.urls import local_path
from ..._formats import checksums
from ..context import Context
from ..destination import existing
from ..report import PROGRESS_EVERY, Event, Result
from ..retries import file_schedule, retried
from ..source import Source
from ..stall import StallTimer

_PIECE = 64 << 10  # for a watched outlet: small enough for min_rate to see a slow link move


class Content:
    """A local file as it was when it was hashed."""

    def __init__(self, source: Source) -> None:
        self.size, self.checksum = 0, ""
        self._source = source
        self._version: Version | None = None

    async def measure(self) -> None:
        if self._version is None:
            await run_in_thread(self._hash, local_path(self._source.url))

    def _hash(self, path: str) -> None:
        try:
            if not os.path.isfile(path) and os.path.exists(path):
                raise SourceError(f"{self._source} is not a regular file, so it cannot be uploaded.")
            before = version_of(os.stat(path))
            digest = checksums.of_file(path)
        except OSError as error:
            raise SourceError(f"{self._source} cannot be read: {error.strerror}.") from error
        self.size, self.checksum, self._version = digest.size, digest.checksum, before

    def forget(self) -> None:
        self._version = None

    async def open(self) -> Body:
        body = await LocalBackend(local_path(self._source.url)).open(0, None, None)
        if body.version != self._version:
            await body.aclose()
            raise RestartDownload(f"{self._source} changed while it was read", changed=True)
        return body


class UploadJob:
    """``before_change`` is awaited before anything is sent. ``look`` may be off where it would only cost a request."""

    def __init__(
        self,
        context: Context,
        source: Source,
        path: Path,
        outlet: UploadBackend,
        before_change: Callable[[], Awaitable[None]],
        *,
        look: bool,
    ) -> None:
        self.result: Result | None = None
        self._context = context
        self._source = source
        self._path = path
        self._outlet = outlet
        self._before_change = before_change
        self._look = look and context.options.if_exists != "overwrite"
        self._content = Content(source)
        self._schedule = file_schedule(context.settings, outlet.label)
        self._tried = False

    async def run(self) -> None:
        """Raises nothing but a cancellation."""
        try:
            await self._content.measure()  # here too, where it costs no attempt its time
            await retried(self._schedule, self._attempt)
        except Exception as error:
            self.result = Result(self._source, self._path, "failed", attempts=self._schedule.attempt, error=error)
        finally:
            if self._outlet.stored:
                self._end("done")

    async def _attempt(self) -> None:
        context, content, outlet = self._context, self._content, self._outlet
        await content.measure()
        await context.emit(Event("started" if self._schedule.attempt == 1 else "retry", self._source, 0, content.size))
        await context.wait_for_host(outlet.host)
        try:
            if self._look and await self._is_settled():
                return
            await self._before_change()
            await self._put()
        except RestartDownload:
            content.forget()
            raise
        except TransientError as error:
            context.record_retry_after(outlet.host, error)
            raise

    async def _put(self) -> None:
        how, tried_before = self._context.options.if_exists, self._tried
        self._tried = True
        try:
            with self._pace() as pace:
                payload = _Metered(self._context, self._source, self._content, pace)
                return await self._outlet.put(payload, overwrite=how in ("update", "overwrite"))
        except AlreadyExists:
            pass
        if tried_before and await self._is_settled():  # it may be our own, from a put whose reply was lost
            return None
        if how == "skip":
            return self._end("skipped")
        error = existing.in_the_way(self._outlet.label)
        if tried_before:
            add_note(error, "it may be this file, from an attempt whose reply was lost; it cannot be read to tell")
        raise error

    async def _is_settled(self) -> bool:
        with self._pace() as pace:
            there, checksum = await self._outlet.look(self._content.size, lambda size: pace.count(size, now()))
        how, same = self._context.options.if_exists, checksum == self._content.checksum
        if same and self._tried:
            self._end("done")  # only the reply was lost
        elif there and how == "error":
            raise existing.in_the_way(self._outlet.label)
        elif same or (there and how == "skip"):
            self._end("skipped")
        return self.result is not None

    def _pace(self) -> StallTimer:
        return StallTimer(self._outlet.label, int(self._context.options.min_rate or 0) if self._outlet.watchable else 0)

    def _end(self, status: Literal["done", "skipped"]) -> None:
        attempts = self._schedule.attempt if status == "done" else 0
        self.result = Result(self._source, self._path, status, self._content.size, self._content.checksum, attempts)


class _Metered:
    """The ``Payload``: its bytes count towards ``max_rate``, ``min_rate`` and progress."""

    def __init__(self, context: Context, source: Source, content: Content, pace: StallTimer) -> None:
        self.size, self.checksum = content.size, content.checksum
        self.context, self.source, self.content, self.pace = context, source, content, pace

    async def open(self) -> Body:
        return _MeteredBody(self, await self.content.open())


class _MeteredBody(Body):
    def __init__(self, payload: _Metered, body: Body) -> None:
        self._payload = payload
        self._body = body
        self._left = memoryview(b"")
        self._sent = 0
        self._reported = now()

    async def read(self) -> bytes:
        context, pace = self._payload.context, self._payload.pace
        self._left = self._left or memoryview(await self._body.read())
        most = _PIECE if pace.watching else len(self._left)
        chunk, self._left = bytes(self._left[:most]), self._left[most:]
        self._sent += len(chunk)
        pace.count(len(chunk), moment := now())
        if context.limiter is not None:
            await pace.paused(context.limiter.acquire(len(chunk)))
        if moment - self._reported >= PROGRESS_EVERY:
            self._reported = moment
            await pace.paused(context.emit(Event("progress", self._payload.source, self._sent, self._payload.size)))
        return chunk

    async def aclose(self) -> None:
        await self._body.aclose()
