"""The manifest beside a set of files that says that they are all there.

Invariant: a marker is there only while every file that it lists has the bytes that it says. So an earlier one is
removed before the first change, and the new one is written after the last.
"""

from __future__ import annotations

import anyio

from .._core.cancel import causes
from .._core.errors import SourceError
from .._core.redact import redact
from .._core.signals import logger
from .._core.tasks import reraise
from .._core.threads import run_io
from .._disk.target import local_path
from .._formats.manifests import stored
from .._formats.names import safe_name
from .._stores.base import Store
from .._stores.http.session import UserHeaders
from .._stores.local import LocalStore
from .._stores.retries import gave_up
from .destination.existing import in_the_way
from .fetch import read_whole
from .put import HashedBytes, put
from .session import CallSession
from .settings import IfExists
from .source import Source

_LARGEST = 1 << 30  # it is held in memory, and the URL may be that of the data by mistake


class Marker:
    """The marker at ``url``, on a disk or in a store. Without ``overwrite``, an earlier one is an error."""

    def __init__(self, session: CallSession, url: str, *, store: Store | None = None, overwrite: bool = True) -> None:
        self.records: list[stored.Record] = []
        self._session = session
        self._url = url
        self._store = store or session.stores.at(url)
        self._overwrite = overwrite
        self._removing = anyio.Lock()
        self._is_removed = False

    def add(self, name: str, size: int, checksum: str) -> None:
        """List a file, once it is in place."""
        self.records.append(stored.Record(None, name, size, checksum.removeprefix("sha256:")))

    async def remove(self, *, or_warn: bool = False) -> None:
        """Call this before each change; it acts once. ``or_warn`` allows for a store that refuses to delete."""
        async with self._removing:
            if self._is_removed:
                return
            if not self._overwrite:
                if await self._store.find(self._url) is not None:
                    raise in_the_way(redact(self._url))
            elif isinstance(self._store, LocalStore):
                await self._store.withdraw(self._url)
            else:
                try:
                    await self._store.delete(self._url)
                except SourceError as error:
                    if gave_up(error) or not or_warn:
                        raise
                    # Its checksums still give a mix of two uploads away.
                    logger.warning("an earlier marker could not be removed: %s", error)
            self._is_removed = True

    async def write(self, content: bytes | None = None, *, update: bool = False) -> None:
        """Write the list of the files, or ``content``. With ``update``, an equal marker is left as it is."""
        if content is None:
            content = await run_io(lambda: b"".join(stored.encode(self.records)))
        if_exists: IfExists = "update" if update and not self._is_removed else "overwrite"
        source = Source(self._url)
        disk = self._store if isinstance(self._store, LocalStore) else None
        was_withdrawn = disk is not None and await disk.recall_access(self._url)
        result = await put(
            self._session,
            source,
            HashedBytes(str(source), content),
            self._store,
            self._url,
            if_exists=if_exists if self._overwrite else "error",
            quiet=True,
        )
        if result.error is not None:
            reraise(result.error)
        self._is_removed = False
        if disk is not None and was_withdrawn:
            await disk.forget(self._url)

    async def read(self, headers: UserHeaders | None = None) -> bytes | None:
        """None if it is not there."""
        try:
            return await read_whole(self._session, Source(self._url, headers=headers), _LARGEST)
        except SourceError as error:
            if error.status == 404 or any(isinstance(cause, FileNotFoundError) for cause in causes(error)):
                return None
            raise


def checked_marker(marker: str) -> str:
    if isinstance(marker, str):
        local_path(marker, "marker")
    try:
        return safe_name(marker)
    except (ValueError, TypeError) as error:
        raise ValueError(f"marker must be a file's name, not {marker!r}: {error}") from None
