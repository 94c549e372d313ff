"""The server's reply inside an error, wherever each HTTP or gRPC client keeps it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ..._core.errors import raw_description

# 520 to 524 are a CDN's, whose origin failed, is down or is slow. 529 is "overloaded".
RETRYABLE_STATUSES = frozenset({408, 425, 429, 500, 502, 503, 504, 520, 521, 522, 523, 524, 529})
THROTTLING_STATUSES = frozenset({429, 503, 529})
PUSHBACK = "grpc-retry-pushback-ms"


def attribute(holder: object, *path: str) -> Any:
    """The attribute at the end of ``path``, or None. A property that raises must not hide the user's error."""
    try:
        for name in path:
            holder = holder.get(name) if isinstance(holder, dict) else getattr(holder, name, None)
    except Exception:
        return None
    return holder


def says(error: BaseException, pattern: str) -> bool:
    return re.search(pattern, raw_description(error)) is not None


def status_of(error: BaseException) -> int | None:
    response = attribute(error, "response")
    if isinstance(response, dict):  # botocore
        found: Any = [attribute(response, "ResponseMetadata", "HTTPStatusCode")]
    elif type(error).__module__.startswith("obstore") or type(error).__name__ in ("MaxRetryError", "RetryError"):
        found = map(int, re.findall(r"(?:status code:|too many) (\d{3})\b", raw_description(error)))
    else:
        found = (attribute(holder, name) for holder in (response, error) for name in ("status_code", "status", "code"))
    return next((int(value) for value in found if isinstance(value, int) and 100 <= value < 600), None)


def headers_of(error: BaseException) -> dict[str, str]:
    """The reply's headers, or its gRPC trailers, by lower-case name."""
    response = attribute(error, "response")
    return lowered(
        attribute(response, "ResponseMetadata", "HTTPHeaders")
        or attribute(error, "trailing_metadata")
        or attribute(response, "trailing_metadata")
        or attribute(error, "headers")
        or attribute(response, "headers")
    )


def lowered(headers: Any) -> dict[str, str]:
    """Any client's headers as a dict. Values of one name are joined, as HTTP allows."""
    fields: dict[str, str] = {}
    try:
        # websockets' items() raises if a name comes twice.
        pairs = headers if callable(headers) else attribute(headers, "raw_items") or headers.items
        for key, value in pairs():
            name, text = str(key).lower(), str(value).strip()
            fields[name] = text if fields.get(name, text) == text else f"{fields[name]}, {text}"
    except Exception:
        return {}
    return fields


def server_verdict(headers: Mapping[str, str]) -> bool | None:
    """Whether the server said to try again, if it said."""
    if not re.fullmatch("[0-9]+", headers.get(PUSHBACK, "0")):
        return False
    return {"true": True, "false": False}.get(headers.get("x-should-retry", "").lower())


def retryable_reply(status: int, headers: Any) -> bool:
    """Is a reply with this status and these headers worth another request?"""
    verdict = server_verdict(lowered(headers)) if status >= 400 else False
    return status in RETRYABLE_STATUSES if verdict is None else verdict


def error_code(error: BaseException) -> str:
    """The name that a cloud's or a model's API gave to the failure, or ""."""
    found = [
        attribute(error, "response", "Error", "Code"),  # botocore
        attribute(error, "error_code"),  # azure
        attribute(error, "body", "error", "type"),  # anthropic
        attribute(error, "body", "code"),  # openai
        attribute(error, "body", "type"),
    ]
    if names := [name for name in found if isinstance(name, str)]:
        return " ".join(names)
    # Arrow's S3 filesystem and boto3's transfer manager give it only as text.
    told = re.search(r"AWS Error (UNKNOWN \(HTTP status \d+|\w+)|An error occurred \((\w+)", raw_description(error))
    return told[1] or told[2] if told else ""


def out_of_credit(error: BaseException) -> bool:
    """OpenAI and those that copy its API answer 429 for this too, though only a payment helps."""
    body = attribute(error, "response", "_content")  # httpx and requests; `content` might read from the network
    return "insufficient_quota" in error_code(error) or (isinstance(body, bytes) and b'"insufficient_quota"' in body)


def grpc_code(error: BaseException) -> str:
    code = attribute(error, "code")
    is_grpc = callable(code) and any(cls.__name__ == "RpcError" for cls in type(error).__mro__)
    name = attribute(code(), "name") if is_grpc else None
    if name == "RESOURCE_EXHAUSTED" and says(error, "larger than max|metadata size exceeds"):
        return "INVALID_ARGUMENT"  # the message will be as large next time
    return name or ""
