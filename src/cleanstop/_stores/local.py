"""Local files and folders."""

from __future__ import annotations

import io
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from .._core.errors import SourceError
from .._core.redact import redact
from .._core.threads import check_cancelled, run_io, run_to_completion
from .._core.urls import local_path
from .._disk import access
from .._disk.access import Access
from .._disk.floor import MinFree
from .._disk.leftovers import PREFIX, partial_key
from .._disk.locks import retry_if_locked
from .._disk.quota import Space
from .._disk.staging import StagedFile
from .._disk.target import Target, absolute, file_target
from .._formats import checksums
from .base import AlreadyExists, Body, Found, Metadata, Reader, RestartDownload, Sink, Store, Version, Wanted

_READ = 1 << 20


def version_of(info: os.stat_result) -> Version:
    tag = f"{info.st_ino}-{info.st_mtime_ns}-{info.st_size}"
    return Version(info.st_size, info.st_mtime_ns, tag, proof=tag)


class LocalReader(Reader):
    host: str | None = None

    def __init__(self, path: str) -> None:
        self.label = redact(path)  # it may be a signed URL without its scheme
        self._path = path

    async def open(self, start: int, end: int | None, held: Version | None) -> Body:
        body = _LocalBody(self._path, self.label, start)
        try:
            await run_io(body.open)
        except BaseException:
            await body.aclose()
            raise
        return body


class _LocalBody(Body):
    def __init__(self, path: str, label: str, start: int) -> None:
        self.path = path
        self.label = label
        self.start = start
        self._file: io.FileIO | None = None
        self._first = b""

    def open(self) -> None:
        try:
            if not stat.S_ISREG(retry_if_locked(os.stat, self.path).st_mode):  # opening a pipe would block for ever
                raise SourceError(
                    f"{self.label} is not a regular file. Read pipes and devices with Source.from_stream."
                )
            self._file = retry_if_locked(io.FileIO, self.path)
        except OSError as error:
            hint = " A URL needs its scheme, such as https://." if isinstance(error, FileNotFoundError) else ""
            cause = error if self.label == self.path else None
            raise SourceError(f"{self.label} cannot be read: {error.strerror}.{hint}") from cause
        except ValueError:
            raise SourceError(f"{self.label!r} is not a valid path.") from None
        self.version = version_of(os.fstat(self._file.fileno()))
        self.end = self.version.size
        self._file.seek(self.start)
        self._first = self._read(partial(self._file.read, _READ))

    def _read(self, read: Callable[[], bytes | None]) -> bytes:
        assert self._file is not None
        try:
            chunk = retry_if_locked(read) or b""
        except OSError as error:
            raise SourceError(f"{self.label} cannot be read: {error.strerror}.") from error
        if not chunk or self._file.tell() >= (self.end or 0):
            if version_of(os.fstat(self._file.fileno())) != self.version:
                raise RestartDownload(f"{self.label} changed while it was read", changed=True)
            self._file.close()
        return chunk

    async def read(self) -> bytes:
        chunk, self._first = self._first, b""
        if chunk or self._file is None or self._file.closed:
            return chunk
        # Allocated here: glibc keeps freed memory for the thread that allocated it, so each would grow to a peak.
        buffer = io.BytesIO(bytes(_READ))
        return await run_io(self._read, partial(_read_into, self._file, buffer))

    async def aclose(self) -> None:
        if self._file is not None and not self._file.closed:
            await run_to_completion(self._file.close)


def _read_into(file: io.FileIO, buffer: io.BytesIO) -> bytes:
    with buffer.getbuffer() as view:
        count = file.readinto(view)
    buffer.truncate(count or 0)
    return buffer.getvalue()  # no copy


