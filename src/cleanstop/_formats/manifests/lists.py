"""Forms with a file a line: URLs, the output of ``sha256sum`` and its kin, pooch registries, and CSV or TSV tables."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator
from itertools import chain, pairwise
from typing import NamedTuple

from ..._core.urls import scheme_of
from ..checksums import BY_LENGTH
from ..names import MAX_LENGTH
from .entries import CHECKSUMS, Entry, checksum, checksum_field_of, columns, field_of, from_fields, names_a_file
from .text import WORD, Text, is_comment

_GNU = re.compile(r"(\\?)([0-9a-fA-F]{20,}+)(\s++\*?)(.+)")
_BSD = re.compile(r"(\\?)([A-Za-z][\w-]{1,15}) ?\((.+)\) ?= ?([0-9a-fA-F]+)")
_DIGEST = re.compile(r"(?i:md5|sha|blake|xxh)[\w-]*:\w+|[0-9a-fA-F]{20,}")
_MORE_COLUMNS = re.compile(
    r"""\t|\s"?[a-z][a-z0-9]+://|[,;]"?https?://|[,;]\s*+"?(?:\w+:)?[0-9a-f]{32,}+"?(?:[,;]|$)"""
)
_SIZED = re.compile(
    r'"?(?P<url>\w+://[^\s"?]+?(?:\?[^\s"]*+)?)"?'  # a query keeps its commas
    r'(?P<gap>[\t ,;])"?(?P<size>[0-9]{1,20})"?(?P=gap)"?(?P<digest>[0-9a-fA-F]{32,128}+)"?'
    r'(?:(?P=gap)"?(?P<name>(?:(?!(?P=gap))[^\t"])*+)"?)?(?P=gap)*+'
)
_NAME_THE_COLUMNS = "in a first line, call the column to fetch url, and any others path, size, and sha256 or md5"
_SEVERAL_COLUMNS = f"it has several columns, and no header that is known. Give one URL a line, or, {_NAME_THE_COLUMNS}"
_REMARK = re.compile(r"#+\s|// |```")
_ROW_OR_REMARK = "it begins as a remark, but has a row's cells and URL; put quotes around its first cell, or remove it"
_ONE_WORD = re.compile(WORD)
_DELIMITERS = "\t,;|"
_TOTAL = re.compile(r"(?:grand |sub)?totals?:?|sum:?", re.IGNORECASE)
_ESCAPES = {"\\": "\\", "n": "\n", "r": "\r"}


def _is_entry(line: str) -> bool:
    """Whether it is plainly a source, and so no title."""
    return bool(scheme_of(line.lstrip('"\t')) or _with_checksum(line.strip()))


def list_entries(text: Text) -> Iterator[Entry]:
    """Of a list that has no columns."""
    # In a list of checksums, a line without one is damaged, and must not pass for a relative URL.
    has_checksums = any(_with_checksum(line.strip()) for _, line in text.head if not is_comment(line))
    has_checksums |= is_sized_list(text)
    armour = ""  # of a PGP clear signature, which is not checked
    for padded in text.lines():
        if "=" in padded and padded.lstrip().startswith(("out=", "dir=", "checksum=")):
            raise ValueError("it is an aria2 option, but the first lines have none; put one under the first URL too")
        if not (has_checksums or armour) and _ONE_WORD.fullmatch(padded):
            yield Entry(text.line, padded)
            continue
        line = padded.strip()
        if line.startswith(("-----BEGIN PGP ", "-----END PGP ")):
            armour = line.strip("-")
            continue
        if armour == "BEGIN PGP SIGNATURE" or (armour and line.startswith("Hash: ")) or is_comment(line):
            continue
        try:
            entry = _list_entry(text.line, line, has_checksums)
        except ValueError as error:
            entry = Entry(text.line, None, problem=str(error))
        yield entry


def is_sized_list(text: Text) -> bool:
    """A URL, a size, a checksum and perhaps a name, with no header, as in TensorFlow Datasets' ``checksums.tsv``."""
    return any(_SIZED.fullmatch(line.strip()) for _, line in text.head)


def _list_entry(number: int, line: str, has_checksums: bool) -> Entry:
    if row := _SIZED.fullmatch(line):
        return Entry(number, row["url"], row["name"] or None, checksum(row["digest"]), int(row["size"]))
    if parts := _with_checksum(line):
        name, digest, algorithm, url = parts
        if "\t" in name:
            raise ValueError(_SEVERAL_COLUMNS)
        digest = checksum(digest, algorithm)
        return Entry(number, name, None, digest) if scheme_of(name) else Entry(number, url, name, digest)
    url = _url(line)
    if has_checksums and not (scheme_of(line) and len(line.split()) == 1):
        raise ValueError("it has no name with a checksum, like the other lines; if it is a remark, begin it with #")
    return Entry(number, url)


