"""Keep what the Hub says of revisions and folders, so that ``hf://`` sources work offline."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from .._core.errors import SourceError
from .._core.signals import logger
from .._core.threads import run_io
from .._stores.http.session import HttpSession, UserHeaders
from .._stores.hub.address import HubPath
from .._stores.hub.client import Hub, HubClient, Retry
from .._transfer.identity import Identity, identity_of
from .store import CacheFolder

T = TypeVar("T")


class CachedHub(Hub):
    unreachable = False  # found out once for the whole run

    def __init__(self, session: HttpSession, store: CacheFolder) -> None:
        super().__init__(session)
        self.store = store

    async def client(self, secrets: Sequence[UserHeaders], retry: Retry) -> HubClient:
        return _CachedClient(self, (await super().client(secrets, retry)).settings, secrets, retry)


class _CachedClient(HubClient):
    _hub: CachedHub

    async def _get(self, where: HubPath, url: str, parse: Callable[[Any], T]) -> tuple[T, str | None]:
        hub = self._hub
        identity = await identity_of(url, await self.login())
        if hub.unreachable and (kept := await run_io(self._recall, identity, parse)):
            return kept
        try:
            (document, parsed), following = await super()._get(where, url, lambda reply: (reply, parse(reply)))
        except SourceError as error:
            if error.status is not None or not (kept := await run_io(self._recall, identity, parse)):
                raise
            if not (hub.unreachable or self.settings.offline):
                logger.warning("%s: the Hub cannot be reached, so its cached listing is used", where.url)
            hub.unreachable = True
            return kept
        await run_io(hub.store.remember_listing, identity, document, following)
        return parsed, following

    def _recall(self, identity: Identity, parse: Callable[[Any], T]) -> tuple[T, str | None] | None:
        record = self._hub.store.recall_listing(identity)
        with suppress(ValueError, TypeError, LookupError, AttributeError, PermissionError):  # missing or damaged
            if isinstance(record["next"], str | None):
                return parse(record["reply"]), record["next"]
        return None
