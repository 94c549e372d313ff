"""The Hub as a store, which is only read. Its listings are the client's, since they come with checksums."""

from __future__ import annotations

from ..._core.errors import SourceError
from ..._core.redact import redact
from ..base import Reader, Store, Wanted
from .client import Hub
from .read import HubReader


class HubStore(Store):
    def __init__(self, hub: Hub) -> None:
        self.hub = hub

    def reader(self, url: str, wanted: Wanted) -> Reader:
        headers = wanted.headers if self.hub.takes_headers else ()
        try:
            return HubReader(self.hub, url, wanted.name, headers, wanted.size)
        except ValueError as error:
            raise SourceError(f"{redact(url)} cannot be used: {error}.") from None

    def _read_only(self, url: str) -> SourceError:
        return SourceError(f"{redact(url)} cannot be written: the Hub is only read. Upload to it with `hf upload`.")
