"""The files that a source stands for, each with a name of its own."""

from __future__ import annotations

import os
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import anyio

from ..._core.errors import SourceError
from ..._core.threads import check_cancelled, run_io
from ..._core.urls import as_text, is_local, local_path, scheme_of
from ..._disk.target import StrPath
from ..._formats.patterns import NameFilter
from ..._stores.base import Listed
from ..._stores.buckets import buckets
from ..._stores.fsspec import needs_fsspec
from ..._stores.local import list_folder
from ..session import CallSession
from ..settings import Choice, Steps
from ..source import Source, is_unchecked_on_hub, plain_source, refusal_under_allow, set_listed
from . import braces, names, remote
from .listing import ANY_NAME, Listing, Reach
from .names import PlainUrls

SourceLike: TypeAlias = Source | StrPath
Sources: TypeAlias = SourceLike | Iterable[SourceLike] | AsyncIterable[SourceLike]

NAMED_AT_ONCE = 256  # files named in one trip to a thread


class Item(NamedTuple):
    """A file to fetch, or with an ``error`` one that cannot be."""

    source: Source
    name: str | None
    error: Exception | None = None
    size: int | None = None  # if known up front


def as_source(given: Any) -> Source:
    if isinstance(given, Source):
        return given
    if not isinstance(as_text(given), str | os.PathLike):
        raise TypeError(f"a source must be a URL, a path or a Source, not {type(given).__name__}")
    return Source(given)


