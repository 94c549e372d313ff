"""``read_manifest``: from a list, local or remote, to sources, each checked as a run would check it."""

from __future__ import annotations

import io
import os
import re
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import IO, Any

from ..._core.errors import CleanstopError, ManifestError, SourceError
from ..._core.portal import run_blocking
from ..._core.redact import redact
from ..._core.urls import as_text, is_local, local_path, scheme_of
from ..._disk.locks import retry_if_locked
from ..._disk.target import StrPath
from ..._formats.checksums import Digest
from ..._formats.manifests import forms
from ..._formats.manifests.entries import Entry
from ..._formats.manifests.shards import INDEX
from ..._formats.manifests.text import Text
from ..._formats.names import CONTROL, quoted, safe_name
from ..._retry.policy import RetryPolicy
from ..._stores.buckets import buckets
from ..._stores.fsspec import needs_fsspec
from ..._stores.http.session import UserHeaders
from ..._stores.http.url import HttpUrl
from ..._stores.hub.address import HubPath
from ..._stores.registry import Access
from ..._stores.trust import Trust, origin_of, origins_of
from ..fetch import read_whole
from ..session import CallSession, with_session
from ..settings import Choice, Errors, SessionSettings
from ..source import Source, is_unchecked_on_hub, plain_source
from . import braces, names, remote
from .names import PlainUrls

_NOT_UTF8 = re.compile("[\ud800-\udfff\ufffd]")
_PLAIN_ORIGIN = re.compile(r"https?://[a-zA-Z0-9.-]+")


def read_manifest(
    path: StrPath,
    *,
    base_url: StrPath | None = None,
    keep_paths: bool = False,
    server_names: bool = False,
    errors: Errors = "raise",
    retry: RetryPolicy | None = None,
    headers: UserHeaders | None = None,
    trusted_hosts: str | Iterable[str] | None = None,
    store_options: Mapping[str, Any] | None = None,
) -> list[Source]:
    """The sources that the file or URL ``path`` lists. Its form is recognised from its content.

    It may be a URL a line, a list of checksums, CSV, TSV, JSON, JSON Lines, a dataset's description (Croissant,
    Frictionless, Zenodo, figshare, CKAN, a GitHub release), Metalink, another downloader's list, or an MDS index,
    which is itself the last source. It may be compressed. A checksum or an entry that is not used gives a
    ``UserWarning``.

    A run's credentials do not go to other hosts that a manifest on a server names, unless the run's
    ``trusted_hosts`` has them.

    It blocks; under ``run_in_thread`` it stops within 16 KiB when cancelled.

    Args:
        path: A local file, or an ``http``, ``https``, ``s3``, ``gs`` or ``az`` URL.
        base_url: Where relative entries are; they keep their folders. For a URL, a description or an MDS index it
            defaults to the manifest's folder. Otherwise they stay relative: to the ``base_url`` of the run if it has
            one, else to the current directory.
        keep_paths: Name a remote source that has no path by its URL's whole path.
        server_names: Leave an HTTP source that has no path unnamed, for a run with this option to name.
        errors: With ``"continue"``, a line that cannot be read, or whose name is taken, gives a source too, for the
            run to fail it alone.
        retry: The policy for reading a URL.
        headers: Sent with the request for a URL.
        trusted_hosts: As for ``cleanstop.ingest``.
        store_options: For a manifest in a cloud store.

    Raises:
        ManifestError: With the file, the line and the cause.

    Examples:
        ```python
        await ingest(read_manifest("datapackage.json"), "data")
        ```
    """
    choice = Choice(keep_paths=keep_paths, server_names=server_names, errors=errors)
    access = Access(retry=retry, headers=headers, trusted_hosts=trusted_hosts, store_options=store_options)
    return [source for _, source in read(os.fsdecode(as_text(path)), base_url, choice=choice, access=access)]


