"""A file on the Hub."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from ..base import Body, Version
from ..http.engines.base import Response
from ..http.read import HttpReader
from ..http.refusals import with_reply
from ..http.session import UserHeaders
from ..http.url import HttpUrl
from . import replies
from .address import HubPath, endpoint_of
from .client import Hub

T = TypeVar("T")

_LONGEST_REPLY = 10 * 10**9  # the Hub's storage refuses to send more than 50 GB at once


class HubReader(HttpReader):
    """An HTTP file whose URL is known once its revision is pinned. Raises ``ValueError`` for a bad ``location``."""

    def __init__(
        self, hub: Hub, location: str, name: str, secrets: Sequence[UserHeaders], size: int | None = None
    ) -> None:
        self._where = HubPath.parse(location)
        self._hub = hub
        self._size = size  # as listed
        self._pinned = False
        self._endpoint = hub.settings.endpoint if hub.settings else endpoint_of(None)
        url = HttpUrl(self._endpoint + "/")
        super().__init__(hub.session, url, location, url.host, name, hub.session.trust.at(url.origin), secrets)

    async def login(self) -> str:
        client = await self._hub.client(self.secrets, _once)
        return await client.login()

    async def first_request(self) -> None:
        """Its URL is not known yet."""

    async def open(self, start: int, end: int | None, held: Version | None) -> Body:
        if not self._pinned:
            client = await self._hub.client(self.secrets, _once)
            client.check_online(self.label)
            self.url = HttpUrl(self._endpoint + (await client.pin(self._where)).content)
            self.secrets = client.secrets
            self._pinned = True
        if held is not None and not held.cached:
            wanted_end = end or held.size or self._size or 0
            if wanted_end - start > _LONGEST_REPLY:
                end = start + _LONGEST_REPLY
        return await super().open(start, end, held)

    async def _request(self, method: str, headers: dict[str, str], target: HttpUrl | None = None) -> Response:
        if method == "GET" and "range" not in headers and (self._size or 0) > _LONGEST_REPLY:
            headers = headers | {"range": f"bytes=0-{_LONGEST_REPLY - 1}"}
        response = await super()._request(method, headers, target)
        if response.status >= 400 and response.status not in (412, 416):
            raise await with_reply(replies.refusal(self._where, self.label, self._endpoint, response), response)
        return response


def _once(host: str, label: str, send: Callable[[], Awaitable[T]]) -> Awaitable[T]:
    return send()  # it is part of an attempt at the file, which is retried as a whole