def _with_checksum(line: str) -> tuple[str, str, str | None, str | None] | None:
    """The name, digest, algorithm and URL of a line in BSD's, pooch's or GNU's form."""
    if match := _BSD.fullmatch(line):
        return _unescape(match[3]) if match[1] else match[3], match[4], match[2], None
    gnu = _GNU.fullmatch(line)
    if not (gnu and gnu[3] != " "):  # a name may be hex too; only pooch puts a single space after it
        rest = line
        url = None
        words = line.rsplit(None, 1)
        if len(words) == 2 and scheme_of(words[1]):
            rest, url = words
            words = rest.rsplit(None, 1)
        if len(words) == 2 and _DIGEST.fullmatch(words[1]) and " #" not in rest:
            return _unquote(words[0]), words[1], None, url
    return (_unescape(gnu[4]) if gnu[1] else gnu[4], gnu[2], None, None) if gnu else None


def _unescape(name: str) -> str:
    return re.sub(r"\\([\\nr])", lambda match: _ESCAPES[match[1]], name)


def _unquote(name: str) -> str:
    if (name[0] in "'\"" or "\\ " in name) and len(name) <= 2 * MAX_LENGTH + 2:  # shlex takes quadratic time
        import shlex

        try:
            (name,) = shlex.split(name)
        except ValueError:
            return name
    return name


def _url(line: str) -> str:
    if line.startswith("<"):
        raise ValueError("it looks like HTML or XML, not a list of sources")
    if scheme_of(line.lstrip("\"'")) and (comment := re.search(r"\s#(?:\s|$)", line)):
        line = line[: comment.start()].rstrip()
    if len(line) > 2 and line[0] == line[-1] and line[0] in "\"'" and line[0] not in line[1:-1]:
        line = line[1:-1].strip()
    if _MORE_COLUMNS.search(line.partition("?")[0]) or "\t" in line or line.startswith('"'):
        raise ValueError(_SEVERAL_COLUMNS)
    return line


class TableHeader(NamedTuple):
    line: int
    delimiter: str | None  # None for a single column, whose URLs may hold any of them
    labels: list[str]


def find_header(text: Text) -> TableHeader | None:
    """The line among the first that names the most columns. What stands above it is a title."""
    found: list[tuple[int, TableHeader]] = []
    for number, line in text.head:
        if not is_comment(line) and _is_entry(line):
            break
        for delimiter in _DELIMITERS:
            labels = line.split(delimiter)
            fields = {field: None for label in labels if len(label) < 50 and (field := field_of(label))}
            # A comment may well hold the word "url", so it takes more to make one the header.
            if names_a_file(fields) and (not is_comment(line) or len(fields) > 1 or labels[0] == "#"):
                labels = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                rank = len(fields) * 2 + (not is_comment(line)) * 100 + (len(labels) > 1)
                found.append((rank, TableHeader(number, delimiter if len(labels) > 1 else None, labels)))
    return max(found, key=lambda pair: pair[0])[1] if found else _own_header(text)


def _own_header(text: Text) -> TableHeader | None:
    """A header in the publisher's own words, above the first row with a URL.

    A link may as well be to a web page, so it counts only if it is the only one and a checksum is named after it.
    """
    lines = [(number, line) for number, line in text.head if not is_comment(line)]
    for (number, line), (_, below) in pairwise(lines):
        if "://" in line or _is_entry(line):
            break
        for delimiter in _DELIMITERS:
            labels = [label.strip(' "') for label in line.split(delimiter)]
            cells = next(csv.reader([below], delimiter=delimiter, skipinitialspace=True))
            if sum(map(bool, labels)) < 2 or len(labels) != len(cells):  # a title fills one cell
                continue
            links = [label for label, cell in zip(labels, cells, strict=True) if scheme_of(cell)]
            if not links:
                continue
            renamed = ["url" if label == links[0] else checksum_field_of(label, links[0]) or label for label in labels]
            if len(links) == 1 and not set(renamed).isdisjoint(CHECKSUMS):
                return TableHeader(number, delimiter, renamed)
            shown = " and ".join(repr(label[:50]) for label in links[:5])
            raise text.error(f"it has URLs under {shown}. To say what is meant, {_NAME_THE_COLUMNS}", number)
    return None


