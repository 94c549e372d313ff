"""The one way out to the network: an engine, a proxy for each origin, and which origins have answered."""

from __future__ import annotations

from collections.abc import AsyncIterable, Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import anyio

from ..._core.errors import requiring
from ..._core.recent import Recent
from ..._core.threads import run_io
from ..allow import Allow, out_of_bounds, permits_address, permits_host, require_hosts
from ..base import TransientError
from . import environment
from .ahead import Ahead, QueuingEngine
from .engines.base import Engine, Request, Response
from .url import HttpUrl, Origin

if TYPE_CHECKING:
    import ssl


@dataclass
class _Route:
    engine: Engine
    proxy: str | None
    permits: Callable[[str], bool] | None
    answered: bool = False


class Connections:
    """Sends a request as it is given, with no redirect, login or cookie. Nothing is loaded before the first.

    A user's ``client`` or a ``tls`` context of one's own takes the place of ``engine``.
    All of ``allows`` must hold. They never change, so no request finds a connection that was made under other rules.
    """

    def __init__(
        self,
        engine: str,
        *,
        client: object = None,
        tls: ssl.SSLContext | None = None,
        proxy_for: Callable[[Origin], str | None] = environment.proxy_for,
        allows: tuple[Allow, ...] = (),
    ) -> None:
        self.allows = allows
        self._engine_name = engine
        self._client = client
        self._tls = tls
        self._proxy_for = proxy_for
        self._engine: Engine | None = None
        self._routes: Recent[Origin, _Route] = Recent()
        self._loading = anyio.Lock()

    async def send(
        self,
        method: str,
        url: HttpUrl,
        headers: dict[str, str],
        label: str,
        body: AsyncIterable[bytes] | None = None,
        *,
        trusted: bool = True,
        ahead: Ahead | None = None,
    ) -> Response:
        """A response of any status, which the caller closes. ``trusted`` says that it goes to the source's origin.

        ``ahead`` is this very request, if it was sent already.
        """
        route = self._routes.get(url.origin) or await self._new_route(url.origin)
        answered = route.answered
        try:
            if ahead is not None:
                return await ahead.response()
            response = await route.engine.send(
                Request(method, url, headers, label, trusted, body, route.proxy, answered, route.permits)
            )
        except TransientError as error:
            # An origin that never answered is more likely mistyped than down, so a long wait would not help.
            error.outage = answered
            raise
        route.answered = True
        return response

    def unsent(self, url: HttpUrl, headers: dict[str, str], label: str, *, trusted: bool = True) -> Ahead | None:
        """A GET that a queue can send, if its origin has answered and its engine has queues."""
        route = self._routes.get(url.origin)
        if route is None or not route.answered or not isinstance(route.engine, QueuingEngine):
            return None
        return route.engine.unsent(Request("GET", url, headers, label, trusted, None, route.proxy, True, route.permits))

    async def aclose(self) -> None:
        if self._engine is not None:
            await self._engine.aclose()

    async def _new_route(self, origin: Origin) -> _Route:
        async with self._loading:
            return self._routes.get(origin) or self._routes.put(origin, await run_io(self._load_route, origin))

    def _load_route(self, origin: Origin) -> _Route:
        """Blocks, to import a library and to read certificates."""
        proxy = self._proxy_for(origin)
        permits = self._admit(origin, proxy)
        if self._engine is None:
            self._engine = self._load_engine()
        needs_tls = origin[0] == "https" or (proxy or "").lower().startswith("https:")
        return _Route(self._engine.prepare(tls=needs_tls), proxy, permits)

    def _admit(self, origin: Origin, proxy: str | None) -> Callable[[str], bool] | None:
        """Raise unless ``allows`` let a request go there. Returns what the engine is to ask of each address."""
        is_direct = self._client is None and proxy is None
        if not is_direct:
            require_hosts(self.allows)
        if not all(permits_host(allow, origin[1], is_direct=is_direct) for allow in self.allows):
            raise out_of_bounds()
        return partial(permits_address, self.allows) if self.allows and is_direct else None

    def _load_engine(self) -> Engine:
        if self._client is not None:
            from .engines.client import ClientEngine

            return ClientEngine(self._client)
        if self._engine_name != "httpx" and self._tls is None:  # libcurl cannot use Python's TLS context
            try:
                with requiring("fast"):
                    from .engines.curl.engine import CurlEngine
                return CurlEngine()
            except ImportError:
                if self._engine_name == "fast":
                    raise
        from .engines.httpcore import HttpxEngine

        return HttpxEngine(self._tls)
