"""Forms with a file a line and no header: URLs, the output of ``sha256sum`` and its kin, and pooch registries."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ..._core.urls import scheme_of
from ..names import MAX_LENGTH
from .entries import Entry, checksum
from .text import WORD, Text, is_comment

_GNU = re.compile(r"(\\?)([0-9a-fA-F]{20,}+)(\s++\*?)(.+)")
_BSD = re.compile(r"(\\?)([A-Za-z][\w-]{1,15}) ?\((.+)\) ?= ?([0-9a-fA-F]+)")
_DIGEST = re.compile(r"(?i:md5|sha|blake|xxh)[\w-]*:\w+|[0-9a-fA-F]{20,}")
_MORE_COLUMNS = re.compile(
    r"""\t|\s"?[a-z][a-z0-9]+://|[,;]"?https?://|[,;]\s*+"?(?:\w+:)?[0-9a-f]{32,}+"?(?:[,;]|$)"""
)
_ONE_WORD = re.compile(WORD)
_ESCAPES = {"\\": "\\", "n": "\n", "r": "\r"}


def is_entry(line: str) -> bool:
    """Whether it is plainly a source, and so no title."""
    return bool(scheme_of(line.lstrip('"\t')) or _with_checksum(line.strip()))


def entries(text: Text) -> Iterator[Entry]:
    # In a list of checksums, a line without one is damaged, and must not pass for a relative URL.
    summed = any(_with_checksum(line.strip()) for _, line in text.head if not is_comment(line))
    armour = ""  # of a PGP clear signature, which is not checked
    for padded in text.lines():
        if "=" in padded and padded.lstrip().startswith(("out=", "dir=", "checksum=")):
            raise ValueError("it is an aria2 option, but the first lines have none; put one under the first URL too")
        if not (summed or armour) and _ONE_WORD.fullmatch(padded):
            yield Entry(text.line, padded)
            continue
        line = padded.strip()
        if line.startswith(("-----BEGIN PGP ", "-----END PGP ")):
            armour = line.strip("-")
            continue
        if armour == "BEGIN PGP SIGNATURE" or (armour and line.startswith("Hash: ")) or is_comment(line):
            continue
        if parts := _with_checksum(line):
            name, digest, algorithm, url = parts
            digest = checksum(digest, algorithm)
            yield Entry(text.line, name, None, digest) if scheme_of(name) else Entry(text.line, url, name, digest)
        elif summed and not (scheme_of(line) and len(line.split()) == 1):
            raise ValueError("expected 'HEX  name', 'ALGO (name) = HEX' or 'name HEX', like the other lines")
        else:
            yield Entry(text.line, _url(line))


def _with_checksum(line: str) -> tuple[str, str, str | None, str | None] | None:
    """The name, digest, algorithm and URL."""
    if match := _BSD.fullmatch(line):
        return _unescape(match[3]) if match[1] else match[3], match[4], match[2], None
    gnu = _GNU.fullmatch(line)
    if not (gnu and gnu[3] != " "):  # a name may be hex too; only pooch puts a single space after it
        rest, url = line, None
        if len(words := line.rsplit(None, 1)) == 2 and scheme_of(words[1]):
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
        raise ValueError("it has several columns; give one URL a line, or add a header such as url,path,size,sha256")
    return line