def table_entries(text: Text, header: TableHeader) -> Iterator[Entry]:
    lines = text.lines()
    while text.line < header.line:
        next(lines)
    return list_entries(text) if header.delimiter is None else _Table(text, header.labels, header.delimiter).entries()


def ordinary_row(labels: list[str], delimiter: str) -> tuple[re.Pattern[str], list[int], str] | None:
    """A pattern for the rows that need no cleaning and hold no error.

    With it come the numbers of its groups for the url, path, checksum and size, and the prefix for the checksum.
    """
    places = columns(tuple(labels))
    delimiter = re.escape(delimiter)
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
        self._main = next((self._places[field] for field in ("url", "path", "name") if field in self._places), 0)
        text.warn_of_unused(tuple(labels))
        self._padding = re.compile(rf'" ++(?={re.escape(delimiter)})')

    def entries(self) -> Iterator[Entry]:
        text = self._text
        ordinary = ordinary_row(self._labels, self._delimiter)
        pattern, groups, prefix = ordinary or (None, (), "")
        for line in self._lines:
            if pattern and (match := pattern.fullmatch(line)):
                url, path, digits, size = match.group(*groups)
                yield Entry(text.line, url, path, digits and prefix + digits, int(size) if size else None)
            elif _REMARK.match(line) and self._is_row(line):
                yield Entry(text.line, None, problem=_ROW_OR_REMARK)
            elif not is_comment(line) or self._is_row(line):
                number = text.line
                cells = self._cells(line)  # after an open quote, nothing tells where the next row begins
                try:
                    entry = self._entry(number, cells)
                except ValueError as error:
                    entry = Entry(number, None, problem=str(error))
                if entry is not None:
                    yield entry

    def _is_row(self, line: str) -> bool:
        """For a line that begins as a comment does, as a first cell such as ``#1`` or ``#N/A`` makes it."""
        cells = next(csv.reader([line + "\n"], delimiter=self._delimiter, skipinitialspace=True))
        main = cells[self._main].strip() if self._main < len(cells) else ""
        if _REMARK.match(line.lstrip('"')) or not line.lstrip('"').startswith("#"):
            return bool(scheme_of(main)) and len(cells) <= len(self._labels)
        if self._places.get("url") == 0:  # no URL begins so
            return False
        goes_on = cells[-1].endswith("\n")
        names_one = bool(main) and not field_of(main) and len(cells) == len(self._labels)
        return bool(scheme_of(main)) or goes_on or names_one

    def _cells(self, line: str) -> list[str]:
        """Of the row that begins with ``line``. A quoted cell may hold line breaks."""
        start = self._text.line
        taken = []

        def lines() -> Iterator[str]:
            for each in chain([line], self._lines):
                taken.append(each)
                yield self._padding.sub('"', each) + "\n"

        try:
            cells = next(csv.reader(lines(), delimiter=self._delimiter, skipinitialspace=True, strict=True))
        except csv.Error:
            raise self._text.error("a quote is not closed where its cell ends", start) from None
        if len(taken) > 1 and self._are_several_rows(taken):
            cause = f"a quote opens a cell that takes in the rows down to line {self._text.line}"
            raise self._text.error(f'{cause}; remove it, or put the cell in quotes and write its own as ""', start)
        return cells

    def _are_several_rows(self, lines: list[str]) -> bool:
        """Would more than one of them name a file, if quotes meant nothing?"""
        rows = [line.split(self._delimiter) for line in lines]
        mains = [(row[self._main].strip(' "'), len(row)) for row in rows if len(row) > max(self._main, 1)]
        urls = sum(bool(scheme_of(main)) for main, _ in mains)
        names = sum(bool(main) and width >= len(self._labels) for main, width in mains)
        return (urls or names) > 1

    def _entry(self, number: int, row: list[str]) -> Entry | None:
        delimiter = self._delimiter
        width = len(self._labels)
        if list(map(str.strip, row)) == self._labels:
            return None  # files that were joined
        if any(map(str.strip, row[width:])):
            advice = f"put quotes around a value that holds {delimiter!r}"
            raise ValueError(f"it has {len(row)} cells and the header {width}; {advice}")
        if len(row) == 1 and any(mark in row[0] for mark in _DELIMITERS.replace(delimiter, "")):
            raise ValueError(f"its cells are not separated by {delimiter!r}, as the header's are")
        entry = from_fields(number, {field: row[at] if at < len(row) else "" for field, at in self._places.items()})
        if entry.checksum is None and _TOTAL.fullmatch(entry.url or entry.path or ""):
            raise ValueError("it looks like a row of totals; remove it, or write a file of that name as ./name")
        return entry
