"""``Source``: one thing to fetch."""

from __future__ import annotations

import os
from collections.abc import AsyncIterable, Callable, Iterable
from dataclasses import dataclass
from itertools import repeat
from pathlib import PurePath
from typing import Any, NamedTuple

from .._core import units
from .._core.errors import NotAllowed
from .._core.redact import redact
from .._core.urls import as_text
from .._disk.target import StrPath, local_path
from .._formats import checksums
from .._retry.callables import require_function
from .._stores.allow import check_literal
from .._stores.base import Version
from .._stores.http.session import UserHeaders, checked_headers
from .._stores.http.url import Origin


class _Traits(NamedTuple):
    """What few sources have. The others share one instance, which saves 30 MiB in a million."""

    local: bool = False  # given as a path object, so never relative to a base URL
    literal: bool = False  # a file name from a manifest, to be quoted once the base URL is known
    base: str | None = None  # of a range from a manifest: its names are the paths below this URL
    last: bool = False  # an index: fetched only once all the other files are in
    stream: tuple[Callable[[int], Any], bool] | None = None
    shards: tuple[Source, ...] = ()  # of an index: the files that it vouches for
    problem: str | None = None  # it stands for a manifest's line that cannot be read, and fails with this
    homes: tuple[Origin, ...] | None = None  # if it leads where the caller did not: what the run's secrets are for


_NO_TRAITS, _LOCAL = _Traits(), _Traits(local=True)


class _Checked:
    """Slots that are no fields, so not compared, copied or pickled. ``plain_source`` and ``set_listed`` fill them."""

    __slots__ = ("_listed", "_plain_name")


@dataclass(frozen=True, slots=True, init=False, repr=False)
class Source(_Checked):
    """A URL, local file or folder to fetch, with what you know about it, such as its checksum.

    It is immutable. ``str()`` and ``repr()`` leave out passwords and query values.

    Args:
        url: A URL or a local path. A relative one is joined to the run's ``base_url``, unless it is a ``Path``.
        path: The name to save it under, relative to the destination. By default it comes from ``url``.
        checksum: ``"algorithm:hex"``, such as ``"sha256:9f86..."``, or the bare hex of MD5, SHA-1 or SHA-2. It is of
            the source's own bytes, before any decompression.
        size: The exact size of those bytes. If ``checksum`` matches, another size is no error.
        mirrors: Other URLs or local files with the same content, tried in order if ``url`` fails.
        headers: Request headers for this source, or a function that returns them. Only its own origin, and the
            run's ``trusted_hosts``, get them.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: ``url`` or ``path`` is empty, or ``checksum`` or ``size`` cannot be parsed.

    Examples:
        ```python
        await ingest(Source("https://example.com/a.csv", "train/a.csv"), "data")
        ```
    """

    url: str
    path: str | None
    checksum: str | None
    size: int | None
    mirrors: tuple[str, ...]
    headers: UserHeaders | None
    _traits: _Traits

    _local = property(lambda self: self._traits.local)
    _literal = property(lambda self: self._traits.literal)
    _base = property(lambda self: self._traits.base)
    _last = property(lambda self: self._traits.last)
    _shards = property(lambda self: self._traits.shards)
    _problem = property(lambda self: self._traits.problem)
    _homes = property(lambda self: self._traits.homes)
    _stream = property(lambda self: self._traits.stream)

    def __init__(
        self,
        url: StrPath,
        path: StrPath | None = None,
        *,
        checksum: str | None = None,
        size: units.Size | None = None,
        mirrors: Iterable[StrPath] = (),
        headers: UserHeaders | None = None,
    ) -> None:
        if headers is not None and not callable(headers):
            headers = checked_headers(headers)
        mirrors = as_text(mirrors)
        if path is not None:
            path = local_path(path.as_posix() if isinstance(path, PurePath) else _location(path, "path"))
        self._set(
            url=_location(url, "url"),
            path=path,
            checksum=None if checksum is None else checksums.parse(checksum),
            size=None if size is None else units.size(size, "size"),
            mirrors=tuple(map(_location, [mirrors] if isinstance(mirrors, str) else mirrors, repeat("mirrors"))),
            headers=headers,
            _traits=_LOCAL if type(url) is not str and isinstance(url, os.PathLike) else _NO_TRAITS,
        )

    @classmethod
    def from_stream(
        cls,
        factory: Callable[[int], AsyncIterable[bytes]],
        path: StrPath,
        *,
        checksum: str | None = None,
        size: units.Size | None = None,
        resumable: bool = False,
    ) -> Source:
        """Make a source from your own async iterator of bytes, such as a database export.

        Each iterator is closed when it is no longer needed, also on cancellation.

        Args:
            factory: Called as ``factory(offset)``, it returns an async iterator of the bytes from that offset on. It is
                called again for each retry.
            path: The name to save it under, relative to the destination.
            checksum: As for ``Source``.
            size: As for ``Source``.
            resumable: Whether ``factory`` can start in the middle. If false, ``offset`` is always 0.

        Raises:
            TypeError: ``factory`` is not a function.
        """
        require_function(factory, "factory")
        source = cls(f"stream:{_location(path, 'path')}", path, checksum=checksum, size=size)
        source._set(_stream=(factory, resumable))
        return source

    @property
    def _required_size(self) -> int | None:
        """The size that the file must have. A checksum outranks it, but for Git's, of which it is a part."""
        return self.size if self.checksum is None or self.checksum.startswith(checksums.GIT) else None

    def _set(self, **values: Any) -> None:
        for name, value in values.items():
            if name in Source.__slots__:
                object.__setattr__(self, name, value)
            elif value != getattr(self, name):
                object.__setattr__(self, "_traits", self._traits._replace(**{name.removeprefix("_"): value}))

    def _replace(self, **changes: object) -> Source:
        other = object.__new__(type(self))  # copy.copy takes several times as long, for each line of a manifest
        for name in Source.__slots__:
            object.__setattr__(other, name, getattr(self, name))
        other._set(**changes)
        return other

    def __hash__(self) -> int:
        return hash((self.url, self.path))

    def __str__(self) -> str:
        return self.url if hasattr(self, "_plain_name") and "?" not in self.url else redact(self.url)

    def __repr__(self) -> str:
        known = (f", {name}={value!r}" for name in ("path", "checksum", "size") if (value := getattr(self, name)))
        return f"Source({str(self)!r}{''.join(known)})"


