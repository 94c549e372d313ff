"""The stored format. No I/O.

A checkpoint is a folder ``step-00000100`` with a marker ``DONE``: a written manifest, whose header has more keys.
A folder is ours only if its marker is intact and names its step. Every version ever written must stay readable.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple

from .._core.errors import ManifestError
from .._formats.manifests import stored

MARKER = "DONE"
MARK = "cleanstop_checkpoint"
VERSION = 2
RECORD = ".cleanstop-run.json"
_RECORD_MARK = "cleanstop_run"
NAME = re.compile(r"step-(?P<step>[0-9]{8,})(\.[0-9]+)?")
"""The suffix is for a remote, where a step that is saved again cannot replace the old one atomically."""


def name_of(step: int) -> str:
    return f"step-{step:08d}"


def step_of(name: str) -> int:
    return int(name.removeprefix("step-").partition(".")[0])


@dataclass(frozen=True)
class Lineage:
    """What each checkpoint says of its run, and passes on to the next."""

    id: str
    remote: str | None = None  # without secrets
    adopted: bool = False  # it began in version 1, whose checkpoints name no run
    turns: tuple[tuple[int, int], ...] = ()  # ``saved`` and the step of each save that went back to a lower step
    jobs: tuple[int, ...] = ()  # when each of the last jobs that led to this save began, its own last
    offline: bool = False  # its job was given no remote


@dataclass(frozen=True)
class Inventory:
    """What ``DONE`` holds. ``saved`` orders the checkpoints: nanoseconds since 1970, raised if a clock went back.

    Copies of one save are equal. They differ in ``fetched_by``, and in ``name`` if we gave a folder a suffix.
    """

    step: int
    saved: int
    metrics: dict[str, Any] = field(compare=False)  # a NaN is equal to nothing
    files: tuple[stored.Record, ...]
    run: Lineage | None = None
    name: str | None = field(default=None, compare=False)
    fetched_by: Literal["writer", "reader"] | None = field(default=None, compare=False)

    def encode(self) -> bytes:
        first, *lines = stored.encode(self.files)
        body = b"".join(lines)
        header = json.loads(first) | {MARK: VERSION, "step": self.step, "saved": self.saved, "metrics": self.metrics}
        optional = {"run": self.run and asdict(self.run), "name": self.name, "fetched_by": self.fetched_by}
        header |= {key: value for key, value in optional.items() if value is not None}
        return json.dumps(header | {"checksum": _checksum(header, body)}).encode("ascii") + b"\n" + body

    @classmethod
    def decode(cls, content: bytes, step: int) -> Inventory:
        """Raises ``ManifestError`` with the reason, unless this is an intact marker of ``step``."""
        first, _, body = content.partition(b"\n")
        try:
            header = json.loads(first)
            if header[MARK] not in (1, VERSION):
                inventory = None
            elif header.pop("checksum") != _checksum(header, body):
                raise ValueError
            else:
                inventory = cls(
                    header["step"],
                    int(header["saved"]),
                    dict(header["metrics"]),
                    tuple(_file(json.loads(line)) for line in body.splitlines()),
                    _lineage(header["run"]) if "run" in header else None,
                    header.get("name"),
                    header.get("fetched_by"),
                )
        except (ValueError, LookupError, TypeError, RecursionError):
            raise ManifestError(f"its {MARKER} is damaged, or is not a checkpoint's") from None
        if inventory is None:
            raise ManifestError(f"its format is newer than version {VERSION}; upgrade cleanstop")
        if inventory.step != step:
            raise ManifestError(f"its {MARKER} is that of step {inventory.step}")
        return inventory


def _lineage(fields: Any) -> Lineage:
    turns = tuple((int(saved), int(step)) for saved, step in fields["turns"])
    return Lineage(
        fields["id"], fields["remote"], fields["adopted"], turns, tuple(map(int, fields["jobs"])), fields["offline"]
    )


def _checksum(header: dict[str, Any], body: bytes) -> str:
    return "sha256:" + hashlib.sha256(json.dumps(header).encode("ascii") + b"\n" + body).hexdigest()


def _file(fields: Any) -> stored.Record:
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

    @property
    def name(self) -> str:
        return os.path.basename(self.location)

    @property
    def metrics(self) -> dict[str, Any]:
        return self.inventory.metrics if self.inventory else {}

    @property
    def run(self) -> Lineage | None:
        return self.inventory.run if self.inventory else None

    @property
    def fetched_by(self) -> str | None:
        return self.inventory.fetched_by if self.inventory else None

    @property
    def has_our_name(self) -> bool:
        """False for a user's copy, such as ``step-00000100.1``."""
        return self.inventory is not None and self.name in (name_of(self.step), self.inventory.name)


def newest_first(entries: Iterable[StepFolder]) -> list[StepFolder]:
    """Those with a marker. Copies of one save stay in the order given."""
    return sorted((entry for entry in entries if entry.inventory), key=lambda entry: -entry.saved)


class Rollback(NamedTuple):
    """At the time ``at``, the run went back to the checkpoint of ``step`` that was saved at ``saved``."""

    at: int
    step: int
    saved: int
    run: str  # since a record outlives its run when somebody empties the folder with ``rm -r *``

    @classmethod
    def to(cls, target: StepFolder, at: int) -> Rollback:
        return cls(at, target.step, target.saved, _origin(target))

    def goes_behind(self, entry: StepFolder) -> bool:
        is_of_the_run = entry.inventory is not None and _origin(entry) == self.run
        return is_of_the_run and (entry.step > self.step or entry.saved > self.saved)

    def undoes(self, entry: StepFolder) -> bool:
        return entry.saved < self.at and self.goes_behind(entry)


def _origin(entry: StepFolder) -> str:
    """The id that its run began with. One that began in version 1 had none."""
    return entry.run.id if entry.run and not entry.run.adopted else ""


def new_writer() -> str:
    """Names of later writers sort after it."""
    return f"{time.time_ns():020d}-{os.urandom(6).hex()}"


@dataclass(frozen=True)
class RunRecord:
    """What ``RECORD`` holds. A bucket has no rename, so one write of this is what sets checkpoints aside there."""

    writer: str | None = None  # who may change a remote
    rollbacks: frozenset[Rollback] = frozenset()

    def undoes(self, entry: StepFolder) -> bool:
        return any(rollback.undoes(entry) for rollback in self.rollbacks)

    def encode(self) -> bytes:
        rollbacks = [rollback._asdict() for rollback in sorted(self.rollbacks)]
        return json.dumps({_RECORD_MARK: 1, "writer": self.writer, "rollbacks": rollbacks}).encode("ascii") + b"\n"

    @classmethod
    def decode(cls, content: bytes | None, location: str) -> RunRecord:
        if content is None:
            return cls()
        try:
            fields = json.loads(content)
            if fields[_RECORD_MARK] != 1:
                raise ValueError
            rollbacks = (
                Rollback(int(each["at"]), int(each["step"]), int(each["saved"]), str(each["run"]))
                for each in fields["rollbacks"]
            )
            return cls(fields["writer"], frozenset(rollbacks))
        except (ValueError, LookupError, TypeError):
            raise ManifestError(
                f"{location} is damaged, or is a newer cleanstop's. Delete it, and repeat any rollback."
            ) from None