def read(
    name: str,
    base_url: StrPath | None,
    file: IO[bytes] | None = None,
    *,
    choice: Choice | None = None,
    access: Access | None = None,
) -> Iterator[tuple[Entry, Source]]:
    """Each source once, with its entry. Reads ``file`` if given, and else opens ``name``."""
    base = None if base_url is None else os.fsdecode(as_text(base_url))
    if base is not None and not scheme_of(base):
        base = os.path.abspath(base)  # so that a run with the same base does not join it on again
    choice = choice or Choice()
    try:
        if file is not None:
            yield from _sources(Origin(file, None), name, base, choice)
        elif not is_local(name):
            content, url = _download(name, access or Access())
            origin = Origin(content, url)
            yield from _bound(_sources(origin, redact(name), base or folder_of(url), choice), url, base)
        else:
            path = local_path(name)
            with retry_if_locked(lambda: open(path, "rb")) as file:
                lasting = os.path.isfile(path) and not path.startswith(("/dev/stdin", "/dev/fd/"))
                yield from _sources(Origin(file, os.path.abspath(path) if lasting else None), name, base, choice)
    except OSError as error:
        raise ManifestError(f"cannot read {redact(name)}: {error.strerror or error}") from error


def _bound(listed: Iterator[tuple[Entry, Source]], url: str, base: str | None) -> Iterator[tuple[Entry, Source]]:
    """Mark the sources that the manifest at ``url`` puts elsewhere, so that no run takes its secrets there."""
    own = Trust(origins_of(url, base))
    for entry, source in listed:
        if not all(own.allows(origin_of(location)) for location in (source.url, *source.mirrors)):
            source._set(_homes=own.homes)
        yield entry, source


def _sources(origin: Origin, name: str, base: str | None, choice: Choice) -> Iterator[tuple[Entry, Source]]:
    """An index comes last, and knows the files that must be there before it."""
    files: list[Source] = []
    indexes: list[tuple[Entry, Source]] = []
    for entry, source in _listed(origin, name, base, choice):
        if source._last:
            indexes.append((entry, source))
            continue
        if entry.shard or entry.exact:
            files.append(source)
        yield entry, source
    for entry, index in indexes:
        yield entry, index._replace(_shards=tuple(files))


def _listed(origin: Origin, name: str, base: str | None, choice: Choice) -> Iterator[tuple[Entry, Source]]:
    text, taken, locate = Text(origin, name), names.Names(merge=True), PlainUrls(base).locate
    renames = choice.keep_paths or choice.server_names
    origin.may_be_index = forms.is_json(text)
    text.keeps_going = choice.errors == "continue"
    entry, is_index = None, False
    strays: list[ManifestError] = []
    lines = 0
    try:
        for entry in forms.entries(text):
            lines += 1
            try:
                if entry.problem:
                    raise ValueError(entry.problem)
                ordinary = entry.trusted is None and not (entry.mirrors or entry.shard or entry.last or renames)
                if ordinary and (found := locate(entry.url or entry.path or "", entry.path)):
                    url, saved = found
                    source = plain_source(url, saved, entry.path if base is None else saved, entry.checksum, entry.size)
                    try:
                        is_new = taken.claim(saved, source)
                    except SourceError:
                        if choice.errors == "raise":
                            raise
                        is_new = True  # the run fails this file alone
                    if is_new:
                        yield entry, source
                    continue
                is_index |= entry.shard
                home = base or origin.folder if entry.shard or text.files_are_beside else base
                if other := _claimed(_source(entry, home, origin.is_remote), home, taken, choice):
                    yield entry, other
            except (ValueError, SourceError) as error:
                strays.append(_blamed(text, error, entry.line))
                if not text.keeps_going:
                    raise strays[0] from None
                yield entry, stray(entry, strays[-1])
        if strays and len(strays) == lines:  # it is no list at all
            raise strays[0]
        if is_index and text.codec:
            raise ValueError("it is a compressed MDS index, which a reader of the dataset cannot use; unpack it first")
        if is_index:
            taken.claim(INDEX, index := origin.as_index())
            yield Entry(text.line, None, INDEX, index.checksum, index.size, last=True), index
    except ManifestError:
        raise
    except (ValueError, SourceError) as error:
        raise _blamed(text, error, text.line) from None
    if entry is None and not text.may_be_empty:
        raise text.error("it lists no sources")


