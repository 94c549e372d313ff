"""Pin a revision to a commit, and list its files."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar
from urllib.parse import urlsplit

import anyio

from ..._core.errors import SourceError
from ..._core.threads import run_io
from ..base import TransientError
from ..http.engines.base import Response
from ..http.refusals import with_reply
from ..http.session import HttpSession, UserHeaders, ask_headers
from ..http.url import HttpUrl
from . import replies
from .address import HubPath
from .replies import HubFile
from .settings import HubSettings

T = TypeVar("T")

_LARGEST_REPLY = 256 << 20  # it is held in memory, and the endpoint may be something else by mistake


class Retry(Protocol):
    def __call__(self, host: str, label: str, send: Callable[[], Awaitable[T]], /) -> Awaitable[T]: ...


class _Listing:
    """The pages read so far."""

    def __init__(self, first: str) -> None:
        self.entries: dict[str, HubFile | None] = {}
        self.next: str | None = first
        self.read: set[str] = set()


class Hub:
    """What one run knows of the Hub. Its ``settings`` come from the environment at first use, unless they are set."""

    def __init__(self, session: HttpSession, *, takes_headers: bool = True) -> None:
        self.session = session
        self.takes_headers = takes_headers  # the user's, beside its own token
        self.settings: HubSettings | None = None
        self.commits: dict[HubPath, str] = {}
        self.pinning: defaultdict[HubPath, anyio.Lock] = defaultdict(anyio.Lock)
        self.folders: dict[HubPath, _Listing] = {}

    async def client(self, secrets: Sequence[UserHeaders], retry: Retry) -> HubClient:
        if self.settings is None:
            self.settings = await run_io(HubSettings.read)
        return HubClient(self, self.settings, secrets, retry)


class HubClient:
    """Raises ``SourceError``. The token, and ``secrets`` over it, go to the endpoint's origin only.

    Each request goes through ``retry``, so a listing goes on from the page that failed.
    """

    def __init__(self, hub: Hub, settings: HubSettings, secrets: Sequence[UserHeaders], retry: Retry) -> None:
        self.settings = settings
        self.secrets = [settings.headers, *secrets]
        self._hub = hub
        self._retry = retry

    async def pin(self, where: HubPath) -> HubPath:
        """``where`` at the commit that its revision had when this run first asked."""
        if where.is_pinned:
            return where
        hub = self._hub
        top = where._replace(path="")
        if top not in hub.commits:
            async with hub.pinning[top]:
                if top not in hub.commits:
                    url = f"{self.settings.endpoint}{top.revision_api}?expand=sha"  # or it names every file
                    hub.commits[top], _ = await self._get(where, url, replies.commit_in)
        return where._replace(revision=hub.commits[top])

    async def files(self, folder: HubPath) -> list[HubFile]:
        """All the files beneath a pinned folder, sorted by path."""
        listing = _Listing(f"{self.settings.endpoint}{folder.tree_api}?recursive=true")
        while listing.next:
            await self._read_page(folder, listing)
        return sorted(filter(None, listing.entries.values()))

    async def find(self, where: HubPath) -> HubFile | None:
        """The file at a pinned path, or None if that is a folder. Files in one folder share their requests."""
        if not where.path:
            return None
        parent = where._replace(path=where.path.rpartition("/")[0])
        listing = self._shallow(parent)
        while where.path not in listing.entries:
            if not listing.next:
                raise replies.missing(where, where.url)
            await self._read_page(where, listing)
        return listing.entries[where.path]

    async def entries(self, folder: HubPath) -> dict[str, HubFile | None]:
        """What is directly in a pinned folder, by path, with None for a folder."""
        listing = self._shallow(folder)
        while listing.next:
            await self._read_page(folder, listing)
        return listing.entries

    async def login(self) -> str:
        """As a reader's."""
        url = HttpUrl(self.settings.endpoint + "/")
        session = self._hub.session
        return await session.login(url, session.trust.at(url.origin), await ask_headers(self.secrets))

    def check_online(self, label: str) -> None:
        if self.settings.offline:
            raise SourceError(
                f"{label} cannot be fetched: HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is set. Unset it to use the Hub."
            )

    def _shallow(self, folder: HubPath) -> _Listing:
        return self._hub.folders.setdefault(folder, _Listing(self.settings.endpoint + folder.tree_api))

    async def _read_page(self, where: HubPath, listing: _Listing) -> None:
        url = listing.next
        assert url is not None
        entries, following = await self._get(where, url, replies.entries_in)
        if listing.next != url:
            return  # another task has read it meanwhile
        if following == url or following in listing.read:
            raise self._not_a_hub(where, "the pages of its listing go round in a circle")
        listing.read.add(url)
        listing.entries |= entries
        listing.next = following

    async def _get(self, where: HubPath, url: str, parse: Callable[[Any], T]) -> tuple[T, str | None]:
        """The parsed reply, and the URL of the next page."""
        self.check_online(where.url)
        request = HttpUrl(url)
        return await self._retry(request.host, where.url, partial(self._get_once, where, request, parse))

    async def _get_once(self, where: HubPath, url: HttpUrl, parse: Callable[[Any], T]) -> tuple[T, str | None]:
        label = where.url
        endpoint = self.settings.endpoint
        body = bytearray()
        response = await self._hub.session.request(
            "GET",
            url,
            {"accept-encoding": "identity"},
            label=label,
            trust=self._hub.session.trust.at(HttpUrl(endpoint).origin),
            secrets=self.secrets,
        )
        try:
            if response.status != 200:
                raise await with_reply(replies.refusal(where, label, endpoint, response), response)
            while chunk := await response.read():
                body += chunk
                if len(body) > _LARGEST_REPLY:
                    raise self._not_a_hub(where, "its reply is far too long")
        finally:
            await response.aclose()
        try:
            return parse(json.loads(body)), _next_page(url, response)
        except PermissionError:
            raise replies.gated(where, label, endpoint) from None
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            if isinstance(error, json.JSONDecodeError | UnicodeError) and body[:1] in b"[{":
                raise TransientError(f"{label}: the Hub's reply was cut short") from None
            raise self._not_a_hub(where, "its reply is not what the Hub sends") from None

    def _not_a_hub(self, where: HubPath, why: str) -> SourceError:
        endpoint = self.settings.endpoint
        return SourceError(f"{where.url} cannot be read from {endpoint}: {why}. Check HF_ENDPOINT, and any proxy.")


def _next_page(url: HttpUrl, response: Response) -> str | None:
    """The page after ``url``. Only the link's query is used, since a mirror passes on links to the Hub itself."""
    link = replies.next_page(response)
    if link is None:
        return None
    return HttpUrl(f"{url.text.partition('?')[0]}?{urlsplit(link).query}").text
