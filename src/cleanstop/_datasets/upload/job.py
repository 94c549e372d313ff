"""One file of an upload: hash it, see whether it is there, and send it."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Literal, TypeVar

from ..._core.cancel import now
from ..._core.errors import SourceError, add_note
from ..._core.threads import run_io
from ..._core.urls import local_path
from ..._formats import checksums
from ..._stores.base import AlreadyExists, Body, RestartDownload, Retry, UploadBackend, Version, Watch
from ..._stores.local import LocalBackend, version_of
from ..._stores.retries import begin, retried, retried_request
from ..._stores.stall import StallTimer
from ..._transfer.context import Context
from ..._transfer.destination import existing
from ..._transfer.monitoring.meter import Meter
from ..._transfer.options import IfExists
from ..._transfer.report import Event, Result
from ..._transfer.source import Source

T = TypeVar("T")

_PIECE = 64 << 10  # small enough for min_rate to see a slow link move


class Content:
    """A local file as it was when it was hashed."""

    def __init__(self, source: Source) -> None:
        self.size, self.checksum = 0, ""
        self._source = source
        self._version: Version | None = None

    async def measure(self) -> None:
        if self._version is None:
            await run_io(self._hash, local_path(self._source.url))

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
        self._host = context.host(backend.host)
        self._schedule = begin(context.settings, backend.label, self._host)
        self._tried = False
        self._repeats = 0  # of single requests
        self._given_up: list[Exception] = []  # from single requests, which have had all of their attempts
        self._payload: _MeteredPayload | None = None

    async def run(self) -> None:
        """Raises nothing but a cancellation."""
        try:
            await self._content.measure()  # here too, where it costs no attempt its time
            if (failure := await retried(self._schedule, self._attempt)) is not None:
                raise failure
        except Exception as error:
            self.result = Result(self._source, self._path, "failed", attempts=self._attempts, error=error)
        finally:
            if self._backend.stored:
                self._end("done")

    @property
    def _attempts(self) -> int:
        return self._schedule.attempt + self._repeats

    async def _attempt(self) -> Exception | None:
        """Returns an error that must not be retried again."""
        content = self._content
        await content.measure()
        event = Event("started" if self._schedule.attempt == 1 else "retry", self._source, 0, content.size)
        await self._context.emit(event)
        try:
            if not ((self._look or self._repeats) and await self._is_settled()):
                await self._before_change()
                await self._put()
        except RestartDownload as error:
            if error.changed:
                content.forget()
            raise
        except Exception as error:
            if error not in self._given_up:
                raise
            return error
        return None

    async def _send(self, *, overwrite: bool) -> None:
        backend = self._backend
        with self._stall_timer(not backend.retries_requests) as timer:
            self._payload = _MeteredPayload(self._content, Meter(self._context, self._source), timer, self._retry)
            await backend.put(self._payload, overwrite=overwrite)

    async def _retry(self, request: Callable[[Watch], Awaitable[T]], *, watched: bool = True) -> T:
        """Retry one request of the backend's, with a count of attempts of its own."""
        tried = False

        async def attempt() -> T:
            nonlocal tried
            if tried and self._payload is not None:
                self._repeats += 1
                await self._context.emit(Event("retry", self._source, self._payload.sent, self._content.size))
            tried = True
            return await self._host.call(partial(self._stall_timer(watched).watch, request))

        try:
            return await retried_request(begin(self._context.settings, self._backend.label, self._host), attempt)
        except Exception as error:
            self._given_up.append(error)
            raise

    async def _put(self) -> None:
        how, tried_before, repeats = self._if_exists, self._tried, self._repeats
        self._tried = True
        send = partial(self._send, overwrite=how in ("update", "overwrite"))
        try:
            return await (send() if self._backend.retries_requests else self._host.call(send))
        except AlreadyExists:
            tried_before = tried_before or self._repeats > repeats
        if tried_before and await self._is_settled():  # it may be our own, from a put whose reply was lost
            return None
        if how == "skip":
            return self._end("skipped")
        error = existing.in_the_way(self._backend.label)
        if tried_before:
            add_note(error, "it may be this file, from an attempt whose reply was lost; it cannot be read to tell")
        raise error

    async def _is_settled(self) -> bool:
        look = partial(self._backend.look, self._content.size)
        there, checksum = await self._host.call(partial(self._stall_timer(True).watch, look))
        how, same = self._if_exists, checksum == self._content.checksum
        if same and self._tried:
            self._end("done")  # only the reply was lost
        elif there and how == "error":
            raise existing.in_the_way(self._backend.label)
        elif same or (there and how == "skip"):
            self._end("skipped")
        return self.result is not None

    def _stall_timer(self, watched: bool) -> StallTimer:
        return StallTimer(self._backend.label, self._context.min_rate if watched else 0)

    def _end(self, status: Literal["done", "skipped"]) -> None:
        attempts = self._attempts if status == "done" else 0
        self.result = Result(self._source, self._path, status, self._content.size, self._content.checksum, attempts)


class _MeteredPayload:
    """The file to send. Its bytes count towards ``max_rate``, ``min_rate`` and progress."""

    def __init__(self, content: Content, meter: Meter, timer: StallTimer, retry: Retry) -> None:
        self.size, self.checksum, self.retry = content.size, content.checksum, retry
        self._body: _MeteredBody | None = None
        self._content, self._meter, self._timer = content, meter, timer

    async def open(self) -> Body:
        self._body = _MeteredBody(await self._content.open(), self._meter, self._timer)
        return self._body

    @property
    def sent(self) -> int:
        return 0 if self._body is None else self._body.sent


class _MeteredBody(Body):
    def __init__(self, body: Body, meter: Meter, timer: StallTimer) -> None:
        self._body, self._meter, self._timer = body, meter, timer
        self._left = memoryview(b"")
        self.sent = 0

    async def read(self) -> bytes:
        if self._timer.min_rate:
            self._left = self._left or memoryview(await self._body.read())
            chunk, self._left = bytes(self._left[:_PIECE]), self._left[_PIECE:]
        else:
            chunk = await self._body.read()
        self.sent += len(chunk)
        self._timer.count(len(chunk), now())
        await self._meter.moved(len(chunk), self.sent, self._body.version.size, self._timer)
        return chunk

    async def aclose(self) -> None:
        await self._body.aclose()
