"""A transport's guards, which hold from the request until its reply is closed.

A transport returns at the headers, where a decorator would let go. So a guard that keeps count, or a time-out, is
handed on to the reply's body. Any other decorator, such as ``hedge`` or ``fallback``, chooses the reply and is done.
"""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator
from typing import Any, TypeAlias

from .._core.cancellation.cancel import now
from .._guards.common.guard import NOT_RUN, Guard, Leave
from .._guards.common.reporting import report
from .._guards.keys import Keyed
from .._guards.timeouts import Timeout
from .._retry import loop
from .._retry.callables import is_async, require_function
from ._exchange import Exchange
from ._httpx_library import BadStatus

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
