"""One httpx request across its attempts: whether it may be sent again, and the guards that it holds.

A transport returns at the headers, where a decorator would let go. So a guard that keeps count, or a time-out, is
handed on to the reply's body. Any other decorator, such as ``hedge`` or ``fallback``, chooses the reply and is done.
"""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator
from contextlib import closing, suppress
from types import ModuleType
from typing import Any, TypeAlias, TypeVar

import anyio
import httpx

from .._core.cancel import now
from .._core.contexts import contextmanager
from .._core.errors import Refusal
from .._core.redact import redact
from .._core.tasks import REMOTE_GRACE, TaskGroup
from .._guards.base import NOT_RUN, Guard, Leave, report
from .._guards.keys import Keyed
from .._guards.timeouts import Timeout
from .._retry import loop
from .._retry.callables import is_async, require_function
from .._retry.clients import retryable_reply

T = TypeVar("T")

_PARK_BYTES = 2**20
_PARK_SECONDS = 1.0


def library_of(request: object) -> ModuleType:
    return httpx if isinstance(request, httpx.Request) else sys.modules["httpx2"]


def adapted(cls: type[T], *bases: type) -> type[T]:
    """``cls`` as a subclass of one library's ``bases``."""
    subclass: type[T] = _subclass((cls, *bases))
    return subclass


@functools.cache
def _subclass(bases: tuple[type, ...]) -> Any:
    return type(bases[0].__name__, bases, {"__module__": __name__})


class BadStatus(Exception):
    """A reply with a retryable status. It is raised as an ``HTTPStatusError`` of the request's library."""

    response: Any


class RequestBody:
    """A request's body that notes whether it has been read from."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.touched = False

    def __iter__(self) -> Iterator[bytes]:
        self.touched = True
        chunks: Iterator[bytes] = iter(self._stream)
        return chunks

    def __aiter__(self) -> AsyncIterator[bytes]:
        self.touched = True
        return aiter(self._stream)  # type: ignore[no-any-return]


class Parked:
    """A rejected reply's body, moved to memory if it is small and prompt."""

    _filled: anyio.Event

    def __init__(self, library: ModuleType, stream: Any) -> None:
        self._library = library
        self._stream = stream
        self._content: bytes | None = None

    async def fill(self) -> None:
        content = bytearray()
        self._filled = anyio.Event()
        try:
            with anyio.move_on_after(_PARK_SECONDS) as scope, suppress(self._library.HTTPError, TimeoutError):
                async for chunk in self._stream:
                    content += chunk
                    if len(content) > _PARK_BYTES:
                        scope.cancel()  # unlike a break, this unwinds httpcore's nested generators
                self._content = bytes(content)
        finally:
            self._filled.set()
            await close_all([self._stream])

    def fill_sync(self) -> None:
        content = bytearray()
        deadline = time.monotonic() + _PARK_SECONDS
        with closing(self._stream), suppress(self._library.HTTPError):
            for chunk in self._stream:
                content += chunk
                if len(content) > _PARK_BYTES or time.monotonic() > deadline:
                    return
            self._content = bytes(content)

    def _kept(self) -> bytes:
        if self._content is None:
            raise self._library.ReadError("the body of this rejected reply was too long, slow or broken to keep")
        return self._content

    def __iter__(self) -> Iterator[bytes]:
        yield self._kept()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        await self._filled.wait()
        yield self._kept()


async def close_all(things: list[Any]) -> None:
    async def close(thing: Any) -> None:
        with anyio.move_on_after(REMOTE_GRACE, shield=True):
            await thing.aclose()

    if things:
        async with TaskGroup() as group:  # children, because task.cancel() ignores a shield
            for thing in things:
                group.start_soon(close, thing)


