"""The files beneath a folder of an fsspec filesystem."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..._core.redact import redact
from ..._core.threads import check_cancelled
from ..base import Listed, Version
from .clients import Client
from .connections import Connection, Filesystems
from .location import server_of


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