def stray(entry: Entry, error: ManifestError) -> Source:
    """Stands for a line that cannot be read. The line's text is left out, since it may be anything."""
    return Source(Path(f"line {entry.line}"))._replace(_problem=str(error))


def _blamed(text: Text, error: Exception, line: int) -> ManifestError:
    if isinstance(error, ValueError):
        return text.error(error, line)
    assert isinstance(error, SourceError)
    cause = error._problem or str(error)  # its advice is for those who write code
    advice = "List each file once, with a path of its own"
    if error._advice == names.CLASH_ADVICE_FOR_HTTP:
        advice += ", or take the server's names with server_names=True"
    if error._advice in (names.CLASH_ADVICE, names.CLASH_ADVICE_FOR_HTTP):
        advice += ', or keep their folders with keep_paths=True. To fetch the rest, use errors="continue"'
    return text.error(f"{cause} {advice}", line)


def _source(entry: Entry, base: str | None, is_remote: bool) -> Source:
    for value in filter(None, (entry.url, entry.path, *entry.mirrors)):
        if not entry.exact and _NOT_UTF8.search(value):
            raise ValueError("it is not UTF-8; save it as that (in a spreadsheet, as CSV UTF-8)")
        is_name = value is entry.path or is_local(value)
        # In a name that we did not write it is a sign of damage, but macOS has a file called "Icon\r".
        if CONTROL.search(value.removesuffix("\r") if is_name else value) and not (is_name and entry.exact):
            raise ValueError("a name or URL holds a control character")
    if entry.path is not None and scheme_of(entry.path):
        raise ValueError("its path is a URL, not a name to save it under. To send files to a store, use upload")
    path = None if entry.path is None else _safe(entry.path)
    url = entry.url or names.url_for(base, (entry.path or "").removeprefix("./"))
    source = Source(url, size=entry.size, mirrors=entry.mirrors)
    source._set(path=path, checksum=entry.checksum, _literal=entry.url is None and base is None, _last=entry.last)
    if entry.trusted is not None:  # only its own URLs count, so that the key can narrow trust but never widen it
        source._set(_homes=origins_of(*(each for each in (url, *entry.mirrors) if each in entry.trusted)))
    source = names.resolve(source, base)
    for location in (source.url, *source.mirrors):
        scheme = scheme_of(location)
        if needs_fsspec(location):
            from ..._stores.fsspec.clients import filesystem_class

            filesystem_class(location)
            # Many of fsspec's filesystems read this machine's files, or log in with its keys.
            if is_remote and scheme not in ("ftp", scheme_of(base or "")):
                raise ValueError(
                    f"a manifest from a server may not name {scheme}:// files; if you trust it, download it"
                )
        if scheme in ("http", "https"):
            _check_origin(_root_of(location))
        elif scheme == "hf":
            HubPath.parse(location)
    if is_remote and any(map(is_local, (source.url, *source.mirrors) if entry.url else source.mirrors)):
        raise ValueError("a manifest from a server may not name local files; if you trust it, download it")
    return source


def _check_origin(origin: str) -> None:
    if _PLAIN_ORIGIN.fullmatch(origin) or "{" in origin:  # a range is checked by the run
        return
    try:
        HttpUrl(origin)
    except ValueError as error:
        raise ValueError(f"the URL is not valid: {error}") from None


def _safe(path: str) -> str:
    try:
        return safe_name(path)
    except ValueError as error:
        raise ValueError(f"a file cannot be saved as {quoted(path)}: {error}") from None


def _root_of(url: str) -> str:
    return names.split(url)[0] if scheme_of(url) == "hf" else "/".join(url.split("/", 3)[:3])


