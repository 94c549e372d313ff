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
from ..meter import Meter
from ..options import IfExists
from ..report import Event, Result
from ..retries import begin, retried
from ..source import Source
from ..stall import StallTimer

_PIECE = 64 << 10  # for a watched backend: small enough for min_rate to see a slow link move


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
        backend: UploadBackend,
        before_change: Callable[[], Awaitable[None]],
        *,
        if_exists: IfExists,
        look: bool,
    ) -> None:
        self.result: Result | None = None
        self._context = context
        self._source = source
        self._path = path
        self._backend = backend
        self._before_change = before_change
        self._if_exists = if_exists
        self._look = look and if_exists != "overwrite"
        self._content = Content(source)
        self._schedule = begin(context.settings, backend.label)
        self._tried = False

    async def run(self) -> None:
        """Raises nothing but a cancellation."""
        try:
            await self._content.measure()  # here too, where it costs no attempt its time
            await retried(self._schedule, self._attempt)
        except Exception as error:
            self.result = Result(self._source, self._path, "failed", attempts=self._schedule.attempt, error=error)
        finally:
            if self._backend.stored:
                self._end("done")

    async def _attempt(self) -> None:
        context, content, backend = self._context, self._content, self._backend
        await content.measure()
        await context.emit(Event("started" if self._schedule.attempt == 1 else "retry", self._source, 0, content.size))
        await context.wait_for_host(backend.host)
        try:
            if self._look and await self._is_settled():
                return
            await self._before_change()
            await self._put()
        except RestartDownload:
            content.forget()
            raise
        except TransientError as error:
            context.record_retry_after(backend.host, error)
            raise

    async def _put(self) -> None:
        how, tried_before = self._if_exists, self._tried
        self._tried = True
        try:
            with self._stall_timer() as timer:
                payload = _MeteredPayload(self._content, Meter(self._context, self._source), timer)
                return await self._backend.put(payload, overwrite=how in ("update", "overwrite"))
        except AlreadyExists:
            pass
        if tried_before and await self._is_settled():  # it may be our own, from a put whose reply was lost
            return None
        if how == "skip":
            return self._end("skipped")
        error = existing.in_the_way(self._backend.label)
        if tried_before:
            add_note(error, "it may be this file, from an attempt whose reply was lost; it cannot be read to tell")
        raise error

    async def _is_settled(self) -> bool:
        with self._stall_timer() as timer:
            there, checksum = await self._backend.look(self._content.size, lambda size: timer.count(size, now()))
        how, same = self._if_exists, checksum == self._content.checksum
        if same and self._tried:
            self._end("done")  # only the reply was lost
        elif there and how == "error":
            raise existing.in_the_way(self._backend.label)
        elif same or (there and how == "skip"):
            self._end("skipped")
        return self.result is not None

    def _stall_timer(self) -> StallTimer:
        return StallTimer(self._backend.label, self._context.min_rate if self._backend.watchable else 0)

    def _end(self, status: Literal["done", "skipped"]) -> None:
        attempts = self._schedule.attempt if status == "done" else 0
        self.result = Result(self._source, self._path, status, self._content.size, self._content.checksum, attempts)


class _MeteredPayload:
    """The file to send. Its bytes count towards ``max_rate``, ``min_rate`` and progress."""

    def __init__(self, content: Content, meter: Meter, timer: StallTimer) -> None:
        self.size, self.checksum = content.size, content.checksum
        self._content, self._meter, self._timer = content, meter, timer

    async def open(self) -> Body:
        return _MeteredBody(await self._content.open(), self._meter, self._timer)


class _MeteredBody(Body):
    def __init__(self, body: Body, meter: Meter, timer: StallTimer) -> None:
        self._body, self._meter, self._timer = body, meter, timer
        self._left = memoryview(b"")
        self._sent = 0

    async def read(self) -> bytes:
        self._left = self._left or memoryview(await self._body.read())
        most = _PIECE if self._timer.min_rate else len(self._left)
        chunk, self._left = bytes(self._left[:most]), self._left[most:]
        self._sent += len(chunk)
        self._timer.count(len(chunk), now())
        await self._meter.moved(len(chunk), self._sent, self._body.version.size, self._timer)
        return chunk

    async def aclose(self) -> None:
        await self._body.aclose()