class Exchange:
    """One request, and the replies to it that are still open. The subclasses do the I/O."""

    def __init__(self, transport: Any, request: Any, repeatable: bool) -> None:
        self._library = library = library_of(request)
        self._streams = (library.AsyncByteStream, library.SyncByteStream)
        self._transport = transport
        self._repeatable = repeatable
        self.original = self._request = request
        self._body = None
        if not isinstance(request.stream, library.ByteStream):
            self._body = adapted(RequestBody, *self._streams)(request.stream)
            known = {"headers": request.headers, "extensions": request.extensions}
            self._request = library.Request(request.method, request.url, stream=self._body, **known)
        self._replies: list[Any] = []
        self._in_flight = 0
        self._may_have_arrived = False

    def __str__(self) -> str:
        return f"{self._request.method} {redact(str(self._request.url))}"

    @property
    def host_and_port(self) -> str:
        url = self._request.url
        host = f"[{url.host}]" if ":" in url.host else url.host
        return f"{host}:{url.port or (443 if url.scheme in ('https', 'wss') else 80)}"

    @property
    def obstacle(self) -> str | None:
        """Why it cannot be sent again, if it cannot."""
        if self._body is not None and (self._body.touched or self._in_flight):
            return "its body is a stream that has been read from"
        if not self._repeatable and (self._may_have_arrived or self._in_flight):
            return "it may have arrived, and has no Idempotency-Key"
        return None

    @contextmanager
    def _sending(self) -> Iterator[None]:
        obstacle = self.obstacle
        if obstacle is not None:  # only a guard, such as a hedge, gets this far
            raise Refusal(f"{self} is not sent again: {obstacle}")
        self._in_flight += 1
        arrived = True
        try:
            yield
        except (self._library.ConnectError, self._library.ConnectTimeout, self._library.PoolTimeout):
            arrived = False
            raise
        finally:
            self._in_flight -= 1
            self._may_have_arrived |= arrived

    def _accept(self, reply: Any) -> bool:
        self._replies.append(reply)
        reply.request = self._request
        return not retryable_reply(reply.status_code, reply.headers)

    def wrap_body(self, reply: Any, wrapper: type[Any], *args: object) -> bool:
        """Have ``reply`` read through ``wrapper(stream, *args)``. False if its body is in memory already."""
        if reply.is_closed or self._in_memory(reply):
            return False
        reply.stream = adapted(wrapper, *self._streams)(reply.stream, *args)
        return True

    def _in_memory(self, reply: Any) -> bool:
        return isinstance(reply.stream, self._library.ByteStream | Parked)

    def _bad_status(self, reply: Any) -> BadStatus:
        error: Any = adapted(BadStatus, self._library.HTTPStatusError)
        return error(f"HTTP {reply.status_code}", request=self._request, response=reply)  # type: ignore[no-any-return]

    def _to_park(self, also: Any) -> Iterator[Parked]:
        """The bodies of rejected replies that hold a connection, and that a guard or a hook may still want to read."""
        for reply in list(self._replies):
            if (retryable_reply(reply.status_code, reply.headers) or reply is also) and not self._in_memory(reply):
                reply.stream = adapted(Parked, *self._streams)(self._library, reply.stream)
                yield reply.stream

    def _to_close(self, but: Any) -> list[Any]:
        """The reply that is spared stays listed, so that a later call can still close it."""
        closing = [reply for reply in self._replies if reply is not but]
        self._replies = [reply for reply in self._replies if reply is but]
        return closing


class AsyncExchange(Exchange):
    async def send(self) -> Any:
        if self.obstacle is None:
            await self.park_replies()  # those of a guard that calls again
        with self._sending():
            reply = await self._transport.handle_async_request(self._request)
        if self._accept(reply):
            return reply
        if self._in_flight:  # a hedge's other copy may be waiting for this connection
            await self.park_replies()
        raise self._bad_status(reply)

    async def park_replies(self, also: Any = None) -> None:
        for body in self._to_park(also):
            await body.fill()

    async def close_replies(self, but: Any = None) -> None:
        await close_all(self._to_close(but))


class SyncExchange(Exchange):
    def send(self) -> Any:
        if self.obstacle is None:
            self.park_replies()
        with self._sending():
            reply = self._transport.handle_request(self._request)
        if self._accept(reply):
            return reply
        raise self._bad_status(reply)

    def park_replies(self, also: Any = None) -> None:
        for body in self._to_park(also):
            body.fill_sync()

    def close_replies(self, but: Any = None) -> None:
        for reply in self._to_close(but):
            reply.close()


Send: TypeAlias = Callable[[Any], Any]