class _Unfrozen(_Checked):
    """Has the layout of a ``Source``, whose frozen fields take five times as long to set."""

    __slots__ = Source.__slots__


def plain_source(url: str, name: str, path: str | None, checksum: str | None, size: int | None) -> Source:
    """A source from values that are checked already. ``url`` and ``name`` are from ``PlainUrls.locate``."""
    source: Any = _Unfrozen()
    source.url = url
    source.path = path
    source.checksum = checksum
    source.size = size
    source.mirrors = ()
    source.headers = None
    source._traits = _NO_TRAITS
    source._plain_name = name
    source.__class__ = Source
    return source  # type: ignore[no-any-return]


def set_listed(source: Source, version: Version) -> None:
    """Note the size, time and ETag that a listing of this run gave for ``source``, which may spare a request."""
    object.__setattr__(source, "_listed", version)


def refusal_under_allow(source: Source) -> NotAllowed | None:
    """Ask before a source is looked at in any way: even a local path's absence is news to a stranger."""
    try:
        for location in (source.url, *source.mirrors):
            check_literal(location)
    except NotAllowed as error:
        return error
    return None


def is_unchecked_on_hub(source: Source) -> bool:
    """An ``hf://`` source that lacks what verifies it. The Hub knows that, and whether it is a file at all."""
    if source.url[:5].lower() != "hf://":
        return False
    return source.checksum is None or (source.size is None and source.checksum.startswith(checksums.GIT))


def _location(value: object, name: str) -> str:
    if type(value) is str and value:
        return value
    value = as_text(value)
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be text or a path, not {type(value).__name__}")
    if not (text := os.fsdecode(value)):
        raise ValueError(f"{name} is empty")
    return text
