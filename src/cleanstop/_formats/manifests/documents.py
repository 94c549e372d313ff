"""JSON and JSON Lines, read an entry at a time, so a document may be of any size and on one line.

The standard library parses each entry, and ``_Scanner`` walks the brackets around them. ijson would do neither job: it
gives no line numbers, and cannot read the escapes in which a stored manifest keeps names that are not UTF-8.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from typing import Any

from . import descriptions, shards, stored
from .entries import Entry, columns, field_of, from_fields, names_a_file, without_own_checksum
from .text import MAX_LINE, Text, clean, is_comment

Convert = Callable[[Text, int, Any], Iterable[Entry]]

_ENVELOPES = ("result", "files", "data")  # objects that may hold the list, as in CKAN's and InvenioRDM's replies
_MAX_ENVELOPES = 3
_MAX_HELD = 1000  # keys or sources of one object
_NOT_A_LIST = "List the files' URLs instead"
_GAP = re.compile(r"[\s\ufeff\x1a]*")
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
_DECODER = json.JSONDecoder()
_MAX_NESTING = 100


def _uncommented(text: Text) -> Iterator[str]:
    """No JSON string spans lines, so a line that begins as a comment is one."""
    begins = True
    for piece in text.pieces():
        comment = (
            begins
            and piece[0] != "{"
            and len(piece) <= MAX_LINE
            and is_comment(clean(piece))
            and not piece.lstrip().startswith('"')
        )
        yield "\n" if comment else piece
        begins = piece.endswith("\n")


class _Scanner:
    """Holds little more than one entry's worth of text. After ``peek``, ``line`` is that of the next value."""

    def __init__(self, text: Text) -> None:
        self.text = text
        self.line = 1
        self._pieces = _uncommented(text)
        self._buffer = ""
        self._at = 0
        self._ahead: tuple[Any, int] | None = None  # what ``small_object`` read, and where it ends

    def _fill(self) -> None:
        """Keep more than the longest entry ahead, so that one that does not end in the buffer is too long."""
        if len(self._buffer) - self._at <= MAX_LINE:
            parts = [self._buffer[self._at :]]
            size = 0
            for piece in self._pieces:
                parts.append(piece)
                size += len(piece)
                if size > 2 * MAX_LINE:
                    break
            if size:
                self._buffer = "".join(parts)
                self._at = 0

    def _move(self, to: int) -> None:
        self.line += self._buffer.count("\n", self._at, to)
        self._at = to

    def peek(self) -> str:
        """The next character that means something; empty at the end."""
        while True:
            self._fill()
            gap = _GAP.match(self._buffer, self._at)
            if not gap or gap.end() == self._at:
                return self._buffer[self._at : self._at + 1]
            self._move(gap.end())

    def take(self, mark: str) -> None:
        if (found := self.peek()) != mark:
            cause = f"expected {mark!r}" if found else "it ends too early"
            raise self.text.error(f"it is not valid JSON: {cause}", min(self.line, self.text.line))
        self._at = self._at + 1
        self._ahead = None

    def members(self, brackets: str) -> Iterator[None]:
        """Stops before each member, for the caller to read it. A comma may follow the last."""
        self.take(brackets[0])
        while self.peek() not in (brackets[1], ""):
            yield
            if self.peek() != brackets[1]:
                self.take(",")
        self.take(brackets[1])

    def small_object(self) -> dict[str, Any] | None:
        """The object ahead, without moving on; None if it cannot be read in one go."""
        try:
            value, end = _DECODER.raw_decode(self._buffer, self._at)
        except (ValueError, RecursionError):
            return None
        self._ahead = (value, end) if end - self._at <= MAX_LINE else None
        return value if self._ahead else None

    def value(self) -> Any:
        ahead = self._ahead
        self._ahead = None
        if ahead is None:
            self.peek()
        too_long = "an entry is longer than 64 KiB"
        try:
            value, end = ahead or _DECODER.raw_decode(self._buffer, self._at)
        except json.JSONDecodeError as error:
            open_end = error.msg.startswith("Unterminated") and len(self._buffer) - self._at > MAX_LINE
            if open_end or error.pos - self._at > MAX_LINE:
                raise self.text.error(too_long, self.line) from None
            line = min(self.line + self._buffer.count("\n", self._at, error.pos), self.text.line)
            raise self.text.error(f"it is not valid JSON: {error.msg.removesuffix(' at')}", line) from None
        except (ValueError, RecursionError):
            raise self.text.error("it is nested too deeply, or holds too long a number", self.line) from None
        if end - self._at > MAX_LINE:
            raise self.text.error(too_long, self.line)
        if not self._buffer.isascii() and _NOT_UTF8.search(self._buffer, self._at, end):
            raise self.text.error("it is not UTF-8; save it as that", self.line)
        self._move(end)
        return value

    def skip(self, depth: int = 0) -> None:
        """Pass over a value, which may be of any size unless it is a string."""
        if (mark := self.peek()) not in ("[", "{") or depth == _MAX_NESTING:
            self.value()
            return
        for _ in self.members("[]" if mark == "[" else "{}"):
            if mark == "{":
                self.value()
                self.take(":")
            self.skip(depth + 1)

    def skip_line(self) -> None:
        while self.peek():
            end = self._buffer.find("\n", self._at)
            self._move(len(self._buffer) if end < 0 else end)
            if end >= 0:
                return

    def values(self) -> Iterator[tuple[int, Any]]:
        while self.peek():
            yield self.line, self.value()


