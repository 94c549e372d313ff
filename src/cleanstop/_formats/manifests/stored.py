"""The manifest that we write: JSON Lines under a header. Every version ever written must stay readable.

A reader ignores keys that it does not know. Only a change that an older reader would misread raises the version.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ..._disk.staging import write_file
from ..._disk.target import StrPath
from ..names import Shape, safe_name
from .entries import Content, Entry, Output, checksum, from_fields
from .text import Text

MARK = "cleanstop_manifest"
VERSION = 1


@dataclass(frozen=True, slots=True)
class Record:
    """One source's own name and bytes. Without a ``url``, it is the file ``path`` at the reader's base URL."""

    url: str | None
    path: str
    size: int
    sha256: str  # bare hex
    mirrors: tuple[str, ...] = ()
    shape: Shape | None = None
    last: bool = False
    inside: Content | None = None  # what was decompressed or extracted from it
    trusted: tuple[str, ...] | None = None  # as of an ``Entry``


def output_of(shape: Shape) -> Output | None:
    """None for a file that is kept as it comes."""
    taken = {
        "extracted": shape.archive,
        "decompressed": shape.codec and not shape.archive,
        "compressed": shape.compress,
    }
    steps = tuple(step for step, is_taken in taken.items() if is_taken)
    return Output(steps, shape.name) if steps else None


def encode(records: Iterable[Record]) -> Iterator[bytes]:
    """Its lines. The same records give the same bytes, in whatever order they come."""
    ordered = sorted(records, key=lambda record: record.path)
    yield _line({MARK: VERSION, "count": len(ordered)})
    for record in ordered:
        fields: dict[str, object] = {} if record.url is None else {"url": record.url}
        fields |= {"path": record.path, "size": record.size, "sha256": record.sha256}
        if record.mirrors:
            fields["mirrors"] = record.mirrors
        if record.trusted is not None:
            fields["trusted"] = record.trusted
        output = record.shape and output_of(record.shape)
        if output:
            fields |= dict.fromkeys(output.steps, output.name)
        if output and record.inside:
            fields["content"] = {"checksum": record.inside.checksum, _unit(output): record.inside.size}
        if record.last:
            fields["last"] = True
        yield _line(fields)


def write(path: StrPath, records: Iterable[Record]) -> None:
    """Blocks. If it fails or is cancelled, ``path`` is as it was."""
    write_file(path, b"".join(encode(records)))


def _line(fields: dict[str, object]) -> bytes:
    return json.dumps(fields).encode("ascii") + b"\n"


def entries(text: Text, header: dict[str, Any], values: Iterable[tuple[int, Any]]) -> Iterator[Entry]:
    if header[MARK] != VERSION:
        raise text.error(f"its format is not version {VERSION}, which this cleanstop reads; upgrade cleanstop", 1)
    text.may_be_empty = True
    count = 0
    for line, fields in values:
        try:
            yield _entry(line, fields)
        except ValueError as error:
            raise text.error(error, line) from None
        count += 1
    if header.get("count", count) != count:
        cause = f'its "count" is not {count}, the number of files that follow: it was cut short or edited'
        raise text.error(f'{cause}. If that was meant, remove "count"', 1)


def _entry(line: int, fields: Any) -> Entry:
    if not isinstance(fields, dict) or not isinstance(fields.get("path"), str):
        raise ValueError('an entry must be an object with a "path"')
    entry = from_fields(
        line, {key: fields[key] for key in ("url", "path", "size", "sha256", "mirrors") if key in fields}
    )
    steps = tuple(step for step in ("extracted", "decompressed", "compressed") if step in fields)
    if steps:
        entry.output = Output(steps, safe_name(str(fields[steps[0]])))
        entry.inside = _content(fields["content"], _unit(entry.output)) if "content" in fields else None
    if "trusted" in fields:
        if not isinstance(fields["trusted"], list):
            raise ValueError('"trusted" must be a list of URLs')
        entry.trusted = tuple(fields["trusted"])
    entry.exact = True
    entry.last = fields.get("last") is True
    # As they were written: spaces at their ends are part of the name.
    entry.url = fields.get("url")
    entry.path = fields["path"]
    return entry


def _unit(output: Output) -> str:
    return "files" if "extracted" in output.steps else "size"


def _content(fields: Any, unit: str) -> Content:
    if not (isinstance(fields, dict) and isinstance(fields.get("checksum"), str) and type(fields.get(unit)) is int):
        raise ValueError(f'"content" must be an object with "checksum" and "{unit}"')
    return Content(checksum(fields["checksum"]), fields[unit])
