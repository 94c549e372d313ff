"""Read the stores' XML, and turn their refusals into our errors."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping

from ..._core.errors import BODY_KEPT, SourceError
from ..._retry.backoff import parse_retry_after
from ..._retry.clients import retryable_reply
from ..base import TransientError
from ..http.engines.base import Response

TRANSIENT_CODES = frozenset(
    """RequestTimeout IncompleteBody SlowDown InternalError Throttling ThrottlingException RequestLimitExceeded
    TooManyRequestsException IDPCommunicationError ServerBusy OperationTimedOut temporarily_unavailable""".split()  # noqa: SIM905
)
# The bytes that arrived do not match the checksum that came with them.
_DAMAGE_CODES = (
    "BadDigest",
    "InvalidDigest",
    "XAmzContentSHA256Mismatch",
    "XAmzContentChecksumMismatch",
    "Md5Mismatch",
)
_MAX_TEXT = 64 << 20
_ENTITY = re.compile(r"&(?:#([0-9]{1,7})|#x([0-9a-fA-F]{1,6})|(amp|lt|gt|quot|apos));")
_ENTITIES = {"amp": "&", "lt": "<", "gt": ">", "quot": '"', "apos": "'"}
_RESTORE = "It is in an archive tier: restore it first"
_REGION = "The bucket is in another region or at another endpoint. Set AWS_REGION, and check AWS_ENDPOINT_URL."
_EXPIRED = "The credentials have expired. Log in again, or set new ones."
_ADVICE: dict[int | str, str] = {
    401: "Check the credentials.",
    403: "Check the credentials, and what they may do in this bucket.",
    404: "Check the bucket and the name; a prefix must end in /.",
    "InvalidObjectState": f"{_RESTORE}, with `aws s3api restore-object`.",
    "BlobArchived": f"{_RESTORE}, with `az storage blob set-tier`.",
    "BlobBeingRehydrated": "It is being restored from the archive tier. Try again when that is done.",
    "NoSuchBucket": "Check the bucket's name.",
    "ContainerNotFound": "Check the container's name.",
    "PermanentRedirect": _REGION,
    "AuthorizationHeaderMalformed": _REGION,
    "IllegalLocationConstraintException": _REGION,
    "ExpiredToken": _EXPIRED,
    "TokenRefreshRequired": _EXPIRED,
    "RequestTimeTooSkewed": "This machine's clock is wrong. Set it.",
    "UserProjectMissing": "The requester pays for this bucket. Set GOOGLE_CLOUD_QUOTA_PROJECT to the project to bill.",
}


async def text_of(response: Response) -> str:
    """Read a response, and close it."""
    content = bytearray()
    try:
        while chunk := await response.read():
            content += chunk
            if len(content) > _MAX_TEXT:
                raise SourceError(
                    f"{response.request.label}: the reply is too long to be a store's. Check the endpoint."
                )
    finally:
        await response.aclose()
    return content.decode(errors="surrogateescape")


def field(text: str, tag: str) -> str:
    """The text of the first such element. An XML parser would refuse a whole listing for one control character."""
    start = text.find(f"<{tag}>")
    if start < 0:
        return ""
    start += len(tag) + 2
    return unescape(text[start : max(start, text.find("<", start))])


def unescape(text: str) -> str:
    def character(found: re.Match[str]) -> str:
        if found[3]:
            return _ENTITIES[found[3]]
        number = int(found[1]) if found[1] else int(found[2], 16)
        return found[0] if number > sys.maxunicode or 0xD800 <= number < 0xE000 else chr(number)

    return _ENTITY.sub(character, text) if "&" in text else text


def elements(text: str, tag: str) -> list[str]:
    """What each such element holds, as it is written."""
    return [part.partition(f"</{tag}>")[0] for part in text.split(f"<{tag}>")[1:]]


def error_code(text: str) -> str:
    """From XML or JSON."""
    found = re.search(r'(?:<Code>|"(?:error|[Cc]ode)" *: *")([\w.]{1,80})', text)
    return found[1] if found else ""


def refusal(label: str, status: int, headers: Mapping[str, str], text: str, *, signed: bool) -> SourceError:
    """The error for a reply that is no success."""
    code = error_code(text) or headers.get("x-ms-error-code", "")[:80]  # the reply to a HEAD has no text
    cause = f"{label}: HTTP {status} {code}".strip()
    error: SourceError
    if retryable_reply(status, headers) or code in TRANSIENT_CODES:
        error = TransientError(cause, status, parse_retry_after(headers, status))
    elif code in _DAMAGE_CODES:
        error = TransientError(f"{cause}: the bytes were damaged on their way", status)
        error.outage = False
    else:
        advice = _advice(status, code, signed=signed) or " ".join(field(text, "Message").split())[:300]
        error = SourceError(f"{cause}. {advice}".strip(), status)
    error.code = code or None
    error._keep_reply(headers, text[:BODY_KEPT].encode(errors="surrogateescape"))
    return error


def _advice(status: int, code: str, *, signed: bool) -> str | None:
    if status == 301:
        return _REGION
    if code in _ADVICE:
        return _ADVICE[code]
    if status in (401, 403) and not signed:
        return "The request was not signed, and this is not public. Give credentials."
    return _ADVICE.get(status)
