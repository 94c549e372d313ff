"""Tell our markers from data. A marker may have any name, so only its first bytes show what it is."""

from __future__ import annotations

import re
from contextlib import aclosing

from ..._core.errors import SourceError
from ..._core.run import Batches
from ..._core.threads import run_io
from ..._core.urls import local_path
from ..._disk.target import StrPath
from ..._formats.manifests.stored import MARK
from ..._stores.retries import gave_up
from ..._stores.stall import StallTimer
from ..._transfer.planning.items import Item, is_local_source
from ..._transfer.session import CallSession

_HEAD = f'{{"{MARK}": '.encode()
_MOST_SERIES = 64  # each costs a request


async def without_markers(batches: Batches[Item], session: CallSession) -> Batches[Item]:
    """Leave out the markers in folders and prefixes, before the files are counted or shared.

    Names that differ only in their numbers are a series, and one look shows a series to be data.
    """
    data: set[str] = set()
    async with aclosing(batches):
        async for batch in batches:
            kept = []
            for item in batch:
                if len(data) < _MOST_SERIES and _was_seen(item) and (series := _series(item)) not in data:
                    if await _is_marker(item, session):
                        continue
                    data.add(series)
                kept.append(item)
            yield kept


def _was_seen(item: Item) -> bool:
    """Is it on a disk or in a store's listing, and long enough?"""
    return (item.size or 0) > len(_HEAD) and (hasattr(item.source, "_listed") or is_local_source(item.source))


def _series(item: Item) -> str:
    return re.sub(r"[0-9a-f]{8,}|[0-9]+", "0", (item.name or "").rpartition("/")[2])


async def _is_marker(item: Item, session: CallSession) -> bool:
    if is_local_source(item.source):
        return await run_io(is_marker, local_path(item.source.url))
    reader = session.reader(item.source, item.source.url)

    async def look(timer: StallTimer) -> bool:
        head = b""
        async with aclosing(await reader.open(0, None, None)) as body:
            while len(head) < len(_HEAD) and (chunk := await body.read()):
                head += chunk
        return head.startswith(_HEAD)

    try:
        return await session.retrier.request(session.retrier.host(reader.host), reader.label, look)
    except SourceError as error:
        if gave_up(error):  # another rank may get an answer, and the two would disagree
            raise
        return False  # it fails in its turn


def is_marker(path: StrPath) -> bool:
    """Blocks."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(len(_HEAD)) == _HEAD
    except OSError:  # a folder, or a file that fails in its turn
        return False