@lru_cache(16)
def _may_nest(keys: tuple[str, ...]) -> bool:
    return not descriptions.MARKS.isdisjoint(keys)


def _plain_entries(text: Text, line: int, value: Any) -> Iterator[Entry]:
    if isinstance(value, str):
        value = {"url": value}
    if not isinstance(value, dict):
        raise ValueError("an entry must be a URL, or an object with a url")
    keys = tuple(value)
    values = list(value.values())
    if _may_nest(keys) and descriptions.is_description(value):
        kind = descriptions.kind_of(keys) or "a dataset's description"
        raise ValueError(f"this entry is {kind}, not a file. Give one record with its files, or list their URLs")
    if reader := descriptions.reader_for(keys):
        yield from _described_entries(reader, text, line, value)
        return
    text.warn_of_unused(keys)
    fields = {field: values[at] for field, at in columns(keys).items()}
    if "source" in value and "url" not in fields:
        fields = without_own_checksum(fields, str(fields.get("name")))
    yield from_fields(line, fields)


def _described_entries(reader: descriptions.Reader, text: Text, line: int, value: Any) -> Iterator[Entry]:
    text.files_are_beside = True
    for fields in reader(text, value) if isinstance(value, dict) else [{"url": value}]:
        yield from_fields(line, fields)


def _shard_entries(text: Text, line: int, value: Any) -> Iterator[Entry]:
    return shards.entries(line, value) if shards.is_shard(value) else _plain_entries(text, line, value)


# The keys under which an object may hold its list, each with what turns an element into entries.
LISTS: dict[str, Convert] = dict.fromkeys(("files", "sources", "urls", "entries", "items", "data"), _plain_entries)
LISTS["shards"] = _shard_entries
_DESCRIBED: dict[str, Convert] = {
    key: partial(_described_entries, reader) for key, reader in descriptions.LISTS.items()
}


def entries(text: Text) -> Iterator[Entry]:
    scanner = _Scanner(text)
    first = True
    has_an_entry_a_line = False
    while mark := scanner.peek():
        line = scanner.line
        whole = scanner.small_object() if mark == "{" else None
        if mark == "[":
            yield from _array(scanner, _plain_entries)
        elif whole is not None and stored.MARK in whole:
            yield from stored.entries(text, scanner.value(), scanner.values())
        elif has_an_entry_a_line and whole is None and mark != '"' and text.keeps_going:
            scanner.skip_line()
            yield Entry(line, None, problem="it is not a valid JSON object of up to 64 KiB, as the lines above are")
        elif mark != "{" or (whole is not None and _is_entry(whole)):
            value = scanner.value()
            has_an_entry_a_line = scanner.line == line
            if first and whole and not scanner.peek() and descriptions.may_be_description(whole):
                kind = descriptions.kind_of(whole) or "a dataset's description"
                cause = f'it looks like {kind}, whose "url" is no file. {_NOT_A_LIST}, or put it in [ ] if it is one'
                raise text.error(cause, line)
            yield from _converted(text, _plain_entries, line, value)
        elif whole is not None and descriptions.is_resource(whole):
            yield from _converted(text, _DESCRIBED["resources"], line, scanner.value())
        else:
            yield from _Wrapper(scanner).entries()
        first = False


