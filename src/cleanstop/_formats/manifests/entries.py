"""What a manifest says of one file, and how named fields (CSV columns, JSON keys) become that."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from .. import checksums

_ALGORITHMS = ("sha256", "sha512", "sha384", "sha224", "sha1", "md5")  # the first one given is used
_SPELLINGS = {
    "url": ("url", "urls", "uri", "link", "href", "downloadurl", "fileurl"),
    "path": ("path", "filepath", "filename"),
    "name": ("name", "file"),  # may be a mere label, so it counts only when there is neither url nor path
    "size": ("size", "bytes", "sizebytes", "sizeinbytes", "filesize"),
    "checksum": ("checksum", "hash", "digest"),
    "mirrors": ("mirrors", "mirror"),
    **{name: (name, f"{name}sum", f"{name}hash", f"{name}checksum") for name in _ALGORITHMS},
}
_FIELDS = {spelling: field for field, spellings in _SPELLINGS.items() for spelling in spellings}
CHECKSUMS = ("checksum", *_ALGORITHMS)
_CHECKSUM = re.compile(r"([\w-]{1,20} ?[:=] ?)?[0-9a-fA-F]+")
_LIKE_CHECKSUM = (
    r"md5|sha[- ]?\d|che?c?k ?sum|cksum|digest|blake\d|xxh|adler32|whirlpool"
    r"|\b(?:sha|(?:file|content)?hash(?:es|value|sum)?|crc(?:\d+c?)?|e ?tag|integrity|fingerprint|fixity|tiger)\b"
)
_QUALIFIED_CHECKSUM = re.compile(
    rf"(?:file|content|checksum|hash|digest)*({'|'.join(_ALGORITHMS)})(?:sum|checksum|hash|digest|hex)*"
    "|file(?:checksum|hash|digest)"
)
_NOTHING = {"", "-", "na", "n/a", "#n/a", "nan", "none", "null", "\\n"}


class Output(NamedTuple):
    """What a run made of a source."""

    steps: tuple[str, ...]  # of "extracted", "decompressed" and "compressed"
    name: str


class Content(NamedTuple):
    checksum: str | None
    size: int | None  # for a folder, the number of its files


@dataclass(slots=True, eq=False, repr=False)
class Entry:
    """Without a ``url``, ``path`` is also the file's literal name at the base URL. ``checksum`` is in normal form."""

    line: int
    url: str | None
    path: str | None = None
    checksum: str | None = None
    size: int | None = None
    mirrors: tuple[str, ...] = ()
    output: Output | None = None
    exact: bool = False  # we wrote it, so odd characters are no sign of a wrong encoding
    shard: bool = False  # of an MDS index, so by default it lies beside the manifest
    inside: Content | None = None  # what it decompresses or is extracted to
    last: bool = False  # an index, to be fetched after the rest
    trusted: tuple[str, ...] | None = None  # if a server chose its URLs: those that may see the caller's secrets
    problem: str | None = None  # why this line cannot be read; it then says nothing else


@lru_cache(256)
def field_of(label: str) -> str | None:
    return _FIELDS.get(_letters(label))


def _letters(label: str) -> str:
    return re.sub("[^a-z0-9]", "", label.lower())


def checksum_field_of(label: str, owner: str = "") -> str | None:
    """For a label that says more than ``md5``, such as ``file_md5``, or ``BAM_MD5`` for the ``owner`` ``BAM``."""
    stem = re.sub("(url|uri|link|path)$", "", _letters(owner))
    match = _QUALIFIED_CHECKSUM.fullmatch(_letters(label[:100]).removeprefix(stem))
    return match and (match[1] or "checksum")


@lru_cache(16)
def columns(labels: tuple[str, ...]) -> dict[str, int]:
    """Where each field that we know is."""
    found: dict[str, int] = {}
    for index, label in enumerate(labels):
        if (field := field_of(label)) and found.setdefault(field, index) != index and field != "name":
            raise ValueError(f"{labels[found[field]].strip()!r} and {label.strip()!r} both give the {field}; keep one")
    if found.keys().isdisjoint(CHECKSUMS):
        for index, label in enumerate(labels):
            if (field := checksum_field_of(label)) and found.setdefault(field, index) != index:
                raise ValueError(f"{labels[found[field]].strip()!r} and {label.strip()!r} give the {field}; keep one")
    return found


