"""CSV and TSV, known by a header. What stands above the header is a title."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from ..checksums import BY_LENGTH
from . import lists
from .entries import CHECKSUMS, Entry, columns, field_of, from_fields, names_a_file
from .text import WORD, Text, is_comment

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
    return lists.entries(text) if header.delimiter is None else _Table(text, header.labels, header.delimiter).entries()


def ordinary_row(labels: list[str], delimiter: str) -> tuple[re.Pattern[str], list[int], str] | None:
    """A pattern for the rows that need no cleaning and hold no error.

    With it come the numbers of its groups for the url, path, checksum and size, and the prefix for the checksum.
    """
    places, delimiter = columns(tuple(labels)), re.escape(delimiter)
    main = next((field for field in ("url", "path", "name") if field in places), None)
    sums = [field for field in CHECKSUMS if field in places]
    if main is None or ("checksum" in sums and len(sums) > 1):  # two checksums may contradict each other
        return None
    known = {algorithm: f"[0-9a-f]{{{length}}}" for length, algorithm in BY_LENGTH.items()}
    algorithm = sums[0] if sums and sums[0] in known else "sha256"
    if sums:
        known[sums[0]] = f"(?:{algorithm}:)?(?P<checksum>{known[algorithm]})"
    known |= {"mirrors": "", "size": "(?P<size>[0-9]{1,20})?", "path": f"(?P<path>{WORD})"}
    header_or_total = f"(?:{re.escape(labels[places[main]])}|(?i:{_TOTAL.pattern}))(?:{delimiter}|$)"
    known[main] = f"(?!{header_or_total})(?P<{'url' if main == 'url' else 'path'}>{WORD})"
    cells = [f'[^"{delimiter}]*+'] * len(labels)
    for field in places.keys() & known.keys():
        cells[places[field]] = known[field]
    pattern = re.compile(rf"(?=\w){delimiter.join(cells)}(?P<absent>\n)?")  # the last group is always None
    groups = [pattern.groupindex.get(name, pattern.groups) for name in ("url", "path", "checksum", "size")]
    return pattern, groups, f"{algorithm}:"


class _Table:
    """The rows below a header. One pattern reads the ordinary ones, and ``csv`` the rest."""

    def __init__(self, text: Text, labels: list[str], delimiter: str) -> None:
        self._text = text
        self._lines = text.lines()
        self._labels = [label.strip() for label in labels]
        self._delimiter = delimiter
        self._places = columns(tuple(labels))
        text.warn_of_unused(tuple(labels))
        self._padding = re.compile(rf'" ++(?={re.escape(delimiter)})')

    def entries(self) -> Iterator[Entry]:
        text, ordinary = self._text, ordinary_row(self._labels, self._delimiter)
        pattern, groups, prefix = ordinary or (None, (), "")
        for line in self._lines:
            if pattern and (match := pattern.fullmatch(line)):
                url, path, digits, size = match.group(*groups)
                yield Entry(text.line, url, path, digits and prefix + digits, int(size) if size else None)
            elif not is_comment(line) and (entry := self._entry(text.line, self._cells(line))):
                yield entry

    def _cells(self, line: str) -> list[str]:
        """Of the row that begins with ``line``. A quoted cell may hold line breaks."""
        start = self._text.line
        lines = (self._padding.sub('"', each) + "\n" for each in chain([line], self._lines))
        try:
            return next(csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True, strict=True))
        except csv.Error:
            raise self._text.error("a quote is not closed where its cell ends", start) from None

    def _entry(self, number: int, row: list[str]) -> Entry | None:
        text, delimiter, width = self._text, self._delimiter, len(self._labels)
        if list(map(str.strip, row)) == self._labels:
            return None  # files that were joined
        if any(map(str.strip, row[width:])):
            advice = f"put quotes around a value that holds {delimiter!r}"
            raise text.error(f"it has {len(row)} cells and the header {width}; {advice}", number)
        if len(row) == 1 and any(mark in row[0] for mark in _DELIMITERS.replace(delimiter, "")):
            raise text.error(f"its cells are not separated by {delimiter!r}, as the header's are", number)
        entry = from_fields(number, {field: row[at] if at < len(row) else "" for field, at in self._places.items()})
        if entry.checksum is None and _TOTAL.fullmatch(entry.url or entry.path or ""):
            raise text.error("it looks like a row of totals; remove it, or write a file of that name as ./name", number)
        return entry
