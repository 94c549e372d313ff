"""What an HTTP reply means, after RFC 9110. No I/O happens here.

Invariants: bytes belong where the reply's own headers put them, never where we asked for them; and only a
strong validator proves a version.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from http import HTTPStatus

from ..._core.errors import SourceError
from ..._retry.backoff import parse_http_date, parse_retry_after
from ..._retry.clients import retryable_reply
from ..base import RestartDownload, TransientError, Version
from . import digests
from .url import HttpUrl

Headers = Mapping[str, str]  # with lower-case names and stripped values

REDIRECTS = frozenset({301, 302, 303, 307, 308})
MAX_REDIRECTS = 20

_RANGE = re.compile(r"bytes[ =]*(?:([0-9]{1,19}) *- *([0-9]{1,19})|\*) */ *(?:([0-9]{1,19})|\*)", re.IGNORECASE)
# A "?" is a wildcard only where what follows is no query, as in part-?.csv.
_GLOB = re.compile(r"^[^?]*(?:\*|\[[^/?]+\]|/$)|\?[^=&]*\.\w+$")
NO_LISTING = (
    "An HTTP folder or glob cannot be listed: give the files' own URLs, a range such as part-{0..9}.csv, or a manifest."
)
_ADVICE = {
    401: "Send credentials with headers=.",
    403: "Check the credentials, and that a signed URL has not expired.",
    404: "Check the URL.",
    407: "Put the proxy's credentials in HTTPS_PROXY or HTTP_PROXY.",
}


_parse_date = functools.lru_cache(maxsize=64)(parse_http_date)  # a dataset's files share few dates


def refusal(label: str, status: int, headers: Headers) -> SourceError:
    """The error for a status that is not what we asked for."""
    phrase = next((f" {known.phrase}" for known in HTTPStatus if known == status), "")
    # GitHub, among others, answers 403 once a rate limit is used up.
    limited = status == 403 and ("retry-after" in headers or headers.get("x-ratelimit-remaining") == "0")
    if limited or retryable_reply(status, headers):
        return TransientError(f"{label}: HTTP {status}{phrase}", status, parse_retry_after(headers, status))
    return SourceError(f"{label}: HTTP {status}{phrase}. {_ADVICE.get(status, '')}".strip(), status)


def for_folder_or_glob(error: SourceError, url: HttpUrl) -> SourceError:
    """``error``, with better advice if ``url`` looks like many files. Only a refusal shows that it is not one."""
    target = url.path + "".join(url.text.partition("?")[1:])
    if type(error) is SourceError and error.status in (400, 403, 404) and _GLOB.search(target):
        return error._reworded(f"{error} {NO_LISTING}")
    return error


def place(
    label: str, status: int, headers: Headers, length: int | None, *, ranged: bool
) -> tuple[int, int | None, int | None]:
    """Where in the file a reply of that ``length`` starts and ends, and the file's size."""
    if status not in (200, 203, 206) and not (ranged and status in (412, 416)):
        raise refusal(label, status, headers)
    if status in (200, 203) and "content-range" not in headers:
        return 0, length, length
    match = _RANGE.fullmatch(headers.get("content-range", ""))
    first, last, total = (None if text is None else int(text) for text in (match.groups() if match else [None] * 3))
    if status == 416 and (size := unsatisfied_size(headers)) is not None:
        return size, size, size
    if status < 300 and first is not None and last is not None:
        inside = first <= last and (total is None or last < total)
        if inside and length in (None, last + 1 - first):
            return first, last + 1, total
    if status == 200 and not ranged and length is not None and (total == length or not match):
        return 0, length, length  # there the header has no meaning (14.4)
    raise RestartDownload(f"{label}: HTTP {status} came with no Content-Range that fits its body")


def is_final(end: int | None, total: int | None, *, framed: bool) -> bool:
    """Is the end of a reply, which ``place`` has placed, known to be the end of the file?"""
    return total is not None or (end is None and framed)


def unsatisfied_size(headers: Headers) -> int | None:
    """The size in a 416's ``Content-Range: bytes */size``."""
    match = _RANGE.fullmatch(headers.get("content-range", ""))
    return int(match[3]) if match and match[3] and not match[1] else None


def version_of(headers: Headers, total: int | None) -> Version:
    tag = headers.get("etag", "") or None
    modified = _parse_date(headers.get("last-modified"))
    if tag == '""':
        tag = None  # sent for every version alike
    if modified is not None and not 0 < modified < 1 << 33:
        modified = None  # the epoch is what servers send when they do not know
    proof = None
    if tag is not None:
        proof = None if tag.upper().startswith("W/") or not tag.isascii() else tag
    elif modified is not None and (_parse_date(headers.get("date")) or 0) > modified:
        proof = headers["last-modified"]  # strong only once its second is over (8.8.2.2), and with no tag (13.1.5)
    proof = proof if proof and proof.isascii() and proof.isprintable() else None
    return Version(
        total,
        modified and modified * 10**9,
        tag,
        proof,
        headers=headers,
        checksum=digests.stated(headers, total, whole="content-range" not in headers),
        label=digests.label(headers),
    )


def range_headers(start: int, end: int | None, held: Version) -> dict[str, str]:
    headers = {"range": f"bytes={start}-{'' if end is None else end - 1}"}
    return headers | {"if-range": held.proof} if held.proof else headers
