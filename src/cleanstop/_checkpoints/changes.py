"""Tell whether a checkpoint is as we wrote it, reading as little of it as is safe."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from .._formats.manifests.stored import Record
from .layout import MARKER, StepFolder

_SMALL = 256 << 10


class Stamp(NamedTuple):
    """What a listing says of a file."""

    size: int | None
    modified_ns: int
    status_ns: int = 0  # a disk's time of the last change, which no program can set back
    tag: str | None = None  # a bucket's ETag


def mismatch(file: Record, size: int | None, checksum: str | None) -> str | None:
    if size != file.size:
        return f"{file.path} is missing" if size is None else f"{file.path} has {size:,} bytes, not {file.size:,}"
    return None if checksum == f"sha256:{file.sha256}" else f"{file.path} does not have the checksum it was saved with"


def plain_change(entry: StepFolder, stamps: Mapping[str, Stamp]) -> str | None:
    """What the names and sizes give away."""
    assert entry.inventory is not None
    if added := stamps.keys() - {MARKER, *(file.path for file in entry.inventory.files)}:
        return f"{min(added)} was added"
    for file in entry.inventory.files:
        size = stamps[file.path].size if file.path in stamps else None
        if size != file.size:
            return mismatch(file, size, None)
    return None


class Suspects:
    """Chooses the files whose times do not vouch for them, and remembers those that were read and found right."""

    def __init__(self) -> None:
        self._cleared: dict[tuple[str, int], dict[str, Stamp]] = {}
        self.markers: dict[tuple[str, int], int] = {}  # the hash of each that we wrote, which spares decoding it

    def among(self, entry: StepFolder, stamps: Mapping[str, Stamp], written_ns: int) -> Iterator[Record]:
        """Each counts as right once the next is asked for. ``written_ns`` is when the checkpoint was complete."""
        assert entry.inventory is not None
        cleared = self._cleared.get(entry.key, {})
        for file in entry.inventory.files:
            stamp = stamps[file.path]
            is_small = file.size <= _SMALL
            is_later = stamp.modified_ns > written_ns or stamp.status_ns > stamps[MARKER].status_ns
            # Clocks are coarse, and a small file can be edited within the tick in which it was written.
            is_close = is_small and stamp.modified_ns == stamps[MARKER].modified_ns
            if (is_later or is_close) and cleared.get(file.path) != stamp:
                yield file
                if stamp.tag or not is_small:
                    self._cleared.setdefault(entry.key, {})[file.path] = stamp

    def forget(self, entry: StepFolder) -> None:
        self._cleared.pop(entry.key, None)
        self.markers.pop(entry.key, None)
