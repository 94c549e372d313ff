"""The checksums that replies state in their headers. No I/O happens here."""

from __future__ import annotations

import base64
import re
from collections.abc import Iterator, Mapping

# With their sizes in bytes, the cheapest first: SHA-256 is taken of every download anyway.
_SIZES = {"sha256": 32, "crc64nvme": 8, "crc32c": 4, "crc32": 4, "sha1": 20, "sha512": 64, "md5": 16}
_S3 = {f"x-amz-checksum-{algorithm}": algorithm for algorithm in _SIZES}
_LISTS = ("digest", "repr-digest", "content-digest")
_HEADERS = frozenset({*_LISTS, "content-md5", "x-goog-hash", "x-ms-blob-content-md5", *_S3})
_LISTED = re.compile(r"([\w-]+) *= *:?([\w+/=]+)")
_LABELS = ("x-amz-meta-sha256", "x-goog-meta-sha256", "x-ms-meta-sha256")


def stated(headers: Mapping[str, str], size: int | None, *, whole: bool) -> str | None:
    """The checksum of a file of ``size`` bytes, as a reply with all of it, or else with a range, states it."""
    if _HEADERS.isdisjoint(headers) or _was_transcoded(headers, size):
        return None
    found = {}
    for algorithm, text in _candidates(headers, whole=whole):
        try:
            digest = base64.b64decode(text, validate=True)
        except ValueError:  # such as S3's checksum of the parts' checksums, which ends in their number
            continue
        if len(digest) == _SIZES.get(algorithm):
            found[algorithm] = digest.hex()
    return next((f"{algorithm}:{found[algorithm]}" for algorithm in _SIZES if algorithm in found), None)


def label(headers: Mapping[str, str]) -> str | None:
    """The SHA-256 in an object's metadata, where ``upload`` puts it. No store checks that, so it may be stale."""
    for name in _LABELS:
        if name in headers and re.fullmatch("[0-9a-f]{64}", headers[name]):
            return f"sha256:{headers[name]}"
    return None


def is_known(checksum: object) -> bool:
    """Could it have come from here?"""
    return isinstance(checksum, str) and checksum.partition(":")[0] in _SIZES


def _candidates(headers: Mapping[str, str], *, whole: bool) -> Iterator[tuple[str, str]]:
    for name in _LISTS if whole else _LISTS[:2]:  # the last is of the range
        if name in headers:
            yield from _listed(headers[name])
    if whole and "content-md5" in headers:
        yield "md5", headers["content-md5"]
    if headers.get("etag", "").startswith("W/"):  # no store sends that: a cache has changed the bytes
        return
    if "x-goog-hash" in headers:
        yield from _listed(headers["x-goog-hash"])
    if "x-ms-blob-content-md5" in headers:
        yield "md5", headers["x-ms-blob-content-md5"]
    if whole and _s3_covers_the_bytes(headers):
        for name in _S3.keys() & headers.keys():
            yield _S3[name], headers[name]


def _s3_covers_the_bytes(headers: Mapping[str, str]) -> bool:
    """An object that was sent in parts may have a checksum of their checksums. On Garage only its ETag shows that."""
    if "x-amz-checksum-type" in headers:
        return headers["x-amz-checksum-type"] == "FULL_OBJECT"
    return not re.search(r'-\d+"?$', headers.get("etag", ""))


def _listed(header: str) -> Iterator[tuple[str, str]]:
    for name, text in _LISTED.findall(header):
        algorithm = name.lower().replace("-", "")
        yield "sha1" if algorithm == "sha" else algorithm, text


def _was_transcoded(headers: Mapping[str, str], size: int | None) -> bool:
    """Google states the checksum of what it has stored, even as it sends something else."""
    if size is not None and headers.get("x-goog-stored-content-length", str(size)) != str(size):
        return True
    return headers.get("x-goog-stored-content-encoding") == "gzip" and "content-encoding" not in headers
