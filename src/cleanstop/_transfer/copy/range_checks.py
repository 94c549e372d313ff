"""Whether a reply continues the bytes that we hold, and whether it ended the file. No I/O happens here.

Invariants: a reply to a range request is never taken for another version, since some servers send the range with
nothing to mark it as one; and an end that only a closed connection marks is doubted wherever it can be checked.
"""

from __future__ import annotations

from ..._core.errors import ChecksumError, SourceError
from ..._formats import placeholders
from ..._stores.base import Body, RestartDownload, TransientError, Version, compare
from ..source import Source


class ServerCapabilities:
    """What one location has shown of itself. It outlasts fresh starts."""

    may_split = True
    ranges_work = True
    _proof: str | None = None
    _least = 0  # the size that the version with that proof has at least
    _closed_at: int | None = None

    def distrust_ranges(self) -> None:
        self.may_split = self.ranges_work = False

    def saw(self, version: Version, received: int) -> None:
        if version.proof is not None:
            known = self._least if version.proof == self._proof else 0
            self._proof, self._least = version.proof, max(known, received, version.size or 0)

    def is_the_end(self, label: str, body: Body, position: int) -> bool:
        """Is a whole reply of no stated size over at ``position``? False asks for another request."""
        if self._proof is not None and body.version.proof == self._proof and position < self._least:
            raise TransientError(f"{label}: the connection closed after {position:,} of at least {self._least:,} bytes")
        again, self._closed_at = position == self._closed_at, position
        # Where no range can be asked for, the best evidence is a second reply that ends at the same byte.
        return body.final or (again and not (self.ranges_work and position))


def can_prove(version: Version, source: Source) -> bool:
    return version.resumable and (version.proof or source.checksum) is not None


def check_first(label: str, body: Body, source: Source) -> None:
    """Raise unless ``body`` can begin the file."""
    version = body.version
    if body.start != 0 or not (body.end == version.size or can_prove(version, source)):
        raise RestartDownload(f"{label}: the server sent only a part of the file, and no way to get the rest")
    if body.placeholder and not source.checksum:
        raise placeholder_error(label, body.placeholder)
    if None not in (source.size, version.size) and source.size != version.size:
        raise size_error(label, source.size, version.size)


def ignores_range(body: Body, held: Version) -> bool:
    """Is this reply to a range request the same file, from start to end?"""
    same_size = held.size is not None and body.version.size == held.size
    return not body.partial and same_size and compare(held, body.version) != "changed"


def check_next(label: str, body: Body, held: Version, position: int, source: Source) -> None:
    """Raise unless ``body`` holds more of ``held`` from ``position``."""
    seen = body.version
    verdict = compare(held, seen)
    if verdict == "changed":
        # An error page, or a range that is not marked as one, differs in size too, but is no new version.
        new_validator = seen.tag != held.tag if seen.tag else seen.mtime_ns not in (None, held.mtime_ns)
        if not body.placeholder and (new_validator or body.partial):
            raise RestartDownload(f"{label} changed while it was read", changed=True)
    if body.start > position or not body.partial or body.placeholder:
        raise RestartDownload(f"{label}: the server did not send the range that was asked for")
    if (verdict == "unproven" and not source.checksum) or not seen.resumable:
        raise RestartDownload(f"{label} cannot be shown to be unchanged; give its checksum")
    shorter = seen.size is not None and seen.size < position
    longer = held.size is not None and body.end is not None and body.end > held.size
    if shorter or longer:
        raise RestartDownload(f"{label} changed its size while it was read", changed=True)


def placeholder_error(label: str, kind: str) -> SourceError:
    status = 200 if label.startswith(("http:", "https:")) else None
    return SourceError(f"{label} looks like {kind}, not the file. {placeholders.advice(kind)}", status)


def size_error(label: str, expected: object, actual: object) -> ChecksumError:
    message = f"{label} has {actual} bytes, but its size was given as {expected}. One of the two is out of date."
    return ChecksumError(message, str(expected), str(actual))
