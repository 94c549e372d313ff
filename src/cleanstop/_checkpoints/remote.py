"""Changes to the remote: send a checkpoint, fetch one, and remove old ones.

A bucket has no rename. So ``NAME.cleanstop-pending`` lies beside a folder while that is filled or emptied, and proves
it ours though it has no marker. Invariant: no file changes in a folder that has a marker.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import anyio

import cleanstop

from .. import fs
from .._core.errors import ChecksumError, SourceError, explain
from .._core.tasks import reraise
from .._core.threads import run_io
from .._disk.floor import MinFree
from .._disk.locks import CLEANUP_GRACE
from .._formats.manifests.stored import Record
from .._transfer.report import IngestError, Result
from .layout import MARKER, NAME, Entry, Retention, name_of
from .reading import NO_MARKER, Reader, mismatch

_PENDING = ".cleanstop-pending"


def _mismatch(file: Record, result: Result | None) -> str | None:
    return mismatch(file, None, None) if result is None else mismatch(file, result.size, result.checksum)


class Remote:
    def __init__(self, reader: Reader, retention: Retention, min_free: MinFree, lock_timeout: float) -> None:
        self.reader = reader
        self._retention = retention
        self._min_free = min_free
        self._removing: dict[str, Any] = reader.fs_options | {"missing_ok": True, "lock_timeout": lock_timeout}

    async def fetch(self, entry: Entry, folder: Path) -> str | None:
        """Put its files, verified, in ``folder``. Returns what is wrong with it, or None."""
        assert entry.marker is not None
        options: dict[str, Any] = self.reader.transfer_options | {
            "min_free": self._min_free,
            "allow_placeholders": True,
        }
        try:
            report = await cleanstop.ingest(entry.location, folder, marker=MARKER, **options)
        except IngestError as error:
            cause = error.__cause__ or error
        else:
            found = {result.path: result for result in report.done}
            for file in entry.marker.files:  # its marker was read again, and may have been replaced
                if problem := _mismatch(file, found.get(folder / file.path)):
                    return problem
            return None
        if isinstance(cause, ChecksumError) or (isinstance(cause, SourceError) and cause.status == 404):
            return explain(cause)
        if self.reader.local and (problem := await self.reader.verify(entry)):
            return problem
        reraise(cause)

    async def send(self, local: Entry, *, only_if_best: bool, hurried: Callable[[], bool]) -> None:
        """Upload a local checkpoint unless it is there, and then remove the expired ones."""
        await self._tidy()
        there = await self.reader.entries()
        if only_if_best and self._retention.best([*there, local]) != local:
            return
        if not any(entry.marker == local.marker for entry in self._retention.whole(there)):
            name = await self._upload(local)
            await self._rotate(local)
            usual = name_of(local.step)
            if name != usual and not hurried() and usual not in await self.reader.names():
                await self._upload(local)
        await self._rotate(local)

    async def _upload(self, local: Entry) -> str:
        assert local.marker is not None
        usual = name_of(local.step)
        for name in itertools.chain([usual], (f"{usual}.{number}" for number in itertools.count(1))):
            if await self._is_free(name):
                break
        location = self.reader.join(name)
        try:
            await self._put_marker(local, location + _PENDING)
            report = await cleanstop.upload(
                Path(local.location),
                location,
                exclude=MARKER,
                errors="raise",
                if_exists="overwrite",
                min_free=self._min_free,
                **self.reader.transfer_options,
            )
            sent = {Path(result.source.url): result for result in report.done}
            for file in local.marker.files:
                if problem := _mismatch(file, sent.get(Path(local.location, file.path))):
                    raise ChecksumError(f"{local.location} is damaged: {problem}. Check the disk, and save again.")
            await self._put_marker(local, f"{location}/{MARKER}")
            await fs.remove(location + _PENDING, **self._removing)
        except BaseException:
            with anyio.move_on_after(CLEANUP_GRACE, shield=True), suppress(Exception):  # or the next upload does it
                await self._tidy()
            raise
        return name

    async def _is_free(self, name: str) -> bool:
        try:
            return not await fs.listdir(self.reader.join(name), **self.reader.fs_options)
        except FileNotFoundError:
            return True
        except NotADirectoryError:
            return False

    async def _put_marker(self, local: Entry, url: str) -> None:
        path = Path(local.location, MARKER)
        await cleanstop.upload(path, url, if_exists="overwrite", min_free=None, **self.reader.transfer_options)

    async def _rotate(self, local: Entry) -> None:
        for entry in self._retention.expired(await self.reader.entries()):
            if not (self.reader.local and await run_io(os.path.islink, entry.location)):
                await self._put_marker(local, entry.location + _PENDING)  # only its name matters
                await fs.remove(f"{entry.location}/{MARKER}", **self._removing)
                await fs.rmtree(entry.location, **self._removing)
                await fs.remove(entry.location + _PENDING, **self._removing)

    async def _tidy(self) -> None:
        """Remove what an unfinished upload or removal left."""
        for pending in await self.reader.names():
            name = pending.removesuffix(_PENDING)
            if name != pending and NAME.fullmatch(name):
                if (await self.reader.entry(name)).problem == NO_MARKER:
                    await fs.rmtree(self.reader.join(name), **self._removing)
                await fs.remove(self.reader.join(pending), **self._removing)
