"""How far a rank has come, as a JSON value, and whether such a value still fits. Users store it, so it has a version.

``order`` stands for the seed and the ranks, and ``list`` for all the sources where those are known at the start.
``finished`` is a chain of hashes over the files that are counted, so an endless source needs no memory.
Either of the last two is null while it is not known.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from ..._core import units
from ..._core.threads import check_cancelled
from ..._transfer.identity import place_of
from ..._transfer.planning.items import Item, is_local_source
from ..._transfer.source import Source

_VERSION = 1


@dataclass(frozen=True, slots=True)
class Position:
    files: int
    order: str
    list: str | None = None
    finished: str | None = None

    @classmethod
    def read(cls, start: object, order: str) -> Position:
        """From the ``start`` of a call whose seed and ranks are ``order``."""
        if not isinstance(start, Mapping):
            return cls(units.count(start, "start (a position, or a number of files)", 0), order)
        if start.get("version") != _VERSION or not start.keys() >= set(cls.__slots__):
            raise ValueError(f"start is not a files.position of version {_VERSION}, which this cleanstop reads")
        position = cls(units.count(start["files"], 'start["files"]', 0), order, start["list"], start["finished"])
        if start["order"] != order:
            raise position.misfit(f"it is for {start['order']}, not {order}")
        return position

    def to_json(self) -> dict[str, Any]:
        return {"version": _VERSION, **asdict(self)}

    def after(self, item: Item) -> Position:
        finished = _hash(f"{self.finished} {_identity(item.source)} {item.name} {item.size}")
        return replace(self, files=self.files + 1, finished=finished)

    def misfit(self, cause: str) -> ValueError:
        return ValueError(
            f"start does not fit: {cause}, so files would be repeated or missed. "
            f"Give the same sources and options, or start=0. To skip by count all the same, give start={self.files}."
        )


def fingerprint(sources: Iterable[Source]) -> str:
    """Blocks."""
    chain = ""
    for source in sources:
        check_cancelled()
        chain = _hash(f"{chain} {_identity(source)} {source.path}")
    return chain


def _identity(source: Source) -> str:
    """It outlasts a renewed signature, and a relative path another working folder."""
    return source.checksum or (source.url if is_local_source(source) else place_of(source.url))


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]
