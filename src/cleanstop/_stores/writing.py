"""What every write to a remote store shares: the conditional put, and what to do when its reply is lost."""

from __future__ import annotations

import os
from collections.abc import AsyncIterable, Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Self, TypeAlias, TypeVar

from .._core.errors import SourceError, add_note
from .._core.redact import redact
from .._core.tasks import REMOTE_GRACE, despite_cancellation
from .._core.urls import scheme_of
from .base import AlreadyExists, Body, Listener, Metadata, Reader, RestartDownload, Sink, Store, TransientError, Version
from .retries import Retrier, gave_up
from .stall import StallTimer

T = TypeVar("T")

NewBody: TypeAlias = Callable[[], AsyncIterable[bytes]]

STEP_GRACE = REMOTE_GRACE * 0.3
"""After a cancellation, for a request that begins or completes an upload. The rest of the grace is for the abort."""

_PIECE = 64 << 10  # small enough for min_rate to see a slow link move


class RemoteSink(Sink):
    """A sink whose requests are each retried alone.

    Its ``metadata`` tell its own object from any other: by the SHA-256 of the content, or else by a random id.
    """

    may_end_early = True
    resumes: str | None = None  # the local file whose unfinished upload is kept for the next run, where that can be

    def __init__(self, store: Store, retrier: Retrier, host: str, url: str, metadata: Metadata | None) -> None:
        super().__init__()
        self.label = redact(url)
        self.metadata: dict[str, str] = {}
        self.size: int | None = None
        self._store = store
        self._retrier = retrier
        self._host = retrier.host(host, writing=True)
        self._url = url
        self._describe = metadata

    async def restart(self, version: Version) -> None:
        self.size = version.size
        self.metadata = dict(self._describe(version)) if self._describe else {}
        if "sha256" not in self.metadata:
            # Azure allows no hyphen, and elsewhere proxies drop a header with an underscore.
            name = "cleanstop_write" if scheme_of(self._url) == "az" else "cleanstop-write"
            self.metadata[name] = os.urandom(16).hex()

    async def _request(self, send: Callable[[StallTimer], Awaitable[T]], *, moves_bytes: bool = True) -> T:
        min_rate = self._retrier.min_rate if moves_bytes else 0
        return await self._retrier.request(self._host, self.label, send, min_rate=min_rate, before_retry=self._retrying)

    async def _retrying(self) -> None:
        self.delivery.repeats += 1
        if self.delivery.listener is not None:
            await self.delivery.listener.retrying()

    async def _publish(self, send: Callable[[StallTimer], Awaitable[None]], size: int | None) -> None:
        """Make the request that creates the object. It has ``size`` bytes of it, or with None only joins its parts.

        A cancellation cuts it off while those bytes go out. After that it waits for the outcome, within the grace.
        """
        grace = STEP_GRACE if size is None else REMOTE_GRACE  # parts may still have to be aborted
        tries = 0

        def is_sent(timer: StallTimer) -> bool:
            return timer.sent >= (size or 0)

        async def store(timer: StallTimer) -> None:
            nonlocal tries
            tries += 1
            try:
                await send(timer)
            except BaseException as error:
                if is_sent(timer) and not _is_refusal(error):
                    self.delivery.in_doubt = True
                raise
            self.delivery.status = "done"

        async def attempt(timer: StallTimer) -> None:
            def seconds_to_wait() -> float:
                return grace if is_sent(timer) and not timer.expired else 0

            if self.delivery.status is None:  # else the reply came just after its attempt had timed out
                await despite_cancellation(partial(store, timer), seconds_to_wait)

        try:
            await self._request(attempt, moves_bytes=size is not None)
        except (AlreadyExists, RestartDownload, SourceError) as error:
            # An attempt that got no reply may have had its effect, and the next is then refused.
            if tries < 2 and not gave_up(error):
                raise
            if await self._is_ours():
                self.delivery.status = "done"
                return
            if isinstance(error, AlreadyExists):
                add_note(error, "it may be this file, from an attempt whose reply was lost; it cannot be read to tell")
            raise

    async def _is_ours(self) -> bool:
        try:
            found = await self._store.find(self._url, self.size)
        except SourceError:
            return False
        if found is None:
            return False
        if "sha256" in self.metadata:
            return found.checksum == f"sha256:{self.metadata['sha256']}"
        return self.metadata.items() <= found.metadata.items()

    async def _publish_whole(self, content: Reader, put: Callable[[NewBody], Awaitable[object]]) -> None:
        """Publish by one request, whose body is read as it goes out, and anew for a retry or a redirect."""

        async def send(timer: StallTimer) -> None:
            async with AsyncExitStack() as to_close:
                bodies: list[_RequestBody] = []

                def new_body() -> _RequestBody:
                    bodies.append(_RequestBody(content, timer, self.delivery.listener))
                    to_close.push_async_callback(bodies[-1].aclose)
                    return bodies[-1]

                try:
                    await put(new_body)
                except TransientError:
                    if bodies and bodies[-1].error is not None:  # an engine takes it for a broken connection
                        raise bodies[-1].error from None
                    raise
                if bodies[-1].sent < (self.size or 0):
                    raise TransientError(f"{self.label}: the server answered before it had the whole file")

        await self._publish(send, self.size or 0)


def _is_refusal(error: BaseException) -> bool:
    """Has the store said that it did not act? A server's or a gateway's own failure leaves that open."""
    if isinstance(error, SourceError):
        return error.status not in (None, 500, 502, 504)
    return isinstance(error, AlreadyExists | RestartDownload)


class _RequestBody:
    """Not a generator: engines drop a body that they could not send."""

    def __init__(self, content: Reader, timer: StallTimer, listener: Listener | None) -> None:
        self.sent = 0
        self.error: Exception | None = None
        self._content = content
        self._timer = timer
        self._listener = listener
        self._body: Body | None = None
        self._left = memoryview(b"")

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        try:
            self._body = self._body or await self._content.open(0, None, None)
            self._left = self._left or memoryview(await self._body.read())
        except Exception as error:
            self.error = error
            raise
        if not self._left:
            raise StopAsyncIteration
        piece = bytes(self._left[: _PIECE if self._timer.min_rate else None])
        self._left = self._left[len(piece) :]
        self.sent += len(piece)
        if self._listener is not None:
            await self._listener.sent(len(piece), self.sent, self._timer.paused)
        self._timer.moved(len(piece))  # only now, since the listener may hold the piece back
        return piece

    async def aclose(self) -> None:
        if self._body is not None:
            await self._body.aclose()
