"""Which errors are worth another attempt. Other libraries' errors are known by name, never imported."""

from __future__ import annotations

import errno
import os
import re
import socket
import stat
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeAlias, get_origin

from .._core.cancel import causes
from .._core.errors import CleanstopError, raw_description
from .callables import is_async

Predicate: TypeAlias = Callable[[Exception], bool]
On: TypeAlias = type[BaseException] | Iterable[type[BaseException]] | Callable[[Any], object]
Match: TypeAlias = str | re.Pattern[str] | Iterable[str | re.Pattern[str]]

RETRYABLE_STATUSES = frozenset({408, 425, 429, 500, 502, 503, 504})
WINDOWS = sys.platform == "win32"

_NETWORK_ERRNOS = {errno.ENETDOWN, errno.ENETUNREACH, errno.ENETRESET, errno.EHOSTDOWN, errno.EHOSTUNREACH}
# By top-level package and class name. The nearest class in an error's ancestry decides.
_KNOWN = {
    f"{package}.{name}": verdict
    for packages, verdict, names in [
        ("cleanstop", True, "CircuitOpen BulkheadFull"),
        ("httpx httpx2", True, "TransportError"),
        ("httpcore httpcore2", True, "NetworkError TimeoutException RemoteProtocolError ProxyError"),
        ("httpx httpx2", False, "UnsupportedProtocol LocalProtocolError"),
        ("aiohttp", True, "ClientConnectionError ClientPayloadError"),
        ("aiohttp", False, "ServerFingerprintMismatch"),
        ("requests", True, "ConnectionError Timeout ChunkedEncodingError"),
        ("urllib3", True, "ProtocolError TimeoutError MaxRetryError"),
        ("http", True, "IncompleteRead"),
        ("ssl", True, "SSLEOFError SSLZeroReturnError"),
        ("anyio", True, "BrokenResourceError ConnectionFailed"),
        ("botocore", True, "ConnectionError HTTPClientError IncompleteReadError"),
        ("google", True, "TransportError"),
        ("azure", True, "ServiceRequestError ServiceResponseError"),
    ]
    for package in packages.split()
    for name in names.split()
}
_THROTTLING = re.compile(
    "Throttl|SlowDown|TooManyRequests|RequestLimitExceeded|ProvisionedThroughputExceeded|BandwidthLimitExceeded"
    "|RequestTimeout|ServiceUnavailable|InternalError|ServerBusy|OperationTimedOut"
)
# Arrow's S3 filesystem and boto3's transfer manager give the cause only as text.
_AS_TEXT = re.compile(
    r"AWS Error (INTERNAL_FAILURE|NETWORK_CONNECTION|SLOW_DOWN|THROTTLING|SERVICE_UNAVAILABLE"
    rf"|UNKNOWN \(HTTP status 503\))|An error occurred \(\w*({_THROTTLING.pattern})"
)


def transient(error: BaseException) -> bool:
    """Might ``error`` pass by itself?

    True for connection errors, time-outs, HTTP 408, 425, 429, 500, 502, 503 and 504, file locks, a guard's
    refusal and cloud throttling. False for a bad certificate, and for a transfer that has given up.
    """
    if isinstance(error, BaseExceptionGroup):
        return all(map(transient, error.exceptions))
    if not isinstance(error, Exception):
        return False
    if any(type(link).__name__ == "SSLCertVerificationError" for link in causes(error)):
        return False
    for cls in type(error).__mro__:
        if (known := _KNOWN.get(f"{cls.__module__.partition('.')[0]}.{cls.__name__}")) is not None:
            return known
    if isinstance(error, CleanstopError):
        return False
    if isinstance(error, ConnectionError | TimeoutError) or file_locked(error) or _busy_code(error):
        return True
    if (status := _http_status(error)) is not None:
        return status in RETRYABLE_STATUSES
    if isinstance(error, socket.gaierror):
        return error.errno == socket.EAI_AGAIN
    if isinstance(error, OSError):
        if error.errno is None:  # a wrapper: urllib's URLError, or anyio's "All connection attempts failed"
            inner = getattr(error, "reason", None) or error.__cause__
            return isinstance(inner, BaseException) and error not in causes(inner.__cause__) and transient(inner)
        return error.errno in _NETWORK_ERRNOS
    return False