def names_a_file(fields: Mapping[str, object]) -> bool:
    described = "size" in fields or not fields.keys().isdisjoint(CHECKSUMS)
    return "url" in fields or (described and ("path" in fields or "name" in fields))


def from_fields(line: int, fields: Mapping[str, object]) -> Entry:
    """Raises ``ValueError``, which quotes no value that could be a secret."""
    url = _text(fields, "url")
    path = _text(fields, "path")
    if "url" not in fields:
        path = path or _text(fields, "name")
    if url is None and ("url" in fields or path is None):
        raise ValueError("it has no url")
    sums = [
        checksum(given, None if field == "checksum" else field)
        for field in CHECKSUMS
        if field in fields and (given := _text(fields, field)) and given.lower() not in _NOTHING
    ]
    if len(sums) > 1 and len({given.partition(":")[0] for given in sums}) < len(set(sums)):
        raise ValueError("its checksums contradict each other")
    mirrors = fields.get("mirrors") or []
    mirrors = mirrors.split() if isinstance(mirrors, str) else mirrors
    if not isinstance(mirrors, list) or (mirrors and not all(isinstance(mirror, str) for mirror in mirrors)):
        raise ValueError("mirrors must be a list of URLs")
    return Entry(line, url, path, sums[0] if sums else None, _size(fields.get("size")), tuple(mirrors))


def without_own_checksum(fields: dict[str, object], name: str) -> dict[str, object]:
    """The Internet Archive lists the list itself, with a checksum that is not of its bytes."""
    return {"path": name} if name.endswith("_files.xml") and "/" not in name else fields


@lru_cache(16)
def unused_checksum(labels: tuple[str, ...]) -> str | None:
    """A label that seems to be a checksum's, where none is one that we read."""
    if any(field_of(label) in CHECKSUMS or checksum_field_of(label) for label in labels):
        return None
    words = (re.sub("(?<=[a-z])(?=[A-Z])|_", " ", label[:100]).lower() for label in labels)
    return next((label for label, spaced in zip(labels, words, strict=True) if re.search(_LIKE_CHECKSUM, spaced)), None)


def checksum(text: str, algorithm: str | None = None) -> str:
    if not (match := _CHECKSUM.fullmatch(text)):
        raise ValueError(f"the {algorithm or 'checksum'} is not hex digits, or 'algorithm:hex'")
    if algorithm and not match[1]:
        text = f"{algorithm}:{text}"
    elif not match[1] and len(text) not in checksums.BY_LENGTH:
        raise ValueError(f"the checksum has {len(text)} hex digits; MD5 has 32, SHA-1 40 and SHA-256 64")
    return checksums.parse(text)


def _text(fields: Mapping[str, object], field: str) -> str | None:
    value = fields.get(field)
    if value is not None and not isinstance(value, str):
        raise ValueError(f"the {field} must be text, in quotes")
    return (value or "").strip() or None


def _size(value: object) -> int | None:
    """Exact bytes only: a rounded size would fail a good file."""
    text = "" if value is None else str(value).strip().lstrip("'")
    if text.isdigit() and text.isascii() and len(text) <= 20:
        return int(text)
    if text.lower() in _NOTHING:
        return None
    if match := re.fullmatch(r"\+?([0-9]{1,20})(?:[.,]0{1,2})?(?: ?(?:B|bytes))?", text):
        return int(match[1])
    match = re.fullmatch(r"([1-9])[.,]?((?<=[.,])[0-9]+|)[eE]\+?([0-9]{1,2})", text)
    if match and len(match[2]) == int(match[3]):
        return int(match[1] + match[2])  # no digit was rounded away
    grouped = re.fullmatch(r"([1-9][0-9]{0,2}([,.'\u2019_\s])[0-9]{3}(?:\2[0-9]{3}){0,5})(?:(?!\2)[.,]00?)?", text)
    if grouped and not re.fullmatch(r"\d+[.,]000", text):  # 1.000 is one, or a thousand
        return int(re.sub(r"\D", "", grouped[1]))
    shown = f", not {text!r}" if re.fullmatch(r"[-+\d.,eE ]{1,20}[a-zA-Z]{0,3}", text) else ""
    raise ValueError(f"the size must be the exact number of bytes, in digits only{shown}")
