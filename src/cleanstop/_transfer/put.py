"""Send one local file, or a few bytes, to a store under its checksum, by which a rerun knows it."""

from __future__ import annotations

import hashlib
import io
import os
import stat
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from .._core.errors import SourceError, add_note
from .._core.redact import redact
from .._core.threads import run_io
from .._core.urls import local_path
from .._disk.locks import retry_if_locked
from .._formats import checksums
from .._stores.base import AlreadyExists, Body, Found, Reader, RestartDownload, Store, Survey, Version
from .._stores.local import LocalReader, version_of
from .._stores.writing import RemoteSink
from .copy.job import copy
from .destination.existing import in_the_way
from .report import Result
from .session import CallSession
from .settings import IfExists
from .source import Source

_SMALL = 1 << 20


class Content(Reader, Protocol):
    """A reader of bytes that were hashed before."""

    size: int
    checksum: str


class HashedFile(Reader):
    """A local file as it was when it was hashed.

    A small one is kept in memory. A large one is read again; if it has changed, it is hashed anew and sent afresh.
    """

    host: str | None = None
    size = 0
    checksum = ""
    _version: Version | None = None
    _content: bytes | None = None

    def __init__(self, source: Source) -> None:
        self.label = str(source)
        self._path = local_path(source.url)

    async def measure(self, session: CallSession, listed_size: int | None) -> None:
        """Hash it. ``listed_size`` only tells whether that will be quick."""
        is_small = listed_size is not None and listed_size <= _SMALL
        await (session.short_io if is_small else run_io)(self._measure)

    def _measure(self) -> None:
        try:
            info = os.stat(self._path)
            if not stat.S_ISREG(info.st_mode):
                raise SourceError(f"{self.label} is not a regular file, so it cannot be uploaded.")
            version = version_of(info)
            self._content = self._read_whole(version) if info.st_size <= _SMALL else None
            if self._content is None:
                digest = checksums.of_file(self._path)
            else:
                digest = checksums.Digest(None)
                digest.update(self._content)
        except OSError as error:
            raise SourceError(f"{self.label} cannot be read: {error.strerror}.") from error
        self.size = digest.size
        self.checksum = digest.checksum
        self._version = version

    def _read_whole(self, version: Version) -> bytes | None:
        """None unless one read gives all of that very version."""
        with retry_if_locked(io.FileIO, self._path) as file:
            content = retry_if_locked(file.read, (version.size or 0) + 1)
            is_whole = len(content) == version.size and version_of(os.fstat(file.fileno())) == version
        return content if is_whole else None

    async def open(self, start: int, end: int | None, held: Version | None) -> Body:
        if self._content is not None:
            return _BytesBody(self._content)
        body = await LocalReader(self._path).open(start, end, held)
        if body.version != self._version:
            await body.aclose()
            await run_io(self._measure)
            raise RestartDownload(f"{self.label} changed while it was read", changed=True)
        return body


class HashedBytes(Reader):
    host: str | None = None

    def __init__(self, label: str, content: bytes) -> None:
        self.label = label
        self.size = len(content)
        self.checksum = f"sha256:{hashlib.sha256(content).hexdigest()}"
        self._content = content

    async def open(self, start: int, end: int | None, held: Version | None) -> Body:
        return _BytesBody(self._content)


class _BytesBody(Body):
    partial = False

    def __init__(self, content: bytes) -> None:
        self.version = Version(len(content))
        self.end = len(content)
        self.content = self._left = content

    async def read(self) -> bytes:
        left, self._left = self._left, b""
        return left


async def put(
    session: CallSession,
    source: Source,
    content: Content,
    store: Store,
    url: str,
    *,
    path: Path | None = None,
    if_exists: IfExists = "overwrite",
    looks: bool = True,
    survey: Survey | None = None,
    resumable: bool = False,
    quiet: bool = False,
    before_change: Callable[[], Awaitable[None]] | None = None,
) -> Result:
    """Send ``content`` to ``url``, as ``if_exists`` allows. As ``copy``, it returns a failure.

    Args:
        session: Its limits and listeners.
        source: For events and the result.
        content: The bytes.
        store: That of ``url``.
        url: The target.
        path: For the result.
        if_exists: With ``"update"``, a target that has the same checksum is left.
        looks: False where asking what is there would only cost a request.
        survey: Of the folder of ``url``. The store is asked only what this cannot tell.
        resumable: Keep an unfinished multipart upload for the next run.
        quiet: As for ``copy``.
        before_change: Awaited unless the file is found to be there.
    """

    def metadata(version: Version) -> dict[str, str]:
        return {"sha256": content.checksum.partition(":")[2]}

    def skipped() -> Result:
        return Result(source, path, "skipped", content.size, content.checksum)

    async def look() -> Found | None:
        if survey is not None:
            if url not in survey:
                return None
            if if_exists != "update" or survey[url] not in (None, content.size):
                return Found()  # its checksum would decide nothing
        return await store.find(url, content.size)

    try:
        found = await look() if looks and if_exists != "overwrite" else None
        if found is not None and if_exists == "error":
            raise in_the_way(redact(url))
        if found is not None and (if_exists == "skip" or found.checksum == content.checksum):
            return skipped()
        sink = store.create(url, overwrite=if_exists in ("update", "overwrite"), metadata=metadata, content=content)
        if resumable and isinstance(sink, RemoteSink):
            sink.resumes = await run_io(os.path.abspath, local_path(source.url))
        if before_change is not None:
            await before_change()
    except Exception as error:
        return Result(source, path, "failed", attempts=1, error=error)
    result = await copy(session, source, sink, path=path, reader=content, quiet=quiet)
    if isinstance(result.error, AlreadyExists):
        return skipped() if if_exists == "skip" else replace(result, error=refusal_of(result.error, url))
    return result if result.error else replace(result, size=content.size, checksum=content.checksum)


def refusal_of(error: AlreadyExists, url: str) -> FileExistsError:
    """The error for the user, when a store has refused to overwrite."""
    refusal = in_the_way(redact(url))
    for note in getattr(error, "__notes__", ()):
        add_note(refusal, note)
    return refusal