class SourceExpander:
    """Gives each source its files and each file a name of its own. ``dest()`` is left out of folders and prefixes."""

    is_guarded = False  # by ``allow``: nothing is listed or expanded

    def __init__(
        self,
        choice: Choice,
        steps: Steps | None = None,
        dest: Callable[[], str] = str,
        selection: Selection | None = None,
        *,
        unique_names: bool = True,
    ) -> None:
        self.selection = selection or Selection(choice)
        self.listing = Listing() if choice.delete else None
        self._choice = choice
        self._steps = steps = steps or Steps()
        self._dest = dest
        folder = dest()
        self.names = names.Names(folder if unique_names and folder and not scheme_of(folder) else None)
        self._claim = self.names.claim if unique_names else lambda name, source: True
        self._plain = PlainUrls(choice.base_url)
        self._renames = steps.renames

    def plain_item(self, given: Any) -> Item | None:
        """The file of an ordinary HTTP source. None for any other, or if it is not simply taken: use ``items`` then."""
        source, name = given, getattr(given, "_plain_name", None)
        if self._choice.keep_paths or self.listing is not None:
            return None
        if type(given) is str:
            if not (found := self._plain.locate(given, None)):
                return None
            url, name = found
            source = plain_source(url, name, None, None, None)
        elif type(given) is not Source:
            return None
        elif name is None or (source.path is None and (self._choice.base_url is not None or "/" in name)):
            # Without a path, a name that was found before holds only if neither run has a base URL.
            special = source.mirrors or any(source._traits)
            if special or not (found := self._plain.locate(source.url, source.path)):
                return None
            url, name = found
            source = source if url == source.url else source._replace(url=url)
        if self.selection.active and not self.selection.takes(name, source):
            return None
        final = self._steps.shape(name).name if self._renames else name
        if self.names.must_look(final):
            return None
        try:
            is_new = self._claim(final, source)
        except SourceError:
            return None
        return tuple.__new__(Item, (source, name, None, source.size)) if is_new else None

    def resolve(self, given: Any) -> Source:
        return names.resolve_given(as_source(given), self._choice.base_url)

    def must_list(self, source: Source) -> bool:
        return not self.is_guarded and needs_listing(source)

    def up_front(self, sources: Iterable[Any]) -> tuple[list[Item], list[Source]]:
        """The files of a collection, but for long ranges and prefixes, which stay sources. Blocks."""
        items: list[Item] = []
        later: list[Source] = []
        for number, given in enumerate(sources):
            if item := self.plain_item(given):
                items.append(item)
            elif self.must_list(source := self.resolve(given)) or (not self.is_guarded and _is_long_range(source)):
                later.append(source)
            else:
                items += self.items(source)
            if item is None or number % NAMED_AT_ONCE == 0:
                check_cancelled()
        if self._choice.world_size > 1:
            later.sort(key=lambda source: (needs_listing(source), source.url, source.path or ""))
        return items, later

    def items(self, source: Source) -> Iterator[Item]:
        """The files that a resolved source stands for. Never uses the network, but ``may_block``."""
        try:
            if source._problem:
                raise SourceError(source._problem)
            if self.is_guarded and (refusal := refusal_under_allow(source)):
                raise refusal
            if not braces.is_range(source):
                yield from self._files(source)
                return
            for one in braces.expand(source):
                check_cancelled()
                yield from self._files(one)
        except SourceError as error:
            yield self._failed(source, error)
        except ValueError as error:
            yield self._failed(source, SourceError(f"{source} cannot be expanded: {error}"))

    def may_block(self, source: Source) -> bool:
        if is_local_source(source) or braces.is_range(source):
            return True
        try:
            name = names.name_of(source, self._choice.base_url, self._choice.keep_paths)
            return self.names.must_look(self._steps.shape(name).name)
        except (SourceError, ValueError):  # ``items`` gives the error
            return False

    def unmatched(self) -> list[Item]:
        """Once every source is expanded: an item with the error, if ``include`` and ``exclude`` left nothing."""
        failure = self.selection.failure()
        return [] if failure is None else [Item(failure[0], None, failure[1])]

    async def listed(self, source: Source, session: CallSession) -> list[Item]:
        """The files of a source that ``needs_listing``."""

        def name_all(files: Sequence[Listed], reach: Reach) -> list[Item]:
            items: list[Item] = []
            own = _inner_prefix(self._dest(), glob.folder if glob else source.url)
            for url, name, version in files:
                if own and "/".join(buckets.split(url)).startswith(own):
                    continue
                file = _saved_as(url, reach.folder + name)
                file._set(_homes=source._homes)
                set_listed(file, version)
                items += self._named(file, version.size, reach)
            return items

        def enters(name: str) -> bool:
            if self.selection.filter.excludes_all_in(folder + name):
                left_out.append(name)
                self.selection.source = source
                return False
            return True

        glob = remote.remote_glob(source)
        left_out: list[str] = []
        try:
            if is_unchecked_on_hub(source):
                return await self._listed_on_hub(source, session)
            if glob is not None and braces.is_range(source):
                return [item for one in braces.expand(source) for item in await self.listed(one, session)]
            if is_prefix(source):
                folder = self._folder_for(source)
                files = await remote.files_beneath(source.url, source, session, enters, may_be_absent=bool(glob))
                if files or left_out:
                    return await run_io(name_all, files, Reach(folder))
            elif glob is None or await remote.may_exist(source, session):
                return await run_io(list, self._named(source))
            if glob is None:
                raise SourceError(f"{source} holds no objects. Check the prefix.", 404)
            if not (files := await remote.files_matching(glob, source, session)):
                raise remote.no_match(source)
            return await run_io(name_all, files, Reach(self._folder_for(source, glob), glob))
        except (SourceError, ImportError) as error:
            return [self._failed(source, error)]
        except ValueError as error:
            return [self._failed(source, SourceError(f"{source} cannot be expanded: {error}"))]

    async def _listed_on_hub(self, source: Source, session: CallSession) -> list[Item]:
        from . import hub

        items: list[Item] = []
        if braces.is_range(source):
            for one in braces.expand(source):
                await anyio.lowlevel.checkpoint()  # most are found without a request
                items += await self.listed(one, session)
                if items and items[-1].error and self._choice.errors == "raise":
                    break
            return items
        glob = remote.remote_glob(source)
        try:
            if file := await hub.as_file(source, session):
                return await run_io(list, self._named(file))
            glob = None  # a folder has this very name
        except SourceError as error:
            if glob is None or error.status not in (400, 404):
                raise
        if not (files := await hub.files_beneath(source, glob, session)):
            raise remote.no_match(source) if glob else SourceError(f"{source} holds no files. Check the revision.", 404)
        folder = self._folder_for(source._replace(url=source.url.rstrip("/") + "/"), glob)

        def name_all() -> list[Item]:
            named = (file._replace(path=f"{folder}{file.path}") for file in files)
            return [item for file in named for item in self._named(file, None, Reach(folder, glob))]

        return await run_io(name_all)

    def _folder_for(self, source: Source, glob: remote.Glob | None = None) -> str:
        """What goes before the relative name of each of its files."""
        choice = self._choice
        if glob is not None:  # as if each had been given
            return names.name_of(source._replace(url=glob.folder + "x"), choice.base_url, choice.keep_paths)[:-1]
        if source.path:
            return f"{source.path}/"
        return names.split(source.url)[1].removeprefix("/") if choice.keep_paths and not is_local(source.url) else ""

    def _files(self, source: Source) -> Iterator[Item]:
        try:
            if not is_local_source(source):
                yield from self._named(source)
            elif os.path.isdir(path := local_path(source.url)):
                yield from self._local_files(source, path, None)
            elif glob := remote.local_glob(source):
                yield from self._local_files(source, glob.folder or ".", glob)
            else:
                yield from self._named(source, os.path.getsize(path) if os.path.isfile(path) else None)
        except (OSError, ValueError) as error:
            yield self._failed(source, SourceError(f"{source} cannot be read: {error}"))

    def _local_files(self, source: Source, top: str, glob: remote.Glob | None) -> Iterator[Item]:
        folder, matched = self._folder_for(source, glob), False
        self.selection.source = source

        def enters(name: str) -> bool:
            return (glob is None or glob.may_match_in(name)) and not self.selection.filter.excludes_all_in(
                folder + name
            )

        for file, name, size in list_folder(top, self._dest(), enters) if os.path.isdir(top) else ():
            if glob is None or glob.matches(name):
                matched = True
                yield from self._named(_saved_as(Path(file), folder + name), size, Reach(folder, glob))
        if glob is not None and not matched:
            raise remote.no_match(source)

    def _named(self, source: Source, size: int | None = None, reach: Reach = ANY_NAME) -> Iterator[Item]:
        """Every file passes here or through ``plain_item``, so these two apply ``include`` and ``exclude``."""
        selection = self.selection
        try:
            name = names.name_of(source, self._choice.base_url, self._choice.keep_paths)
        except SourceError as error:
            if not selection.active or selection.takes(names.own_name(source), source):
                yield Item(source, None, error)
            return
        if selection.active and not selection.takes(name, source):
            return
        if self.listing is not None:
            self.listing.add(source, name, reach)
        try:
            if self._claim(self._steps.shape(name).name, source):
                yield Item(source, name, None, size if source.size is None else source.size)
        except SourceError as error:
            yield Item(source, None, error)

    def _failed(self, source: Source, error: Exception) -> Item:
        self.selection.found = True
        return Item(source, None, error)


