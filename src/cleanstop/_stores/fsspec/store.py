"""fsspec's filesystems as a store, which is only read."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..._core.redact import redact
from ..._core.threads import check_cancelled, run_io
from ..base import Body, Listed, NotModified, Reader, RestartDownload, Store, Version, Wanted
from ..retries import Retrier
from .clients import Client, server_of
from .connections import Connection, Filesystems

_LEAST_READ, _MOST_READ = 1 << 13, 1 << 20
_QUICK_READ = 0.1  # seconds. A read cannot report progress, so its size follows the speed


class FsspecStore(Store):
    def __init__(self, options: Mapping[str, Any] | None, retrier: Retrier) -> None:
        self.filesystems = Filesystems(options)
        self._retrier = retrier

    def reader(self, url: str, wanted: Wanted) -> Reader:
        return _FileReader(self.filesystems, url)

    async def list(self, url: str, enters: Callable[[str], bool] = lambda name: True) -> Sequence[Listed]:
        listing = FolderListing(self.filesystems, url, enters)
        host = self._retrier.host(listing.host)
        while await self._retrier.request(host, listing.label, lambda _: listing.more()):
            pass
        return await run_io(listing.files)


class _FileReader:
    def __init__(self, filesystems: Filesystems, url: str) -> None:
        self.label = redact(url)
        self.host: str | None = server_of(self.label)
        self._filesystems = filesystems
        self._url = url

    async def login(self) -> str:
        options = self._filesystems.options
        return repr(sorted(options.items())) if options else ""

    async def open(self, start: int, end: int | None, held: Version | None) -> Body:
        connection = Connection(self._filesystems, self._url)
        try:
            version = await connection.call(lambda client, path: client.version(path))
            if held is not None and held.cached and version.tag is not None and version.tag == held.tag:
                connection.release()
                return NotModified(held)
            if start and held is not None and (held.tag not in (None, version.tag) or held.size != version.size):
                connection.release()
                raise RestartDownload(f"{self.label} changed while it was read", changed=True)
            position = await connection.call(lambda client, path: client.open(path, start))
        except BaseException:
            await connection.aclose()
            raise
        body = _FileBody(connection, self.label, version, position)
        body.partial = position == start
        return body


class _FileBody(Body):
    def __init__(self, connection: Connection, label: str, version: Version, start: int) -> None:
        self.version, self.start, self.end = version, start, version.size
        self._connection = connection
        self._label = label
        self._position = start
        self._size = _LEAST_READ
        self._ended = False

    async def read(self) -> bytes:
        if self._ended:
            return b""
        chunk = await self._connection.call(self._read)
        if self._ended:
            self._connection.release()
        return chunk

    def _read(self, client: Client, path: str) -> bytes:
        """The last bytes are held back until the file is seen to be the same as when it was opened."""
        began = time.monotonic()
        chunk = client.read(self._size)
        is_quick = time.monotonic() - began < _QUICK_READ
        self._size = min(self._size * 2, _MOST_READ) if is_quick else max(self._size // 2, _LEAST_READ)
        self._position += len(chunk)
        if chunk and (self.end is None or self._position < self.end):
            return chunk
        is_longer = bool(chunk and client.read(1))
        if not is_longer:
            client.finish()
        if is_longer or client.version(path) != self.version:
            raise RestartDownload(f"{self._label} changed while it was read", changed=True)
        self._ended = True
        return chunk

    async def aclose(self) -> None:
        await self._connection.aclose()


class FolderListing:
    """Call ``more`` until it is false, then ``files``. After a failure, ``more`` asks for the same folder again.

    ``url`` ends in a slash. ``enters`` is asked about each subfolder, by its relative name with a slash. Links are
    followed, but for those that lead back to a folder above them.
    """

    def __init__(self, filesystems: Filesystems, url: str, enters: Callable[[str], bool]) -> None:
        self.label = redact(url)
        self.host = server_of(self.label)
        self._filesystems = filesystems
        self._url = url
        self._enters = enters
        self._pending: list[tuple[str, dict[str, Any], frozenset[str]]] = [("", {}, frozenset())]
        self._sizes: dict[str, int | None] = {}

    async def more(self) -> bool:
        """Read a folder. False if it was the last."""
        connection = Connection(self._filesystems, self._url + self._pending[-1][0])
        try:
            await connection.call(self._read_folder)
            connection.release()
        finally:
            await connection.aclose()
        return bool(self._pending)

    def files(self) -> list[Listed]:
        """The URL, relative name and version of each."""
        return [Listed(self._url + name, name, Version(size)) for name, size in sorted(self._sizes.items())]

    def _read_folder(self, client: Client, path: str) -> None:
        prefix, own, above = self._pending[-1]
        path = path.rstrip("/") or path
        identity, subfolders = client.identity(path, own), []
        for info in client.entries(path) if identity not in above else ():
            check_cancelled()
            place = info["name"].rstrip("/")
            name = prefix + place.rpartition("/")[2]
            if place.strip("/") == path.strip("/"):  # some list the folder itself
                continue
            if info["type"] not in ("file", "directory"):
                info = _target(client, place)
            if info["type"] != "directory":
                self._sizes[name] = info.get("size")
            elif self._enters(f"{name}/"):
                subfolders.append((f"{name}/", info, above | {identity}))
        self._pending[-1:] = subfolders


def _target(client: Client, link: str) -> dict[str, Any]:
    try:
        return {"type": "file", "size": client.version(link).size}
    except IsADirectoryError:
        return {"type": "directory"}
    except FileNotFoundError:
        return {"type": "file"}  # so that the run reports it