def _is_entry(value: dict[str, Any]) -> bool:
    """Whether an object at the top is one file, as in JSON Lines, and not a wrapper around a list of them."""
    if any(type(inner) is list and key.strip().lower() in LISTS for key, inner in value.items()):
        return False
    keys = tuple(value)
    if _may_nest(keys) and (descriptions.is_description(value) or descriptions.is_resource(value)):
        return False
    return names_a_file({field: None for field in map(field_of, keys) if field}) or bool(descriptions.reader_for(keys))


def _converted(text: Text, convert: Convert, line: int, value: Any) -> list[Entry]:
    try:
        return list(convert(text, line, value))
    except ValueError as error:
        return [Entry(line, None, problem=str(error))]


def _array(scanner: _Scanner, convert: Convert) -> Iterator[Entry]:
    for _ in scanner.members("[]"):
        yield from _converted(scanner.text, convert, scanner.line, scanner.value())


class _Wrapper:
    """An object that holds lists of files. Its own ``url`` is never one of them."""

    def __init__(self, scanner: _Scanner) -> None:
        self._scanner = scanner
        self._keys: set[str] = set()
        self._found = self._described = False
        self._version: Any = None
        self._sources: list[tuple[int, Any]] = []  # in a description these are its references, so they wait

    def entries(self) -> Iterator[Entry]:
        text = self._scanner.text
        line = self._scanner.line
        is_index = False
        count = 0
        for entry in self._members(0):
            is_index |= entry.shard
            count += 1
            yield entry
        if is_index:
            shards.check_version(self._version)
        if self._sources and not self._described:
            yield from self._release_sources()
        elif (kind := descriptions.kind_of(self._keys)) and not count:
            raise text.error(f"it is {kind}, with no files in a form that is read. {_NOT_A_LIST}", line)
        elif not self._found and not descriptions.MARKS.isdisjoint(self._keys):
            raise text.error(f"it is a dataset's description with no list of files. {_NOT_A_LIST}", line)
        elif not self._found and "url" in map(field_of, self._keys):
            raise text.error("the entry has a comma before its }, or is longer than 64 KiB", line)
        elif not self._found:
            raise text.error('the object has no "url", and no list under "files"', line)

    def _members(self, depth: int) -> Iterator[Entry]:
        scanner = self._scanner
        for _ in scanner.members("{}"):
            given = str(scanner.value())
            if len(self._keys) < _MAX_HELD:
                self._keys.add(given[:50])
            scanner.take(":")
            key = given.strip().lower()
            mark = scanner.peek()
            if mark == "[" and (key in LISTS or key in _DESCRIBED):
                self._found = True
                self._described |= key in _DESCRIBED
                yield from (
                    self._hold_sources() if key == "sources" else _array(scanner, LISTS.get(key) or _DESCRIBED[key])
                )
            elif mark == "{" and key.endswith("distribution") and key in _DESCRIBED:
                self._found = self._described = True
                yield from _converted(scanner.text, _DESCRIBED[key], scanner.line, scanner.value())
            elif mark == "{" and key == "entries" and depth:
                self._found = True
                yield from self._by_name()
            elif mark == "{" and key in _ENVELOPES and depth < _MAX_ENVELOPES:
                yield from self._members(depth + 1)
            elif key == "version" and not depth:
                self._version = scanner.value()
            else:
                scanner.skip()

    def _by_name(self) -> Iterator[Entry]:
        scanner = self._scanner
        convert = partial(_described_entries, descriptions.zenodo)
        for _ in scanner.members("{}"):
            line = scanner.line
            name = scanner.value()
            scanner.take(":")
            file = scanner.value()
            yield from _converted(scanner.text, convert, line, {"key": name} | file if isinstance(file, dict) else file)

    def _hold_sources(self) -> Iterator[Entry]:
        scanner = self._scanner
        for _ in scanner.members("[]"):
            self._sources.append((scanner.line, scanner.value()))
            if len(self._sources) == _MAX_HELD:
                yield from self._release_sources()

    def _release_sources(self) -> Iterator[Entry]:
        held = self._sources
        self._sources = []
        for line, value in () if self._described else held:
            yield from _converted(self._scanner.text, _plain_entries, line, value)
