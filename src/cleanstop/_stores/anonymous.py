"""A store that was set up without the caller's login, for places that may not see it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .._core.errors import SourceError
from .base import Body, Listed, Reader, Store, Version, Wanted
from .trust import Trust, origin_of


class AnonymousStore(Store):
    """Reads through ``store``. Its refusals say that the login was held back."""

    def __init__(self, store: Store, trust: Trust) -> None:
        self._store = store
        self._trust = trust

    def reader(self, url: str, wanted: Wanted) -> Reader:
        return _AnonymousReader(self._store.reader(url, wanted), url, self._trust)

    async def list(self, url: str, enters: Callable[[str], bool] = lambda name: True) -> Sequence[Listed]:
        try:
            return await self._store.list(url, enters)
        except SourceError as error:
            raise self._trust.explain(error, origin_of(url)) from error.__cause__


class _AnonymousReader:
    def __init__(self, reader: Reader, url: str, trust: Trust) -> None:
        self.label = reader.label
        self.host = reader.host
        self._reader = reader
        self._origin = origin_of(url)
        self._trust = trust

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reader, name)  # what only some readers have, such as `encoding`

    async def login(self) -> str:
        return await self._reader.login()

    async def open(self, start: int, end: int | None, held: Version | None) -> Body:
        try:
            return await self._reader.open(start, end, held)
        except SourceError as error:
            raise self._trust.explain(error, self._origin) from error.__cause__