class LocalStore(Store):
    """It raises ``OSError`` for what it cannot write. Without ``follows_links``, a write replaces a link."""

    def __init__(self, *, durable: bool = True, min_free: MinFree = "auto", follows_links: bool = True) -> None:
        self._durable = durable
        self._min_free = min_free
        self._follows_links = follows_links
        self._remembered: dict[str, Access | None] = {}

    def reader(self, url: str, wanted: Wanted) -> Reader:
        return LocalReader(local_path(url))

    def check_writable(self, url: str) -> None:
        pass

    def create(
        self, url: str, *, overwrite: bool = True, metadata: Metadata | None = None, content: Reader | None = None
    ) -> Sink:
        file = StagedFile(Space(min_free=self._min_free), url, durable=self._durable)
        target = Target(local_path(url), None, self._remembered.get(url))
        return _LocalSink(file, target, overwrite=overwrite, follows_links=self._follows_links)

    async def withdraw(self, url: str) -> None:
        """Remove a file that this run or a later one will write again, so that it comes back no more readable."""
        path = local_path(url)
        await self.recall_access(url)

        def hide_if_private() -> None:
            with suppress(FileNotFoundError):
                if stat.S_ISREG(os.lstat(path).st_mode) and access.if_private(path):
                    retry_if_locked(os.replace, path, _withdrawn(path))

        await run_io(hide_if_private)
        await self.delete(url)

    async def recall_access(self, url: str) -> bool:
        """For the next write of ``url``. True if a withdrawn file lies beside it, which ``forget`` then removes."""
        path = local_path(url)

        def look() -> bool:
            withdrawn = Target(_withdrawn(path), None).seen_again().old_access
            self._remembered[url] = Target(path, None, self._remembered.get(url) or withdrawn).seen_again().old_access
            return withdrawn is not None

        return await run_io(look)

    async def lend_access(self, url: str, borrower: str) -> None:
        """The next write of ``borrower`` is as readable as the file that is at ``url``, or was withdrawn from there."""
        if url not in self._remembered:
            await self.recall_access(url)
        self._remembered[borrower] = self._remembered[url]

    async def forget(self, url: str) -> None:
        await self.delete(_withdrawn(local_path(url)))

    async def find(self, url: str, size: int | None = None) -> Found | None:
        def look(path: str) -> Found | None:
            if not os.path.lexists(path):
                return None
            is_candidate = os.path.isfile(path) and os.path.getsize(path) == size
            return Found(checksums.of_file(path).checksum if is_candidate else None)

        return await run_io(look, local_path(url))

    async def delete(self, url: str) -> None:
        with suppress(FileNotFoundError):
            await run_io(retry_if_locked, os.remove, local_path(url))


def _withdrawn(path: str) -> str:
    """The hidden name under which a private file keeps its mode, group and access list, even through a kill."""
    return os.path.join(os.path.dirname(path), f"{PREFIX}withdrawn-1-{partial_key(path)}")


class _LocalSink(Sink):
    """A plain file, in a folder that is made if need be."""

    def __init__(self, file: StagedFile, target: Target, *, overwrite: bool, follows_links: bool) -> None:
        super().__init__()
        self._file = file
        self._target = target
        self._overwrite = overwrite
        self._follows_links = follows_links
        self._chunks: list[tuple[int, bytes]] = []

    async def restart(self, version: Version) -> None:
        self._chunks.clear()
        await run_io(self._create)

    def _create(self) -> None:
        self._file.discard()
        path = absolute(self._target.path)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        is_replaced = not self._follows_links and os.path.islink(path)
        found = Target(path, None) if is_replaced else file_target(path)
        self._target = found._replace(old_access=found.old_access or self._target.old_access)
        self._file.create_for(self._target)

    def write(self, offset: int, data: bytes) -> bool:
        self._chunks.append((offset, data))
        return True

    async def drain(self) -> None:
        await run_io(self._write)

    def _write(self) -> None:
        while self._chunks:
            self._file.write_at(*self._chunks[0])
            del self._chunks[0]

    async def commit(self) -> None:
        await run_io(self._commit)

    def _commit(self) -> None:
        self._write()
        try:
            self._file.commit(self._target, overwrite=self._overwrite)
        except FileExistsError:
            raise AlreadyExists from None
        finally:
            if self._file.committed:
                self.delivery.status = "done"

    async def abort(self, after: BaseException | None) -> None:
        await run_to_completion(self._file.discard, after)


def list_folder(
    top: str, skip: str | None = None, enters: Callable[[str], bool] | None = None
) -> Iterator[tuple[str, str, int]]:
    """The path, relative name and size of each file beneath ``top``, in order. Blocks, and follows links.

    Leaves out our temp files, the folder ``skip``, and links that lead back to a folder above them. ``enters`` is
    asked about each subfolder, by its relative name with a slash.
    """
    pending = [(top, "", frozenset([os.path.realpath(skip)] if skip else []))]
    while pending:
        folder, prefix, above = pending.pop()
        if (real := os.path.realpath(folder)) in above and prefix:
            continue
        subfolders = []
        for name in sorted(retry_if_locked(os.listdir, folder)):
            check_cancelled()
            if not name.startswith(PREFIX):
                path = os.path.join(folder, name)
                if os.path.isdir(path):
                    if enters is None or enters(f"{prefix}{name}/"):
                        subfolders.append((path, f"{prefix}{name}/", above | {real}))
                else:
                    yield path, prefix + name, os.path.getsize(path) if os.path.exists(path) else 0
        pending += reversed(subfolders)
