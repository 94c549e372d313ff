"""The stored format. No I/O.

A checkpoint is a folder ``step-00000100`` with a marker ``DONE``: a written manifest, whose header has more keys.
A folder is ours only if its marker is intact and names its step. Every version ever written must stay readable.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._core.errors import ManifestError
from .._formats.manifests import stored

MARKER = "DONE"
MARK = "cleanstop_checkpoint"
VERSION = 1
NAME = re.compile(r"step-(?P<step>[0-9]{8,})(\.[0-9]+)?")
"""The suffix is for a remote, where a step that is saved again cannot replace the old one atomically."""


def name_of(step: int) -> str:
    return f"step-{step:08d}"


def step_of(name: str) -> int:
    return int(name.removeprefix("step-").partition(".")[0])


@dataclass(frozen=True)
class Inventory:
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
    def decode(cls, content: bytes, step: int) -> Inventory:
        """Raises ``ManifestError`` with the reason, unless this is an intact marker of ``step``."""
        first, _, body = content.partition(b"\n")
        try:
            header = json.loads(first)
            version = header[MARK]
            if version == VERSION:
                if header.pop("checksum") != _checksum(header, body):
                    raise ValueError
                files = tuple(_record(json.loads(line)) for line in body.splitlines())
                inventory = cls(header["step"], int(header["saved"]), dict(header["metrics"]), files)
        except (ValueError, LookupError, TypeError, RecursionError):
            raise ManifestError(f"its {MARKER} is damaged, or is not a checkpoint's") from None
        if version != VERSION:
            raise ManifestError(f"its format is not version {VERSION}, which this cleanstop reads; upgrade cleanstop")
        if inventory.step != step:
            raise ManifestError(f"its {MARKER} is that of step {inventory.step}")
        return inventory


def _checksum(header: dict[str, Any], body: bytes) -> str:
    return "sha256:" + hashlib.sha256(json.dumps(header).encode("ascii") + b"\n" + body).hexdigest()


def _record(fields: Any) -> stored.Record:
    if {"", ".."} & set(re.split(r"[/\\]", fields["path"])):
        raise ValueError
    return stored.Record(None, fields["path"], fields["size"], fields["sha256"])


class StepFolder(NamedTuple):
    """A folder with a checkpoint's name. It has an ``inventory``, or else a ``problem``."""

    location: str  # a path or a URL
    step: int
    inventory: Inventory | None
    problem: str | None = None

    @property
    def saved(self) -> int:
        return self.inventory.saved if self.inventory else 0

    @property
    def key(self) -> tuple[str, int]:
        """Tells it from a later save of the same step."""
        return self.location, self.saved


def newest_first(entries: Iterable[StepFolder]) -> list[StepFolder]:
    """Those with a marker. Copies of one save stay in the order given."""
    return sorted((entry for entry in entries if entry.inventory), key=lambda entry: -entry.saved)