def _saved_as(location: StrPath, name: str) -> Source:
    """For a name from a listing, where a folder may really be called ``http:``."""
    source = Source(location)
    source._set(path=name)
    return source


def _inner_prefix(dest: str, listed: str) -> str | None:
    """``dest`` as a prefix, if it is in a bucket and deeper than the prefix that is ``listed``."""
    if scheme_of(dest) not in buckets.SCHEMES:
        return None
    inner, outer = ("/".join(buckets.split(url)).removesuffix("/") + "/" for url in (dest, listed))
    return inner if inner != outer and inner.startswith(outer) else None


def is_prefix(source: Source) -> bool:
    if is_unchecked_on_hub(source):
        return names.split(source.url)[1].endswith("/")
    if needs_fsspec(source.url):
        return source.url.endswith("/")
    return scheme_of(source.url) in buckets.SCHEMES and (source.url.endswith("/") or not buckets.split(source.url)[1])


def needs_listing(source: Source) -> bool:
    """Whether only its store can tell which files it stands for."""
    return is_unchecked_on_hub(source) or is_prefix(source) or remote.remote_glob(source) is not None


def _is_long_range(source: Source) -> bool:
    try:
        return braces.is_range(source) and braces.count(source) > braces.FEW
    except ValueError:
        return False  # expanding it gives the error at once


def is_local_source(source: Source) -> bool:
    return source._stream is None and is_local(source.url)


class Selection:
    """Says which names are wanted, and remembers whether any was."""

    def __init__(self, choice: Choice) -> None:
        self.filter = NameFilter(choice.include, choice.exclude)
        self.active = bool(self.filter)
        self.source: Source | None = None  # one that was looked at, for the failure to be reported under
        self.found = False  # a wanted file, or a failure that may hide one
        self._example = "folder/file.txt"

    def takes(self, name: str, source: Source) -> bool:
        if self.filter.matches(name):
            self.found = True
            return True
        self.source, self._example = self.source or source, name
        return False

    def failure(self) -> tuple[Source, SourceError] | None:
        """Once every source is expanded: a source and the error, if the patterns left nothing."""
        if not self.active or self.found or self.source is None:
            return None
        return self.source, SourceError(self.filter.nothing_matched("the sources", self._example))
