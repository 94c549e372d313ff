"""The stored format, and which checkpoints to keep. No I/O.

A checkpoint is a folder ``step-00000100`` with a marker ``DONE``: a written manifest, whose header has more keys.
A folder is ours only if its marker is intact and names its step. Every version ever written must stay readable.
"""

from __future__ import annotations

import hashlib
import json
import math
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from .._core.errors import ManifestError
from .._formats.manifests import stored

MARKER = "DONE"
MARK = "cleanstop_checkpoint"
VERSION = 1
NAME = re.compile(r"step-(?P<step>[0-9]{8,})(\.[0-9]+)?")
"""The suffix is for a remote, where a step that is saved again cannot replace the old one atomically."""

Best: TypeAlias = tuple[str, Literal["min", "max"]]


def name_of(step: int) -> str:
    return f"step-{step:08d}"


@dataclass(frozen=True)
class Marker:
    """What ``DONE`` holds. ``saved`` orders the checkpoints: nanoseconds since 1970, raised if a clock went back."""

    step: int
    saved: int
    metrics: dict[str, Any]
    files: tuple[stored.Record, ...]

    def encode(self) -> bytes:
        first, *lines = stored.encode(self.files)
        body = b"".join(lines)
        header = json.loads(first) | {MARK: VERSION, "step": self.step, "saved": self.saved, "metrics": self.metrics}
        return json.dumps(header | {"checksum": _checksum(header, body)}).encode("ascii") + b"\n" + body

    @classmethod
    def decode(cls, content: bytes, step: int) -> Marker:
        """Raises ``ManifestError`` with the reason, unless this is an intact marker of ``step``."""
        first, _, body = content.partition(b"\n")
        try:
            header = json.loads(first)
            version = header[MARK]
            if version == VERSION:
                if header.pop("checksum") != _checksum(header, body):
                    raise ValueError
                files = tuple(_record(json.loads(line)) for line in body.splitlines())
                marker = cls(header["step"], int(header["saved"]), dict(header["metrics"]), files)
        except (ValueError, LookupError, TypeError, RecursionError):
            raise ManifestError(f"its {MARKER} is damaged, or is not a checkpoint's") from None
        if version != VERSION:
            raise ManifestError(f"its format is not version {VERSION}, which this cleanstop reads; upgrade cleanstop")
        if marker.step != step:
            raise ManifestError(f"its {MARKER} is that of step {marker.step}")
        return marker


def _checksum(header: dict[str, Any], body: bytes) -> str:
    return "sha256:" + hashlib.sha256(json.dumps(header).encode("ascii") + b"\n" + body).hexdigest()


def _record(fields: Any) -> stored.Record:
    if {"", ".."} & set(re.split(r"[/\\]", fields["path"])):
        raise ValueError
    return stored.Record(None, fields["path"], fields["size"], fields["sha256"])


class Entry(NamedTuple):
    """A folder with a checkpoint's name. It has a ``marker``, or else a ``problem``."""

    location: str  # a path or a URL
    step: int
    marker: Marker | None
    problem: str | None = None

    @property
    def saved(self) -> int:
        return self.marker.saved if self.marker else 0

    @property
    def key(self) -> tuple[str, int]:
        """Tells it from a later save of the same step."""
        return self.location, self.saved


def newest_first(entries: Iterable[Entry]) -> list[Entry]:
    """Those with a marker. Copies of one save stay in the order given."""
    return sorted((entry for entry in entries if entry.marker), key=lambda entry: -entry.saved)


class Retention:
    """The rules ``keep`` and ``best``. ``damaged`` has the keys of those that failed to verify, which do not count."""

    def __init__(self, keep: int | None, best: Best | None) -> None:
        self._keep, self._best = keep, best
        self.damaged: set[tuple[str, int]] = set()

    def whole(self, entries: Iterable[Entry]) -> list[Entry]:
        """The last save of each step that is not known to be damaged, newest first."""
        by_step: dict[int, Entry] = {}
        for entry in newest_first(entries):
            if entry.key not in self.damaged:
                by_step.setdefault(entry.step, entry)
        return list(by_step.values())

    def best(self, entries: Iterable[Entry]) -> Entry | None:
        if self._best is None:
            return None
        name, direction = self._best
        scores = []
        for entry in self.whole(entries):
            value = entry.marker and entry.marker.metrics.get(name)
            if isinstance(value, int | float) and not math.isnan(value):
                scores.append((value if direction == "min" else -value, entry))
        return min(scores, key=lambda score: score[0])[1] if scores else None

    def expired(self, entries: Collection[Entry]) -> list[Entry]:
        """Those that may go, oldest first. After a rollback, the higher steps stay until training passes them."""
        if not (whole := self.whole(entries)):
            return []
        newest = whole[0]
        behind = [entry for entry in whole if entry.step <= newest.step]
        ahead = [entry for entry in whole if entry.step > newest.step]
        kept = [*behind[: self._keep], *ahead[: self._keep], self.best(entries)]
        return [entry for entry in newest_first(entries) if entry.saved <= newest.saved and entry not in kept][::-1]
