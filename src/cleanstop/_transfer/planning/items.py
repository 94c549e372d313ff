"""The files that a source stands for, each with a name of its own."""

from __future__ import annotations

import os
from collections.abc import AsyncIterable, Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from ..._backends.cloud import buckets as cloud
from ..._backends.local import list_folder
from ..._core.errors import SourceError
from ..._core.threads.calls import run_in_thread
from ..._core.threads.stop import check_cancelled
from ..._core.urls import is_local, local_path, scheme_of
from ..._disk.target import StrPath
from ..context import Context
from ..options import Options
from ..source import Source, plain_source, set_listed
from ..stall import StallTimer
from . import braces, names
from .plain import PlainUrls

SourceLike: TypeAlias = Source | StrPath
Sources: TypeAlias = SourceLike | Iterable[SourceLike] | AsyncIterable[SourceLike]

NAMED_AT_ONCE = 256  # files named in one trip to a thread


class Item(NamedTuple):
    """A file to fetch, or with an ``error`` one that cannot be."""

    source: Source
    name: str | None
    error: Exception | None = None
    size: int | None = None  # if known up front
    reported: bool = True  # a marker is no file of the user's, so the report has it only if it fails


def as_source(given: Any) -> Source:
    if isinstance(given, Source):
        return given
    if not isinstance(given, str | os.PathLike) and type(given).__name__ != "URL":
        raise TypeError(f"a source must be a URL, a path or a Source, not {type(given).__name__}")
    return Source(given)


class SourceExpander:
    """Gives each source its files and each file a name of its own. ``dest()`` is left out of local folders."""

    def __init__(self, options: Options, dest: Callable[[], str]) -> None:
        self._options = options
        self._dest = dest
        self._names = names.Names()
        self._plain = PlainUrls(options.base_url)
        self._renames = options.decompress or options.extract

    def plain_item(self, given: Any) -> Item | None:
        """The file of an ordinary HTTP source. None for any other, or if its name is taken: use ``items`` then."""
        source, name = given, getattr(given, "_plain_name", None)
        if self._options.keep_paths:
            return None
        if type(given) is str:
            if not (found := self._plain.locate(given, None)):
                return None
            url, name = found
            source = plain_source(url, name, None, None, None)
        elif type(given) is not Source:
            return None
        elif name is None or (source.path is None and (self._options.base_url is not None or "/" in name)):
            # Without a path, a name that was found before holds only if neither run has a base URL.
            special = source.mirrors or any(source._traits)
            if special or not (found := self._plain.locate(source.url, source.path)):
                return None
            url, name = found
            source = source if url == source.url else source._replace(url=url)
        try:
            is_new = self._names.claim(names.shape(name, self._options).name if self._renames else name, source)
        except SourceError:
            return None
        return tuple.__new__(Item, (source, name, None, source.size, True)) if is_new else None

    def resolve(self, given: Any) -> Source:
        source, base_url = as_source(given), self._options.base_url
        if source._literal and base_url is not None:
            source = source._replace(url=names.url_for(base_url, source.url), _literal=False)
        return names.resolve(source, base_url)

    def up_front(self, sources: Iterable[Any]) -> tuple[list[Item], list[Source]]:
        """The files of a collection, but for long ranges and prefixes, which stay sources. Blocks."""
        items: list[Item] = []
        later: list[Source] = []
        for number, given in enumerate(sources):
            if item := self.plain_item(given):
                items.append(item)
            elif is_prefix(source := self.resolve(given)) or _is_long_range(source):
                later.append(source)
            else:
                items += self.items(source)
            if item is None or number % NAMED_AT_ONCE == 0:
                check_cancelled()
        if self._options.world_size > 1:
            later.sort(key=lambda source: (is_prefix(source), source.url, source.path or ""))
        return items, later

    def items(self, source: Source) -> Iterator[Item]:
        """The files that a resolved source stands for. Blocks if it is local; never uses the network."""
        try:
            if not braces.is_range(source):
                yield from self._files(source)
                return
            for one in braces.expand(source):
                check_cancelled()
                yield from self._files(one)
        except SourceError as error:
            yield Item(source, None, error)
        except ValueError as error:
            yield Item(source, None, SourceError(f"{source} cannot be expanded: {error}"))

    async def listed(self, prefix: Source, context: Context) -> list[Item]:
        """The files beneath a cloud prefix."""
        from ..._backends.cloud.listing import Listing

        listing = Listing(context.backends.buckets, prefix.url)

        async def read_page() -> bool:
            with StallTimer(listing.label, 1):  # a page in each window
                return await listing.more()

        def name_all() -> list[Item]:
            folder = f"{prefix.path}/" if prefix.path else ""
            if self._options.keep_paths and not folder:
                folder = names.split(prefix.url)[1].removeprefix("/")
            items: list[Item] = []
            for url, name, version in listing.files():
                source = _saved_as(url, folder + name)
                set_listed(source, version)
                items += self._named(source, version.size)
            return items

        try:
            while await context.request(listing.host, listing.label, read_page):
                pass
        except (SourceError, ImportError) as error:
            return [Item(prefix, None, error)]
        nothing = SourceError(f"{prefix} holds no objects. Check the prefix.", 404)
        return await run_in_thread(name_all) or [Item(prefix, None, nothing)]

    def _files(self, source: Source) -> Iterator[Item]:
        try:
            if not is_local_source(source):
                yield from self._named(source)
            elif os.path.isdir(path := local_path(source.url)):
                prefix = f"{source.path}/" if source.path else ""
                for file, name, size in list_folder(path, skip=self._dest()):
                    yield from self._named(_saved_as(Path(file), prefix + name), size)
            else:
                yield from self._named(source, os.path.getsize(path) if os.path.isfile(path) else None)
        except (OSError, ValueError) as error:
            yield Item(source, None, SourceError(f"{source} cannot be read: {error}"))

    def _named(self, source: Source, size: int | None = None) -> Iterator[Item]:
        try:
            name = names.name_of(source, self._options.base_url, self._options.keep_paths)
            if self._names.claim(names.shape(name, self._options).name, source):
                yield Item(source, name, None, size if source.size is None else source.size)
        except SourceError as error:
            yield Item(source, None, error)


def _saved_as(location: StrPath, name: str) -> Source:
    """For a name from a listing, where a folder may really be called ``http:``."""
    source = Source(location)
    source._set(path=name)
    return source


def is_prefix(source: Source) -> bool:
    return scheme_of(source.url) in cloud.SCHEMES and (source.url.endswith("/") or not cloud.split(source.url)[1])


def _is_long_range(source: Source) -> bool:
    try:
        return braces.is_range(source) and braces.count(source) > braces.FEW
    except ValueError:
        return False  # expanding it gives the error at once


def is_local_source(source: Source) -> bool:
    return source._stream is None and is_local(source.url)
