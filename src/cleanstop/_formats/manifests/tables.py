"""CSV and TSV, known by a header. What stands above the header is a title."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator
from typing import NamedTuple

from . import lists
from .entries import Entry, columns, field_of, from_fields, names_a_file
from .text import Text, is_comment

_DELIMITERS = "\t,;|"
_TOTAL = re.compile(r"(?:grand |sub)?totals?:?|sum:?", re.IGNORECASE)


class Header(NamedTuple):
    line: int
    delimiter: str | None  # None for a single column, whose URLs may hold any of them
    labels: list[str]


def find_header(text: Text) -> Header | None:
    found: list[tuple[int, Header]] = []
    for number, line in text.head:
        if not is_comment(line) and lists.is_entry(line):
            break
        for delimiter in _DELIMITERS:
            labels = line.split(delimiter)
            fields = {field: None for label in labels if len(label) < 50 and (field := field_of(label))}
            # A comment may well hold the word "url", so it takes more to make one the header.
            if names_a_file(fields) and (not is_comment(line) or len(fields) > 1 or labels[0] == "#"):
                labels = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                rank = len(fields) * 2 + (not is_comment(line)) * 100 + (len(labels) > 1)
                found.append((rank, Header(number, delimiter if len(labels) > 1 else None, labels)))
    return max(found, key=lambda pair: pair[0])[1] if found else None


def entries(text: Text, header: Header) -> Iterator[Entry]:
    lines = text.lines()
    while text.line < header.line:
        next(lines)
    if header.delimiter is None:
        yield from lists.entries(text)
        return
    places = columns(header.labels)
    for number, row in _rows(text, header.delimiter):
        if [cell.strip() for cell in row] == [label.strip() for label in header.labels]:
            continue  # files that were joined
        if any(cell.strip() for cell in row[len(header.labels) :]):
            raise text.error(
                f"it has {len(row)} cells and the header {len(header.labels)}; "
                f"put quotes around a value that holds {header.delimiter!r}",
                number,
            )
        if len(row) == 1 and any(mark in row[0] for mark in _DELIMITERS.replace(header.delimiter, "")):
            raise text.error(f"its cells are not separated by {header.delimiter!r}, as the header's are", number)
        fields = {field: row[at] if at < len(row) else "" for field, at in places.items()}
        entry = from_fields(number, fields)
        if entry.checksum is None and _TOTAL.fullmatch(entry.url or entry.path or ""):
            raise text.error("it looks like a row of totals; remove it, or write a file of that name as ./name", number)
        yield entry


def _rows(text: Text, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each with the line on which it begins, since a quoted cell may hold line breaks."""
    start = 0
    padding = re.compile(rf'" +(?={re.escape(delimiter)})')

    def lines() -> Iterator[str]:
        nonlocal start
        for line in text.lines():
            if start or not is_comment(line):
                start = start or text.line
                yield padding.sub('"', line) + "\n"

    try:
        for row in csv.reader(lines(), delimiter=delimiter, skipinitialspace=True, strict=True):
            yield start, row
            start = 0
    except csv.Error:
        raise text.error("a quote is not closed where its cell ends", start) from None
