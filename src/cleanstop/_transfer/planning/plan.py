"""Turn what the user gave into named files, no sooner than they are needed."""

from __future__ import annotations

import os
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Collection, Iterable, Iterator, Mapping
from contextlib import aclosing
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from ..._backends.cloud import buckets as cloud
from ..._backends.local import list_folder
from ..._core.errors import SourceError, SpaceError
from ..._core.tasks import IteratorScope
from ..._core.threads.calls import run_in_thread
from ..._core.threads.stop import check_cancelled
from ..._core.urls import is_local, local_path, scheme_of
from ..._disk.target import StrPath
from ..context import Context
from ..destination.folder import Destination
from ..options import Options
from ..retries import begin, retried
from ..source import Source, plain_source
from ..stall import StallTimer
from . import braces, names
from .plain import PlainUrls

SourceLike: TypeAlias = Source | StrPath
Sources: TypeAlias = SourceLike | Iterable[SourceLike] | AsyncIterable[SourceLike]

_BATCH = 256  # files named in one trip to a thread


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


class Plan:
    def __init__(self, sources: Sources, options: Options, destination: Destination) -> None:
        if isinstance(sources, Mapping):
            raise TypeError("sources cannot be a mapping; give a list of Source(url, path)")
        many = isinstance(sources, Iterable | AsyncIterable) and not isinstance(sources, str | bytes)
        self._sources: Any = sources if many else [as_source(sources)]
        self._options = options
        self._destination = destination
        self._expander = SourceExpander(options, lambda: os.fspath(destination.shown))
        self._share = Share(options)

    async def batches(self, context: Context) -> AsyncGenerator[list[Item]]:
        """A collection is checked whole before its first item; an iterator or a long range, as slots come free."""
        sources, resolved = self._sources, isinstance(self._sources, Collection)
        if resolved:
            first, sources = await run_in_thread(self._whole, context)
            yield first
        async with aclosing(_one_by_one(sources)) as remaining:
            async for given in remaining:
                if not resolved and (item := self._expander.plain_item(given)):
                    yield [item] if self._share.takes(item) else []
                    continue
                source = given if resolved else self._expander.resolve(given)
                if is_prefix(source):
                    yield await run_in_thread(self._checked, context, await self._expander.listed(source, context))
                    continue
                items = filter(self._share.takes, self._expander.items(source))
                if _is_local(source) or braces.is_range(source):
                    while batch := await run_in_thread(list, islice(items, _BATCH)):
                        yield batch
                else:
                    yield list(items)

    def _whole(self, context: Context) -> tuple[list[Item], list[Source]]:
        items, later = self._expander.up_front(self._sources)
        ours = self._checked(context, items)
        context.expect(self._share.among_next(sum(braces.count(each) for each in later if not is_prefix(each))))
        return ours, later

    def _checked(self, context: Context, items: list[Item]) -> list[Item]:
        """This rank's share; or, if the run is bound to stop, only the item that will stop it."""
        stops = self._options.errors == "raise"
        if stops and (doomed := next((item for item in items if item.error), None)):
            return [doomed]
        items = self._share.of(items)
        context.expect(len(items))
        return [doomed] if stops and (doomed := self._too_big(items)) else items

    def _too_big(self, items: list[Item]) -> Item | None:
        destination = self._destination

        def exists(name: str) -> bool:
            return destination.may_hold(path := destination.path(name)) and os.path.lexists(path)

        new = [
            item for item in items if item.size and item.name and not exists(names.shape(item.name, self._options).name)
        ]
        if total := sum(item.size or 0 for item in new):
            what = (
                f"Fetching {len(new):,} of the files into {destination.shown}" if len(new) > 1 else str(new[0].source)
            )
            try:
                destination.space.check_quota(total, what)
                destination.space.check_disk(destination.root, total, what)
            except SpaceError as error:
                return new[-1]._replace(error=error)
        return None


class Share:
    """Deals files out to the ranks in turn."""

    def __init__(self, options: Options) -> None:
        self._rank, self._ranks = options.rank, options.world_size
        self._dealt = 0

    def takes(self, item: Item) -> bool:
        if item.error is not None:  # perhaps only here, as when a listing fails: no other rank would report it
            return True
        self._dealt += 1
        return (self._dealt - 1) % self._ranks == self._rank

    def of(self, items: list[Item]) -> list[Item]:
        """By name, so that nodes agree even if their lists are in another order."""
        if self._ranks == 1:
            return items
        return list(filter(self.takes, sorted(items, key=lambda item: item.name or "")))

    def among_next(self, files: int) -> int:
        return len(range((self._rank - self._dealt) % self._ranks, files, self._ranks))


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
            if item is None or number % _BATCH == 0:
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
        from ..._backends.cloud.read import Listing

        listing = Listing(context.backends.buckets, prefix.url)

        async def attempt() -> None:
            more = True
            while more:
                with StallTimer(listing.label, 1):  # a page in each window
                    more = await listing.more()

        def name_all() -> list[Item]:
            folder = f"{prefix.path}/" if prefix.path else ""
            return [
                item for url, name, size in listing.files() for item in self._named(_saved_as(url, folder + name), size)
            ]

        try:
            await retried(begin(context.settings, listing.label), attempt)
        except (SourceError, ImportError) as error:
            return [Item(prefix, None, error)]
        nothing = SourceError(f"{prefix} holds no objects. Check the prefix.", 404)
        return await run_in_thread(name_all) or [Item(prefix, None, nothing)]

    def _files(self, source: Source) -> Iterator[Item]:
        try:
            if not _is_local(source):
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
            name = names.name_of(source, self._options.base_url)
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


def _is_local(source: Source) -> bool:
    return source._stream is None and is_local(source.url)


async def _one_by_one(sources: Iterable[Any] | AsyncIterable[Any]) -> AsyncGenerator[Any]:
    if not isinstance(sources, AsyncIterable):
        for given in sources:
            yield given
        return
    iterator, scope = aiter(sources), IteratorScope()
    try:
        async for given in iterator:
            yield given
    finally:
        await scope.close(iterator)
