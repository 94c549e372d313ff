"""JSON and JSON Lines, read an entry at a time, so a document may be of any size and on one line."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from typing import Any

from . import shards, stored
from .entries import Entry, columns, field_of, from_fields, names_a_file, without_own_checksum
from .foreign import descriptions
from .scanner import Scanner
from .text import Text

Convert = Callable[[Text, int, Any], Iterable[Entry]]

_ENVELOPES = ("result", "files", "data")  # objects that may hold the list, as in CKAN's and InvenioRDM's replies
_MAX_DEPTH = 3
_FEW = 1000
_NOT_A_LIST = "List the files' URLs instead"


@lru_cache(16)
def _may_nest(keys: tuple[str, ...]) -> bool:
    return not descriptions.MARKS.isdisjoint(keys)


def _plain(text: Text, line: int, value: Any) -> Iterator[Entry]:
    if isinstance(value, str):
        value = {"url": value}
    if not isinstance(value, dict):
        raise ValueError("an entry must be a URL, or an object with a url")
    keys, values = tuple(value), list(value.values())
    if _may_nest(keys) and descriptions.is_description(value):
        kind = descriptions.kind_of(keys) or "a dataset's description"
        raise ValueError(f"this entry is {kind}, not a file. Give one record with its files, or list their URLs")
    if reader := descriptions.reader_for(keys):
        yield from _described(reader, text, line, value)
        return
    text.warn_of_unused(keys)
    fields = {field: values[at] for field, at in columns(keys).items()}
    if "source" in value and "url" not in fields:
        fields = without_own_checksum(fields, str(fields.get("name")))
    yield from_fields(line, fields)


def _described(reader: descriptions.Reader, text: Text, line: int, value: Any) -> Iterator[Entry]:
    text.files_are_beside = True
    for fields in reader(text, value) if isinstance(value, dict) else [{"url": value}]:
        yield from_fields(line, fields)


def _shard(text: Text, line: int, value: Any) -> Iterator[Entry]:
    return shards.entries(line, value) if shards.is_shard(value) else _plain(text, line, value)


# The keys under which an object may hold its list, each with what turns an element into entries.
LISTS: dict[str, Convert] = dict.fromkeys(("files", "sources", "urls", "entries", "items", "data"), _plain)
LISTS["shards"] = _shard
_DESCRIBED: dict[str, Convert] = {key: partial(_described, reader) for key, reader in descriptions.LISTS.items()}


def entries(text: Text) -> Iterator[Entry]:
    scanner, first = Scanner(text), True
    while mark := scanner.peek():
        line = scanner.line
        whole = scanner.small_object() if mark == "{" else None
        if mark == "[":
            yield from _array(scanner, _plain)
        elif whole is not None and stored.MARK in whole:
            yield from stored.entries(text, scanner.value(), scanner.values())
        elif mark != "{" or (whole is not None and _is_entry(whole)):
            value = scanner.value()
            if first and whole and not scanner.peek() and descriptions.may_be_description(whole):
                kind = descriptions.kind_of(whole) or "a dataset's description"
                cause = f'it looks like {kind}, whose "url" is no file. {_NOT_A_LIST}, or put it in [ ] if it is one'
                raise text.error(cause, line)
            yield from _converted(text, _plain, line, value)
        elif whole is not None and descriptions.is_resource(whole):
            yield from _converted(text, _DESCRIBED["resources"], line, scanner.value())
        else:
            yield from _Wrapper(scanner).entries()
        first = False


def _is_entry(value: dict[str, Any]) -> bool:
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
        raise text.error(error, line) from None


def _array(scanner: Scanner, convert: Convert) -> Iterator[Entry]:
    for _ in scanner.members("[]"):
        yield from _converted(scanner.text, convert, scanner.line, scanner.value())


class _Wrapper:
    """An object that holds lists of files. Its own ``url`` is never one of them."""

    def __init__(self, scanner: Scanner) -> None:
        self._scanner = scanner
        self._keys: set[str] = set()
        self._found = self._described = False
        self._version: Any = None
        self._sources: list[tuple[int, Any]] = []  # in a description these are its references, so they wait

    def entries(self) -> Iterator[Entry]:
        text, line = self._scanner.text, self._scanner.line
        is_index, count = False, 0
        for entry in self._members(0):
            is_index, count = is_index or entry.shard, count + 1
            yield entry
        if is_index:
            shards.check_version(self._version)
        if self._sources and not self._described:
            yield from self._held_sources()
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
            if len(self._keys) < _FEW:
                self._keys.add(given[:50])
            scanner.take(":")
            key, mark = given.strip().lower(), scanner.peek()
            if mark == "[" and (key in LISTS or key in _DESCRIBED):
                self._found = True
                self._described |= key in _DESCRIBED
                yield from self._later() if key == "sources" else _array(scanner, LISTS.get(key) or _DESCRIBED[key])
            elif mark == "{" and key.endswith("distribution") and key in _DESCRIBED:
                self._found = self._described = True
                yield from _converted(scanner.text, _DESCRIBED[key], scanner.line, scanner.value())
            elif mark == "{" and key == "entries" and depth:
                self._found = True
                yield from self._by_name()
            elif mark == "{" and key in _ENVELOPES and depth < _MAX_DEPTH:
                yield from self._members(depth + 1)
            elif key == "version" and not depth:
                self._version = scanner.value()
            else:
                scanner.skip()

    def _by_name(self) -> Iterator[Entry]:
        scanner, convert = self._scanner, partial(_described, descriptions.zenodo)
        for _ in scanner.members("{}"):
            line, name = scanner.line, scanner.value()
            scanner.take(":")
            file = scanner.value()
            yield from _converted(scanner.text, convert, line, {"key": name} | file if isinstance(file, dict) else file)

    def _later(self) -> Iterator[Entry]:
        scanner = self._scanner
        for _ in scanner.members("[]"):
            self._sources.append((scanner.line, scanner.value()))
            if len(self._sources) == _FEW:
                yield from self._held_sources()

    def _held_sources(self) -> Iterator[Entry]:
        held, self._sources = self._sources, []
        for line, value in () if self._described else held:
            yield from _converted(self._scanner.text, _plain, line, value)