def _claimed(source: Source, base: str | None, taken: names.Names, choice: Choice) -> Source | None:
    """``source``, bound to the name that ``base`` gives it; None if it was listed before."""
    if choice.server_names and names.is_for_server(source):
        return source
    if braces.is_range(source):
        source = source._replace(_base=_root_of(source.url) if choice.keep_paths and not is_local(source.url) else base)
        for one in braces.expand(source) if braces.count(source) <= braces.FEW else [next(braces.expand(source))]:
            _claimed(one, base, taken, choice)
        return source
    scheme = scheme_of(source.url)
    prefix = (scheme in buckets.SCHEMES or needs_fsspec(source.url)) and source.url.endswith("/")
    if scheme == "hf":  # any may be a folder; but one below the base is named from there, whichever it is
        below = base is not None and source.url.startswith(base)
        prefix = not below or source.url.endswith("/") or remote.remote_glob(source) is not None
    if source.checksum is None and (prefix or (is_local(source.url) and os.path.isdir(local_path(source.url)))):
        return source  # only the run knows what is in it
    try:
        name = source.path or names.name_of(source, base, choice.keep_paths)
        if base is not None or (choice.keep_paths and scheme):
            source._set(path=name)
        elif source.path is None and not scheme and not os.path.isabs(source.url):
            return source  # its name depends on the base URL of the run
        return source if taken.claim(name, source) else None
    except SourceError:
        if choice.errors == "raise":
            raise
        return source  # the run fails this file alone


LIMIT = 1 << 30  # it is held in memory, and the URL may be that of the data by mistake


async def read_remote(url: str, session: CallSession) -> bytes:
    source = Source(url)
    if is_unchecked_on_hub(source):
        from . import hub

        source = await hub.one_file(source, session)
    return await read_whole(session, source, LIMIT)


def _download(url: str, access: Access) -> tuple[io.BytesIO, str]:
    """Its content and its URL, which on the Hub is at one commit, for the files beside it too. Blocks."""

    async def read(session: CallSession) -> tuple[io.BytesIO, str]:
        pinned = url
        if scheme_of(url) == "hf":
            from . import hub

            client = await hub.connect(session)
            pinned = (await client.pin(hub.parsed(Source(url)))).url
        return io.BytesIO(await read_remote(pinned, session)), pinned

    settings = SessionSettings(**{field.name: getattr(access, field.name) for field in fields(Access)})
    try:
        return run_blocking(partial(with_session, settings, read))
    except ManifestError:
        raise
    except CleanstopError as error:
        raise ManifestError(f"cannot read the manifest: {error}") from error


def folder_of(url: str) -> str:
    """With the query, which may be a signature for the whole folder."""
    address, mark, query = url.partition("#")[0].partition("?") if scheme_of(url).startswith("http") else (url, "", "")
    return (address.rpartition("/")[0] if address.count("/") > 2 else address) + "/" + mark + query


class Origin:
    """Reads ``file``. ``location`` is its URL or absolute path, or None if it cannot be read again, as a pipe."""

    def __init__(self, file: IO[bytes], location: str | None) -> None:
        self.is_remote = bool(location and scheme_of(location))
        self.folder = os.path.dirname(location) if location and not self.is_remote else None
        self.may_be_index = True
        self._file = file
        self._location = location
        self._digest = Digest(None)
        self._held: list[bytes] = []

    def read(self, size: int) -> bytes:
        data = self._file.read(size)
        if self.may_be_index:
            self._digest.update(data)
            if self._location is None:
                self._held.append(data)
        return data

    def as_index(self) -> Source:
        """Once all is read. Its checksum refuses an index that has changed since, which may list other shards."""
        checksum, size = self._digest.checksum, self._digest.size
        if self._location is None:
            source = Source.from_stream(partial(_replay, self._held), INDEX, checksum=checksum, size=size)
        else:
            location = self._location if self.is_remote else Path(self._location)
            source = Source(location, INDEX, checksum=checksum, size=size)
        return source._replace(_last=True)


async def _replay(chunks: list[bytes], offset: int) -> AsyncIterator[bytes]:
    yield b"".join(chunks)