class Guards:
    """``send`` takes an exchange through the guards, the first outermost."""

    def __init__(self, send: Send, guards: Iterable[Any]) -> None:
        if isinstance(guards, Keyed) or not isinstance(guards, Iterable):
            raise TypeError(f"guards must be a list of guards, not {guards!r}")
        self._is_async = is_async(send)
        self._holds: dict[_Hold, Leave] = {}
        for guard in reversed(list(guards)):
            send = self._for_each_host(guard, send) if isinstance(guard, Keyed) else self._apply(guard, send)
        self.send = send

    def release_all(self) -> None:
        """Let go for the replies that nobody closed, since other clients may share the guards."""
        for hold in list(self._holds):
            hold.release(NOT_RUN)

    def _apply(self, guard: Any, inner: Send) -> Send:
        require_function(guard, "each of guards")
        if isinstance(guard, Guard):
            return self._held_async(guard, inner) if self._is_async else self._held(guard, inner)
        if isinstance(guard, Timeout):
            return _timed(guard, inner)
        return guard(inner)  # type: ignore[no-any-return]

    def _for_each_host(self, guards: Keyed[Any, Any], inner: Send) -> Send:
        def send(exchange: Exchange) -> Any:
            return self._apply(guards[exchange.host_and_port], inner)(exchange)

        async def send_async(exchange: Exchange) -> Any:
            return await send(exchange)

        return send_async if self._is_async else send

    def _held_async(self, guard: Guard, inner: Send) -> Send:
        async def send(exchange: Exchange) -> Any:
            hold = _Hold(guard, await guard._wait(), self._holds)
            try:
                return hold.until_closed(await inner(exchange), exchange)
            except BaseException as error:
                hold.release(error)
                raise

        return send

    def _held(self, guard: Guard, inner: Send) -> Send:
        def send(exchange: Exchange) -> Any:
            hold = _Hold(guard, guard._wait_blocking(), self._holds)
            try:
                return hold.until_closed(inner(exchange), exchange)
            except BaseException as error:
                hold.release(error)
                raise

        return send


class _Hold:
    """One attempt's stay in a guard. It is in ``holds`` until it is released, which only the first call does."""

    def __init__(self, guard: Guard, leave: Leave, holds: dict[_Hold, Leave]) -> None:
        self._guard = guard  # kept alive, like the guard of a decorated call that is running
        self._holds = holds
        holds[self] = leave

    def release(self, error: BaseException | None) -> None:
        leave = self._holds.pop(self, None)
        if leave is not None:
            leave(error)

    def until_closed(self, reply: Any, exchange: Exchange) -> Any:
        if not exchange.wrap_body(reply, _HeldBody, self):
            self.release(None)
        return reply


class _HeldBody:
    """A reply's body that tells a guard how it ended."""

    def __init__(self, stream: Any, hold: _Hold) -> None:
        self._stream = stream
        self._hold = hold

    def __iter__(self) -> Iterator[bytes]:
        try:
            yield from self._stream
        except GeneratorExit:  # a reader may stop early, and will close the reply
            raise
        except BaseException as error:
            self._hold.release(error)
            raise

    async def __aiter__(self) -> AsyncIterator[bytes]:
        chunks = aiter(self._stream)
        try:
            async for chunk in chunks:
                yield chunk
        except GeneratorExit:
            await _close_generator(chunks)
            raise
        except BaseException as error:
            self._hold.release(error)
            raise

    def close(self) -> None:
        try:
            self._stream.close()
        finally:
            self._hold.release(None)

    async def aclose(self) -> None:
        try:
            await self._stream.aclose()
        finally:
            self._hold.release(None)


def _timed(guard: Timeout, inner: Send) -> Send:
    up_to_headers = guard(inner)

    async def send(exchange: Exchange) -> Any:
        deadline = now() + guard._seconds
        try:
            reply = await up_to_headers(exchange)
        except BadStatus as error:  # if attempts run out, the caller reads this one
            exchange.wrap_body(error.response, _TimedBody, guard, deadline)
            raise
        exchange.wrap_body(reply, _TimedBody, guard, deadline)
        return reply

    return send


class _TimedBody:
    """A reply's body that has what is left of a time-out. Only reads are interrupted, never the code between them."""

    def __init__(self, stream: Any, guard: Timeout, deadline: float) -> None:
        self._stream = stream
        self._guard = guard
        self._deadline = deadline

    async def __aiter__(self) -> AsyncIterator[bytes]:
        chunks = aiter(self._stream)
        try:
            while now() < self._deadline:
                chunk = await loop.within(self._deadline, lambda: anext(chunks, None), self._timed_out)
                if chunk is None:
                    return
                yield chunk
            raise self._timed_out(None)
        finally:
            await _close_generator(chunks)

    def _timed_out(self, cancellation: BaseException | None) -> TimeoutError:
        seconds = self._guard._seconds
        message = f"the reply's body did not end within timeout({seconds:g})"
        report("timeout", "%s", message, guard=self._guard._name, seconds=seconds)
        return TimeoutError(message)

    async def aclose(self) -> None:
        await self._stream.aclose()


async def _close_generator(chunks: AsyncIterator[bytes]) -> None:
    if isinstance(chunks, AsyncGenerator):
        await chunks.aclose()
