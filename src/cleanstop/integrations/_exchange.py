"""One httpx request across its attempts: whether it may be sent again, and which replies are still open."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .._core.contexts import contextmanager
from .._core.errors import Refusal
from .._core.redact import redact
from .._retry.clients.replies import retryable_reply
from ._httpx_library import BadStatus, Body, Parked, adapted, close_all, library_of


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
            self._body = adapted(Body, *self._streams)(request.stream)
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
        if (obstacle := self.obstacle) is not None:  # only a guard, such as a hedge, gets this far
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
