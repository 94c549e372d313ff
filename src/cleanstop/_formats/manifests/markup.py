"""Metalink 3 and 4 (RFC 5854), and the Internet Archive's ``files.xml``, read a file at a time.

A document with a DTD is refused, so no entity is ever expanded or fetched.
"""

from __future__ import annotations

from collections.abc import Iterator
from xml.parsers import expat

from ..._core.urls import scheme_of
from ..names import quoted
from .entries import CHECKSUMS, Entry, field_of, from_fields, without_own_checksum
from .text import MAX_LINE, Text, clean, is_comment

_MAX_DEPTH = 32
_MAX_URLS = 10_000  # of one file
_MAX_NAMES = 1000  # of elements and attributes, which the parser keeps
_KINDS = {
    "urlset": "a sitemap",
    "sitemapindex": "a sitemap",
    "listbucketresult": "a bucket's listing (give its s3:// or gs:// prefix as a source)",
    "enumerationresults": "a container's listing (give its az:// prefix as a source)",
    "rss": "a news feed",
    "feed": "a news feed",
    "catalog": "a THREDDS catalogue",
    "mets": "a METS document",
    "rdf": "an RDF description",
    "resource": "a DataCite record",
    "error": "a server's error message",
}


def entries(text: Text) -> Iterator[Entry]:
    document = _Document(text)
    begun = False
    parser = expat.ParserCreate("utf-8")
    parser.StartDoctypeDeclHandler = _refuse_dtd
    parser.StartElementHandler = document.start
    parser.EndElementHandler = document.end
    parser.CharacterDataHandler = document.characters
    try:
        for piece in text.pieces():
            if not document.open and (is_comment(clean(piece)) or not clean(piece)):
                continue
            data = (piece if begun else piece.lstrip(" \t\ufeff")).encode(errors="surrogateescape")
            begun = True
            document.quiet += len(data)
            parser.Parse(data, False)
            if document.quiet > 4 * MAX_LINE:  # the parser reads an unfinished tag again with each piece
                raise ValueError("a tag or comment is longer than 256 KiB")
            yield from document.found
            document.found.clear()
        parser.Parse(b"", True)
    except expat.ExpatError as error:
        raise ValueError(f"it is not valid XML in UTF-8: {expat.ErrorString(error.code)}") from None
    yield from document.found


def _refuse_dtd(name: str, *_: object) -> None:
    raise ValueError("it is XML with a DOCTYPE, which no list that we read has; remove that")


class _Document:
    def __init__(self, text: Text) -> None:
        self.found: list[Entry] = []
        self.open: list[tuple[str, dict[str, str]]] = []
        self.quiet = 0  # bytes since the parser last reported anything
        self._text = text
        self._content = ""
        self._line = 0
        self._names: set[str] = set()
        self._fields: dict[str, object] = {}
        self._urls: list[tuple[int, str]] = []

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        self._names.update((tag, *attributes))
        tag = tag.rpartition(":")[2].lower()
        if not self.open and tag not in ("metalink", "files"):
            kind = _KINDS.get(tag) or f"HTML or XML that begins with <{tag[:40]}>"
            raise ValueError(f"it is {kind}. Of XML, only Metalink and the Internet Archive's files.xml are read")
        if len(self.open) == _MAX_DEPTH or len(self._names) > _MAX_NAMES:
            raise ValueError("it is nested too deeply, or has too many kinds of element")
        self.open.append((tag, attributes))
        self._content = ""
        self.quiet = 0
        if tag == "file":
            self._line = self._text.line
            self._fields = {"path": attributes.get("name")}
            self._urls = []

    def characters(self, data: str) -> None:
        self.quiet = 0
        if len(self._content) <= MAX_LINE:
            self._content += data

    def end(self, _: str) -> None:
        tag, attributes = self.open.pop()
        content = self._content.strip()
        too_long = len(self._content) > MAX_LINE
        self._content = ""
        self.quiet = 0
        if tag == "file":
            self.found.append(self._entry())
        elif not self.open or self.open[-1][0] not in ("file", "verification", "resources"):
            return  # such as the hash of a piece, or the publisher's URL
        elif tag == "url":
            if too_long or len(self._urls) == _MAX_URLS:
                raise ValueError(f"a file has a URL longer than 64 KiB, or more than {_MAX_URLS:,} of them")
            if scheme_of(content) in ("http", "https") and attributes.get("type") != "bittorrent":
                self._urls.append((_rank(attributes), content))
        elif (field := field_of(attributes.get("type", "")[:20] if tag == "hash" else tag)) in ("size", *CHECKSUMS):
            self._fields[str(field)] = content
        elif tag == "hash":
            self._fields["unknown hash"] = attributes.get("type", "")

    def _entry(self) -> Entry:
        fields = self._fields
        name = str(self._fields.get("path") or "")
        if not name:
            raise ValueError("a <file> has no name")
        if self.open[0][0] == "files":
            return from_fields(self._line, without_own_checksum(fields, name))
        if not self._urls:
            raise ValueError(f"this Metalink has no http or https URL for {quoted(name)}")
        url, *mirrors = dict.fromkeys(url for _, url in sorted(self._urls, key=lambda pair: pair[0]))
        entry = from_fields(self._line, fields | {"url": url, "mirrors": mirrors})
        if entry.checksum is None and "unknown hash" in fields:
            self._text.warn("hash", f"the hash of {quoted(name)} is of an unknown type, so it is not checked")
        return entry


def _rank(attributes: dict[str, str]) -> int:
    """Lowest first. Version 4 has ``priority``, where 1 is best, and version 3 ``preference``, where 100 is."""
    priority, preference = (attributes.get(name, "").strip()[:9] for name in ("priority", "preference"))
    return int(priority) if priority.isdecimal() else -int(preference) if preference.isdecimal() else 999_999