def throttled(error: BaseException) -> bool:
    """Does ``error`` say that the server wants fewer calls?"""
    if isinstance(error, BaseExceptionGroup):
        return all(map(throttled, error.exceptions))
    return isinstance(error, Exception) and (_http_status(error) in (429, 503, 529) or _busy_code(error))


def _busy_code(error: Exception) -> bool:
    response = getattr(error, "response", None)
    details = response.get("Error") if isinstance(response, dict) else None
    code = details.get("Code") if isinstance(details, dict) else getattr(error, "error_code", None)
    return bool(_THROTTLING.search(code) if isinstance(code, str) else _AS_TEXT.search(raw_description(error)))


def _http_status(error: Exception) -> int | None:
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        found = [response.get("ResponseMetadata", {}).get("HTTPStatusCode")]
    else:
        names = ("status_code", "status", "code")
        found = (getattr(holder, name, None) for holder in (response, error) for name in names)  # type: ignore[assignment]
    return next((int(value) for value in found if isinstance(value, int) and 100 <= value < 600), None)


def file_locked(error: BaseException) -> bool:
    """Is ``error`` what Windows raises while another process holds a file?

    "Access denied" also means a read-only file, or a folder where a file should be. Those will not pass,
    so this looks at the paths in the error to tell them apart.
    """
    if not isinstance(error, OSError):
        return False
    code = getattr(error, "winerror", None)
    if code in (32, 33, 1224):  # sharing violation, lock violation, mapped into memory
        return True
    if code == 145:
        return not _holds_live_child(error.filename)
    # open() goes through the C runtime, which keeps no Windows code.
    denied = code == 5 or (code is None and WINDOWS and error.errno == errno.EACCES)
    return denied and not _denied_for_good(error)


def _denied_for_good(error: OSError) -> bool:
    source, target = _mode(error.filename), _mode(error.filename2)
    if error.filename2 is None:
        return source is not None and (stat.S_ISDIR(source) or not source & stat.S_IWRITE)
    return target is not None and (stat.S_ISDIR(target) or not target & stat.S_IWRITE)


def _holds_live_child(folder: Any) -> bool:
    """A child that is deleted but still open stays listed, though nobody can open it again."""
    try:
        paths = [os.path.join(folder, name) for name in os.listdir(os.fspath(folder))]
    except (OSError, TypeError, ValueError):
        return False
    for path in paths:
        with suppress(OSError):
            if os.path.isdir(path):
                os.listdir(path)
            else:
                os.close(os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0)))
            return True
    return False


def _mode(path: Any) -> int | None:
    try:
        return os.lstat(path).st_mode
    except (OSError, TypeError, ValueError):
        return None


def classifier(on: On | None, match: Match | None = None) -> Predicate:
    """Check ``on`` and ``match``, and join them into one test. A group passes when every leaf does."""
    kind = (transient if match is None else _anything) if on is None else _by_kind(on)
    patterns = None if match is None else _patterns(match)

    def test(error: Exception) -> bool:
        if isinstance(error, ExceptionGroup):
            return all(map(test, error.exceptions))
        return bool(kind(error)) and (patterns is None or _holds(error, patterns))

    return test


def _anything(error: Exception) -> bool:
    return True


def _by_kind(on: On) -> Callable[[Exception], object]:
    if callable(on) and not isinstance(on, type) and get_origin(on) is None:  # a typing.Union is callable
        if is_async(on):
            raise TypeError("on must be a plain function, not an async one")
        return on
    classes = tuple(on) if isinstance(on, tuple | list | set | frozenset) else getattr(on, "__args__", (on,))
    if not all(isinstance(cls, type) and issubclass(cls, BaseException) for cls in classes):
        raise TypeError(f"on must be an exception class, a tuple or list of them, or a predicate, not {on!r}")
    return lambda error: isinstance(error, classes)


def _patterns(match: Match) -> list[re.Pattern[str]]:
    entries = list(match) if isinstance(match, Iterable) and not isinstance(match, str) else [match]
    if not all(isinstance(getattr(entry, "pattern", entry), str) for entry in entries):
        raise TypeError(f"match must be substrings or compiled patterns, not {match!r}")
    return [entry if isinstance(entry, re.Pattern) else re.compile(re.escape(str(entry))) for entry in entries]


def _holds(error: Exception, patterns: list[re.Pattern[str]]) -> bool:
    text = raw_description(error).partition(": ")[2]
    return any(pattern.search(text) for pattern in patterns)
